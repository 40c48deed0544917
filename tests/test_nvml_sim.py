"""The simulated NVML, driven by NVIDIA's own binding so that it shares no mistake with gpupower."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pynvml as nvml
import pytest

from rig import Fault, Gpu, Gpus, Library, Node, wait_until

A100, H100, B200, MIG = range(4)
NODES = [
    Node("n1", [Gpu("A100"), Gpu("H100"), Gpu("B200"), Gpu("H100", slices=["3g.40gb", "1g.10gb"])]),
    Node("n2"),
]
MAX_Q, COMPUTE, LLM_INFERENCE, LLM_TRAINING, HPC = 1, 2, 6, 7, 13


@pytest.fixture
def folder():
    """Unlike pytest's own, other users can reach it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def gpus(request, folder, monkeypatch):
    gpus = Gpus(folder / "nvml", NODES, getattr(request, "param", Library.CURRENT))
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    monkeypatch.setattr(nvml, "nvmlLib", ctypes.CDLL(str(gpus.library)))
    monkeypatch.setattr(nvml, "_nvmlGetFunctionPointer_cache", {})
    return gpus


@pytest.fixture
def devices(gpus):
    with client() as handles:
        yield handles


@contextmanager
def client():
    nvml.nvmlInit()
    try:
        yield [nvml.nvmlDeviceGetHandleByIndex(i) for i in range(nvml.nvmlDeviceGetCount())]
    finally:
        nvml.nvmlShutdown()


@contextmanager
def other_client(gpus, code, node="n1"):
    """Another process, which finds the library as a real one is found. `gpu` is its first GPU."""
    start = "from pynvml import *; nvmlInit(); gpu = nvmlDeviceGetHandleByIndex(0)"
    with subprocess.Popen(
        [sys.executable, "-uc", f"{start}\n{code}"],
        env={"SLURMD_NODENAME": node, "LD_LIBRARY_PATH": gpus.library.parent},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def error_of(function, *arguments):
    with pytest.raises(nvml.NVMLError) as raised:
        function(*arguments)
    return raised.value.value


def ids(mask):
    return [bit for bit in range(255) if mask.mask[bit // 32] >> bit % 32 & 1]


def fill(mask, profiles):
    for bit in profiles:
        mask.mask[bit // 32] |= 1 << bit % 32


def current(device):
    out = nvml.c_nvmlWorkloadPowerProfileCurrentProfiles_v1_t()
    nvml.nvmlDeviceWorkloadPowerProfileGetCurrentProfiles(device, ctypes.byref(out))
    return ids(out.requestedProfilesMask), ids(out.enforcedProfilesMask)


def requested(*profiles):
    request = nvml.c_nvmlWorkloadPowerProfileRequestedProfiles_v1_t()
    fill(request.requestedProfilesMask, profiles)
    return ctypes.byref(request)


def update(device, operation, *profiles):
    request = nvml.c_nvmlWorkloadPowerProfileUpdateProfiles_v1_t(operation)
    fill(request.updateProfilesMask, profiles)
    nvml.nvmlDeviceWorkloadPowerProfileUpdateProfiles_v1(device, ctypes.byref(request))


def throttled_ns(device):
    [field] = nvml.nvmlDeviceGetFieldValues(device, [nvml.NVML_FI_DEV_PERF_POLICY_POWER])
    assert (field.nvmlReturn, field.valueType) == (0, nvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG)
    return field.value.ullVal


def test_inventory(gpus, devices):
    assert nvml.nvmlSystemGetDriverVersion() == "595.71.05"
    assert [
        (
            nvml.nvmlDeviceGetName(device),
            nvml.nvmlDeviceGetMinorNumber(device),
            nvml.nvmlDeviceGetPowerManagementLimitConstraints(device),
            nvml.nvmlDeviceGetPowerManagementDefaultLimit(device),
        )
        for device in devices[:MIG]
    ] == [
        ("NVIDIA A100-SXM4-40GB", 1, [100_000, 400_000], 400_000),
        ("NVIDIA H100 80GB HBM3", 2, [200_000, 700_000], 700_000),
        ("NVIDIA B200", 3, [200_000, 1_000_000], 1_000_000),
    ]
    assert nvml.nvmlDeviceGetArchitecture(devices[B200]) == nvml.NVML_DEVICE_ARCH_BLACKWELL
    pci = [nvml.nvmlDeviceGetPciInfo(device) for device in devices[:2]]
    assert [(it.bus, it.busId) for it in pci] == [
        (24, "00000000:18:00.0"),
        (36, "00000000:24:00.0"),
    ]
    for gpu in gpus.on("n1"):
        assert nvml.nvmlDeviceGetUUID(devices[gpu.index]) == gpu.uuid
        assert nvml.nvmlDeviceGetIndex(nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)) == gpu.index
    elsewhere = gpus.on("n2")[0].uuid
    assert error_of(nvml.nvmlDeviceGetHandleByUUID, elsewhere) == nvml.NVML_ERROR_NOT_FOUND
    assert error_of(nvml.nvmlDeviceGetHandleByIndex, 4) == nvml.NVML_ERROR_INVALID_ARGUMENT


def test_calls_need_init_and_init_needs_a_driver(gpus, monkeypatch):
    assert error_of(nvml.nvmlDeviceGetCount) == nvml.NVML_ERROR_UNINITIALIZED
    gpus.inject("n1", Fault.no_driver())
    assert error_of(nvml.nvmlInit) == nvml.NVML_ERROR_DRIVER_NOT_LOADED
    monkeypatch.delenv("SLURMD_NODENAME")
    assert error_of(nvml.nvmlInit) == nvml.NVML_ERROR_DRIVER_NOT_LOADED


def test_draw_follows_the_lowest_limit(gpus, devices):
    def readings():
        return (
            nvml.nvmlDeviceGetPowerManagementLimit(devices[H100]),
            nvml.nvmlDeviceGetEnforcedPowerLimit(devices[H100]),
            nvml.nvmlDeviceGetPowerUsage(devices[H100]),
        )

    nvml.nvmlDeviceSetPowerManagementLimit(devices[H100], 600_000)
    assert readings() == (600_000, 600_000, 600_000)
    gpus.set_out_of_band_limit("n1", H100, 500)
    assert readings() == (600_000, 500_000, 500_000)
    gpus.set("n1", H100, demand_w=0)
    assert readings() == (600_000, 500_000, 69_000)
    for outside in (199_999, 700_001):
        error = error_of(nvml.nvmlDeviceSetPowerManagementLimit, devices[H100], outside)
        assert error == nvml.NVML_ERROR_INVALID_ARGUMENT


def test_counters_follow_the_draw(gpus, devices):
    device = devices[B200]
    assert throttled_ns(device) == 0
    nvml.nvmlDeviceSetPowerManagementLimit(device, 400_000)
    before_ns = throttled_ns(device)
    first_mj = nvml.nvmlDeviceGetTotalEnergyConsumption(device)
    start_ns = throttled_ns(device)
    wait_until(lambda: throttled_ns(device) > start_ns + 50e6, "throttled time to pass")
    end_ns = throttled_ns(device)
    used_mj = nvml.nvmlDeviceGetTotalEnergyConsumption(device) - first_mj
    after_ns = nvml.nvmlDeviceGetViolationStatus(device, nvml.NVML_PERF_POLICY_POWER).violationTime
    assert 400 * (end_ns - start_ns) / 1e6 - 1 <= used_mj <= 400 * (after_ns - before_ns) / 1e6 + 1
    gpus.reset_counters("n1", B200)
    assert nvml.nvmlDeviceGetTotalEnergyConsumption(device) < first_mj


def test_the_b200_profile_table(devices):
    info = nvml.c_nvmlWorkloadPowerProfileProfilesInfo_v1_t()
    nvml.nvmlDeviceWorkloadPowerProfileGetProfilesInfo(devices[B200], ctypes.byref(info))
    rows = [info.perfProfile[bit] for bit in ids(info.perfProfilesMask)]
    assert [(row.profileId, row.priority, ids(row.conflictingmask)) for row in rows] == [
        (0, 5, [1, 13]),
        (1, 6, [0, 4, 5, 13]),
        (4, 4, [1, 5, 13]),
        (5, 3, [1, 4, 13]),
        (6, 2, [7, 13]),
        (7, 1, [6, 13]),
        (13, 0, [0, 1, 4, 5, 6, 7]),
    ]
    assert error_of(current, devices[H100]) == nvml.NVML_ERROR_NOT_SUPPORTED


def test_profiles_are_added_cleared_overwritten_and_arbitrated(devices):
    device = devices[B200]
    nvml.nvmlDeviceWorkloadPowerProfileSetRequestedProfiles(device, requested(MAX_Q, LLM_INFERENCE))
    update(device, nvml.NVML_POWER_PROFILE_OPERATION_SET, LLM_TRAINING)
    assert current(device) == ([MAX_Q, LLM_INFERENCE, LLM_TRAINING], [MAX_Q, LLM_TRAINING])
    nvml.nvmlDeviceWorkloadPowerProfileClearRequestedProfiles(device, requested(LLM_TRAINING))
    assert current(device) == ([MAX_Q, LLM_INFERENCE], [MAX_Q, LLM_INFERENCE])
    update(device, nvml.NVML_POWER_PROFILE_OPERATION_SET_AND_OVERWRITE, MAX_Q, HPC)
    assert current(device) == ([MAX_Q, HPC], [HPC])
    update(device, nvml.NVML_POWER_PROFILE_OPERATION_CLEAR, HPC)
    assert current(device) == ([MAX_Q], [MAX_Q])
    for unoffered in (COMPUTE, 200):
        assert error_of(update, device, 0, unoffered) == nvml.NVML_ERROR_INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("call", "struct"),
    [
        ("GetProfilesInfo", "ProfilesInfo"),
        ("GetCurrentProfiles", "CurrentProfiles"),
        ("SetRequestedProfiles", "RequestedProfiles"),
        ("ClearRequestedProfiles", "RequestedProfiles"),
    ],
)
def test_struct_versions_are_checked(devices, call, struct):
    argument = getattr(nvml, f"c_nvmlWorkloadPowerProfile{struct}_v1_t")()
    argument.version = 1
    function = getattr(nvml, f"nvmlDeviceWorkloadPowerProfile{call}")
    error = error_of(function, devices[B200], ctypes.byref(argument))
    assert error == nvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH


@pytest.mark.parametrize("gpus", [Library.NO_UPDATE_CALL], indirect=True)
def test_a_driver_without_the_update_call(devices):
    assert error_of(update, devices[B200], 2, MAX_Q) == nvml.NVML_ERROR_FUNCTION_NOT_FOUND
    nvml.nvmlDeviceWorkloadPowerProfileSetRequestedProfiles(devices[B200], requested(MAX_Q))
    assert current(devices[B200]) == ([MAX_Q], [MAX_Q])


@pytest.mark.parametrize("gpus", [Library.NO_PROFILES], indirect=True)
def test_a_driver_without_profile_calls(devices):
    assert error_of(current, devices[B200]) == nvml.NVML_ERROR_FUNCTION_NOT_FOUND
    assert error_of(update, devices[B200], 2, MAX_Q) == nvml.NVML_ERROR_FUNCTION_NOT_FOUND


def test_mig_slices(gpus, devices):
    assert nvml.nvmlDeviceGetMigMode(devices[H100]) == [0, 0]
    assert nvml.nvmlDeviceGetMigMode(devices[MIG]) == [1, 1]
    assert nvml.nvmlDeviceGetMaxMigDeviceCount(devices[MIG]) == 7
    error = error_of(nvml.nvmlDeviceGetMigDeviceHandleByIndex, devices[MIG], 2)
    assert error == nvml.NVML_ERROR_NOT_FOUND
    card = gpus.on("n1")[MIG]
    by_index = nvml.nvmlDeviceGetMigDeviceHandleByIndex(devices[MIG], 1)
    assert nvml.nvmlDeviceGetUUID(by_index) == card.slice_uuids[1]
    part = nvml.nvmlDeviceGetHandleByUUID(card.slice_uuids[1])
    assert nvml.nvmlDeviceIsMigDeviceHandle(part)
    assert nvml.nvmlDeviceGetName(part) == "NVIDIA H100 80GB HBM3 MIG 1g.10gb"
    assert nvml.nvmlDeviceGetGpuInstanceId(part) == 2
    assert nvml.nvmlDeviceGetComputeInstanceId(part) == 0
    parent = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(part)
    assert nvml.nvmlDeviceGetUUID(parent) == card.uuid


def instances(device, profile_id):
    handles, count = (nvml.c_nvmlGpuInstance_t * 7)(), ctypes.c_uint()
    nvml.nvmlDeviceGetGpuInstances(device, profile_id, handles, ctypes.byref(count))
    return handles[: count.value]


def test_mig_partitions_are_made_and_destroyed(gpus, devices):
    gpu, three = devices[H100], nvml.NVML_GPU_INSTANCE_PROFILE_3_SLICE
    info_of = nvml.nvmlDeviceGetGpuInstanceProfileInfo
    assert error_of(info_of, gpu, three) == nvml.NVML_ERROR_NOT_SUPPORTED
    assert nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2).total == 81559 << 20
    assert nvml.nvmlDeviceSetMigMode(gpu, nvml.NVML_DEVICE_MIG_ENABLE) == nvml.NVML_SUCCESS
    assert error_of(nvml.nvmlDeviceGetUtilizationRates, gpu) == nvml.NVML_ERROR_NOT_SUPPORTED
    assert error_of(info_of, gpu, nvml.NVML_GPU_INSTANCE_PROFILE_COUNT) == (
        nvml.NVML_ERROR_INVALID_ARGUMENT
    )
    for info in (info_of(gpu, three, version=1), info_of(gpu, three)):
        assert (info.id, info.sliceCount, info.instanceCount) == (9, 3, 2)
        assert (info.decoderCount, info.encoderCount, info.memorySizeMB) == (3, 0, 40448)
    assert info.name == "MIG 3g.40gb"
    assert info_of(gpu, nvml.NVML_GPU_INSTANCE_PROFILE_1_SLICE_REV2).name == "MIG 1g.20gb"

    first, _second = (nvml.nvmlDeviceCreateGpuInstance(gpu, info.id) for _ in range(2))
    smallest = info_of(gpu, nvml.NVML_GPU_INSTANCE_PROFILE_1_SLICE)
    for full in (info, smallest):
        error = error_of(nvml.nvmlDeviceCreateGpuInstance, gpu, full.id)
        assert error == nvml.NVML_ERROR_INSUFFICIENT_RESOURCES
    assert (len(instances(gpu, info.id)), instances(gpu, smallest.id)) == (2, [])
    assert gpus.on("n1")[H100].slices == []

    whole = nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(
        first,
        nvml.NVML_COMPUTE_INSTANCE_PROFILE_3_SLICE,
        nvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED,
        version=1,
    )
    assert (whole.sliceCount, whole.instanceCount, whole.sharedDecoderCount) == (3, 1, 3)
    nvml.nvmlGpuInstanceCreateComputeInstance(first, whole.id)
    part = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, 0)
    assert nvml.nvmlDeviceGetName(part) == "NVIDIA H100 80GB HBM3 MIG 3g.40gb"
    size = nvml.nvmlDeviceGetAttributes(part)
    assert (size.memorySizeMB, size.sharedDecoderCount, size.sharedEncoderCount) == (40448, 3, 0)
    assert (size.gpuInstanceSliceCount, size.computeInstanceSliceCount) == (3, 3)

    computes, count = (nvml.c_nvmlComputeInstance_t * 1)(), ctypes.c_uint()
    nvml.nvmlGpuInstanceGetComputeInstances(first, whole.id, computes, ctypes.byref(count))
    assert count.value == 1
    assert error_of(nvml.nvmlGpuInstanceDestroy, first) == nvml.NVML_ERROR_IN_USE
    assert error_of(nvml.nvmlDeviceSetMigMode, gpu, 0) == nvml.NVML_ERROR_IN_USE
    gpus.run_processes("n1", H100, 2)
    assert [it.pid for it in nvml.nvmlDeviceGetComputeRunningProcesses(gpu)] == [1000, 1001]
    assert error_of(nvml.nvmlComputeInstanceDestroy, computes[0]) == nvml.NVML_ERROR_IN_USE
    gpus.run_processes("n1", H100, 0)
    nvml.nvmlComputeInstanceDestroy(computes[0])
    for instance in instances(gpu, info.id):
        nvml.nvmlGpuInstanceDestroy(instance)
    assert error_of(nvml.nvmlGpuInstanceDestroy, first) == nvml.NVML_ERROR_INVALID_ARGUMENT
    assert nvml.nvmlDeviceSetMigMode(gpu, nvml.NVML_DEVICE_MIG_DISABLE) == nvml.NVML_SUCCESS
    assert nvml.nvmlDeviceGetMigMode(gpu) == [0, 0]


def test_mig_mode_can_wait_for_a_reset_and_instances_do_not_outlast_a_reboot(gpus, devices):
    gpus.require_reset_for_mig("n1", B200)
    assert nvml.nvmlDeviceSetMigMode(devices[B200], 1) == nvml.NVML_ERROR_RESET_REQUIRED
    assert nvml.nvmlDeviceGetMigMode(devices[B200]) == [0, 1]
    gpus.reset("n1", B200)
    assert nvml.nvmlDeviceGetMigMode(devices[B200]) == [1, 1]

    gpus.run_processes("n1", A100, 1)
    assert nvml.nvmlDeviceSetMigMode(devices[A100], 1) == nvml.NVML_ERROR_IN_USE
    gpus.reboot("n1")
    assert nvml.nvmlDeviceGetMigMode(devices[A100]) == [1, 1]
    assert nvml.nvmlDeviceGetMigMode(devices[MIG]) == [0, 0]
    assert gpus.on("n1")[MIG].slices == []

    gpus.install(Node("n1", [Gpu("L40S")]))
    assert error_of(nvml.nvmlDeviceGetMigMode, devices[0]) == nvml.NVML_ERROR_NOT_SUPPORTED
    assert error_of(nvml.nvmlDeviceSetMigMode, devices[0], 1) == nvml.NVML_ERROR_NOT_SUPPORTED


def test_settings_outlive_the_last_client_only_in_persistence_mode(gpus):
    with client() as devices:
        nvml.nvmlDeviceSetPersistenceMode(devices[H100], nvml.NVML_FEATURE_ENABLED)
        for device in (devices[H100], devices[B200]):
            nvml.nvmlDeviceSetPowerManagementLimit(device, 300_000)
        update(devices[B200], 2, MAX_Q)
        with other_client(gpus, "nvmlShutdown()") as other:
            assert other.wait() == 0
        assert gpus.on("n1")[B200].limit_w == 300
    with client() as devices:
        assert nvml.nvmlDeviceGetPersistenceMode(devices[H100]) == nvml.NVML_FEATURE_ENABLED
        assert nvml.nvmlDeviceGetPowerManagementLimit(devices[H100]) == 300_000
        assert nvml.nvmlDeviceGetPowerManagementLimit(devices[B200]) == 1_000_000
        assert current(devices[B200]) == ([], [])


def test_a_killed_client_counts_as_gone(gpus):
    code = "nvmlDeviceSetPowerManagementLimit(gpu, 150_000); print('set'); input()"
    with other_client(gpus, code) as other:
        assert other.stdout.readline() == "set\n"
        assert gpus.on("n1")[A100].limit_w == 150
    with client() as devices:
        assert nvml.nvmlDeviceGetPowerManagementLimit(devices[A100]) == 400_000


def test_one_log_holds_every_nodes_loads_writes_and_resets(gpus, devices):
    seen = len(gpus.events())
    nvml.nvmlDeviceSetPowerManagementLimit(devices[A100], 250_000)
    with other_client(gpus, "nvmlDeviceSetPowerManagementLimit(gpu, 900_000)", "n2") as other:
        assert other.wait() == 0
    gpus.on("n2")
    update(devices[B200], 2, MAX_Q)
    gpus.reboot("n1")
    a100, b200, remote = gpus.on("n1")[A100].uuid, gpus.on("n1")[B200].uuid, gpus.on("n2")[0].uuid
    assert [(e.node, e.cause, e.what, e.uuid, e.old, e.new) for e in gpus.events()[seen:]] == [
        ("n1", "nvml", "limit_w", a100, 400, 250),
        ("n2", "nvml", "load", "", None, None),
        ("n2", "nvml", "limit_w", remote, 1000, 900),
        ("n2", "unload", "limit_w", remote, 900, 1000),
        ("n1", "nvml", "profiles", b200, [], ["MAX_Q"]),
        ("n1", "reboot", "limit_w", a100, 250, 400),
        ("n1", "reboot", "profiles", b200, ["MAX_Q"], []),
        ("n1", "reboot", "mig", gpus.on("n1")[MIG].uuid, [True, True, 2, 2], [False, False, 0, 0]),
    ]


def test_the_log_replays_to_the_state_when_racing_writers_are_killed(gpus, devices):
    code = "while True: [nvmlDeviceSetPowerManagementLimit(gpu, w * 1000) for w in range(100, 400)]"
    for _ in range(3):
        with other_client(gpus, code) as one, other_client(gpus, code) as two:
            wait_until(lambda: {one.pid, two.pid} <= {e.pid for e in gpus.writes()}, "both writers")
    limit_w = 400
    for write in gpus.writes():
        assert write.old == limit_w
        limit_w = write.new
    assert gpus.on("n1")[A100].limit_w == limit_w


def test_only_root_writes(gpus, devices):
    os.seteuid(65534)
    try:
        assert nvml.nvmlDeviceGetPowerManagementLimit(devices[B200]) == 1_000_000
        errors = {
            error_of(nvml.nvmlDeviceSetPowerManagementLimit, devices[B200], 300_000),
            error_of(nvml.nvmlDeviceSetPersistenceMode, devices[B200], 1),
            error_of(update, devices[B200], 2, MAX_Q),
        }
    finally:
        os.seteuid(0)
    assert errors == {nvml.NVML_ERROR_NO_PERMISSION}


def test_faults_strike_only_their_gpu_and_calls(gpus, devices):
    gpus.inject("n1", Fault.lost_gpu(), gpu=A100)
    gpus.inject("n1", Fault.no_limit_getter(), gpu=H100)
    gpus.inject("n1", Fault.no_energy_counter(), gpu=H100)
    gpus.inject("n1", Fault.no_permission(), gpu=B200)
    gpus.inject("n1", Fault.ignored_writes(), gpu=MIG)
    lost_uuid = gpus.on("n1")[A100].uuid
    assert error_of(nvml.nvmlDeviceGetHandleByUUID, lost_uuid) == nvml.NVML_ERROR_GPU_IS_LOST
    assert error_of(nvml.nvmlDeviceGetHandleByIndex, A100) == nvml.NVML_ERROR_GPU_IS_LOST
    assert nvml.nvmlDeviceGetCount() == 4
    for getter in (
        nvml.nvmlDeviceGetPowerManagementLimit,
        nvml.nvmlDeviceGetTotalEnergyConsumption,
    ):
        assert error_of(getter, devices[H100]) == nvml.NVML_ERROR_NOT_SUPPORTED
    assert nvml.nvmlDeviceGetEnforcedPowerLimit(devices[H100]) == 700_000
    assert nvml.nvmlDeviceGetPowerManagementLimitConstraints(devices[H100]) == [200_000, 700_000]
    assert error_of(update, devices[B200], 2, MAX_Q) == nvml.NVML_ERROR_NO_PERMISSION
    assert current(devices[B200]) == ([], [])
    nvml.nvmlDeviceSetPowerManagementLimit(devices[MIG], 300_000)
    assert nvml.nvmlDeviceGetPowerManagementLimit(devices[MIG]) == 700_000


def test_a_fault_can_start_late_and_pass(gpus, devices):
    gpus.inject("n1", Fault.error(999).on("GetPowerUsage"), after=1, times=1)
    assert nvml.nvmlDeviceGetPowerUsage(devices[A100]) == 400_000
    assert error_of(nvml.nvmlDeviceGetPowerUsage, devices[A100]) == nvml.NVML_ERROR_UNKNOWN
    assert nvml.nvmlDeviceGetPowerUsage(devices[A100]) == 400_000


def test_a_hang_holds_one_call_until_it_is_cleared(gpus, devices):
    gpus.inject("n1", Fault.hang().on("SetPowerManagementLimit"))
    with other_client(gpus, "nvmlDeviceSetPowerManagementLimit(gpu, 150_000)") as other:
        wait_until(lambda: [e for e in gpus.events() if e.what == "fault"], "the call to hang")
        assert nvml.nvmlDeviceGetPowerManagementLimit(devices[A100]) == 400_000
        gpus.clear_faults()
        assert other.wait() == 0
    assert nvml.nvmlDeviceGetPowerManagementLimit(devices[A100]) == 150_000


def test_a_crash_aborts_the_client(gpus):
    gpus.inject("n1", Fault.crash().on("GetPowerUsage"))
    with other_client(gpus, "nvmlDeviceGetPowerUsage(gpu)") as other:
        assert other.wait() == -signal.SIGABRT


def test_a_swapped_tray_has_new_uuids(gpus):
    old = {gpu.uuid for gpu in gpus.on("n2")}
    gpus.install(Node("n2", [Gpu("H100")]))
    [new] = gpus.on("n2")
    assert new.uuid not in old
    assert {event.uuid for event in gpus.events() if event.uuid and event.new is None} == old
