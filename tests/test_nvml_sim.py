"""The simulated NVML, driven by NVIDIA's own binding so that it shares no mistake with gpupower."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pynvml as nvml
import pytest

from rig import Fault, Gpu, Gpus, InUse, Library, Node, Timing, cgroups, uniform_nodes, wait_until

A100, H100, B200, MIG = range(4)
NODES = [
    Node("n1", [Gpu("A100"), Gpu("H100"), Gpu("B200"), Gpu("H100", slices=["3g.40gb", "1g.10gb"])]),
    Node("n2"),
]
MAX_Q, COMPUTE, LLM_INFERENCE, LLM_TRAINING, HPC = 1, 2, 6, 7, 13
GPU_SCOPE, MODULE_SCOPE = nvml.NVML_POWER_SCOPE_GPU, nvml.NVML_POWER_SCOPE_MODULE
NOT_SUPPORTED = nvml.NVML_ERROR_NOT_SUPPORTED


@pytest.fixture
def folder():
    """Unlike pytest's own, other users can reach it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def gpus(request, folder, monkeypatch):
    gpus = Gpus(folder / "nvml", NODES, getattr(request, "param", Library.CURRENT), Timing(0, 0, 0))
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


def energy_mj(device):
    return nvml.nvmlDeviceGetTotalEnergyConsumption(device)


def field_w(device, field_id, scope=GPU_SCOPE):
    """None if it is not supported."""
    [field] = nvml.nvmlDeviceGetFieldValues(device, [(field_id, scope)])
    assert field.nvmlReturn in (0, NOT_SUPPORTED)
    return None if field.nvmlReturn else field.value.uiVal / 1000


def draw_w(device, scope=GPU_SCOPE):
    return field_w(device, nvml.NVML_FI_DEV_POWER_INSTANT, scope)


def assert_rate(read, per_second):
    """Each reading is timed from both sides, so a busy machine only widens the bounds."""
    before, first, start = time.monotonic(), read(), time.monotonic()
    wait_until(lambda: time.monotonic() > start + 0.1, "the counter to run")
    end, last, after = time.monotonic(), read(), time.monotonic()
    assert per_second * (end - start) - 1 <= last - first <= per_second * (after - before) + 1


def seconds(function):
    start = time.monotonic()
    function()
    return time.monotonic() - start


def install(gpus, *models):
    gpus.install(Node("n1", [Gpu(model) for model in models]))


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
            draw_w(devices[H100]),
        )

    nvml.nvmlDeviceSetPowerManagementLimit(devices[H100], 600_000)
    assert readings() == (600_000, 600_000, 582)
    gpus.set_out_of_band_limit("n1", H100, 500)
    assert readings() == (600_000, 500_000, 485)
    gpus.set("n1", H100, cap_fill=0.947)
    assert readings() == (600_000, 500_000, 473.5)
    assert gpus.on("n1")[H100].draw_w == 473.5
    gpus.set("n1", H100, demand_w=495)
    assert readings() == (600_000, 500_000, 495)
    gpus.set("n1", H100, demand_w=0)
    assert readings() == (600_000, 500_000, 69)
    for outside in (199_999, 700_001):
        error = error_of(nvml.nvmlDeviceSetPowerManagementLimit, devices[H100], outside)
        assert error == nvml.NVML_ERROR_INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("model", "name", "limits_w", "has_energy", "has_mig"),
    [
        ("L40S", "NVIDIA L40S", (100, 350, 350), True, False),
        ("H100NVL", "NVIDIA H100 NVL", (200, 310, 400), True, True),
        ("T4", "Tesla T4", (60, 70, 70), True, False),
        ("P2000", "Quadro P2000", (75, 75, 75), False, False),
        ("GH200", "NVIDIA GH200 480GB", (100, 900, 900), True, True),
        ("GB200", "NVIDIA GB200", (200, 1200, 1200), True, True),
    ],
)
def test_models(gpus, model, name, limits_w, has_energy, has_mig):
    install(gpus, model)
    [state] = gpus.on("n1")
    assert (state.min_w, state.default_w, state.max_w) == limits_w
    with client() as [device]:
        assert nvml.nvmlDeviceGetName(device) == name
        least, most = nvml.nvmlDeviceGetPowerManagementLimitConstraints(device)
        default = nvml.nvmlDeviceGetPowerManagementDefaultLimit(device)
        assert (least / 1000, default / 1000, most / 1000) == limits_w
        assert tuple(field_w(device, field) for field in (187, 189, 188)) == limits_w
        assert nvml.nvmlDeviceGetPowerManagementLimit(device) == default
        for getter, works in ((energy_mj, has_energy), (nvml.nvmlDeviceGetMigMode, has_mig)):
            if works:
                assert getter(device)
            else:
                assert error_of(getter, device) == NOT_SUPPORTED


def test_a_gpu_without_power_management(gpus):
    install(gpus, "P400")
    with client() as [device]:
        assert nvml.nvmlDeviceGetName(device) == "Quadro P400"
        for getter in (
            nvml.nvmlDeviceGetPowerManagementLimit,
            nvml.nvmlDeviceGetPowerManagementLimitConstraints,
            nvml.nvmlDeviceGetPowerManagementDefaultLimit,
            nvml.nvmlDeviceGetEnforcedPowerLimit,
            nvml.nvmlDeviceGetPowerUsage,
            energy_mj,
        ):
            assert error_of(getter, device) == NOT_SUPPORTED
        assert error_of(nvml.nvmlDeviceSetPowerManagementLimit, device, 30_000) == NOT_SUPPORTED
        assert {field_w(device, field) for field in range(185, 193)} == {None}


def test_settings_are_lost_to_the_default_limit_and_demand_starts_at_the_maximum(gpus):
    install(gpus, "H100NVL")
    with client() as [device]:
        nvml.nvmlDeviceSetPowerManagementLimit(device, 400_000)
        assert draw_w(device) == 400
    assert gpus.on("n1")[0].limit_w == 310


def test_only_grace_has_a_module_scope(gpus):
    install(gpus, "GH200", "GB200", "GB200", "B200")
    gpus.set("n1", 0, demand_w=500)
    with client() as [gh200, gb200, _, b200]:
        limits = (187, 188, 189, 190, 192)
        assert [field_w(gh200, it, MODULE_SCOPE) for it in limits] == [300] + [1000] * 4
        assert [field_w(gb200, it, MODULE_SCOPE) for it in limits] == [500] + [2500] * 4
        assert {field_w(b200, it, MODULE_SCOPE) for it in range(185, 193)} == {None}
        assert (draw_w(gh200), draw_w(gh200, MODULE_SCOPE)) == (500, 630)
        wait_until(lambda: field_w(gh200, 185, MODULE_SCOPE) == 630, "the mean to follow")
        assert_rate(lambda: energy_mj(gh200), 630_000)
        assert current(gb200) == ([], [])
    with pytest.raises(RuntimeError, match="no module"):
        gpus.set_module_limit("n1", 3, 900)


def test_a_module_limit_binds_its_gpus_and_does_not_show_in_theirs(gpus):
    install(gpus, *["GB200"] * 4)
    for index in range(4):
        gpus.set("n1", index, demand_w=1000)
    gpus.set_module_limit("n1", 1, 1530)
    with client() as devices:
        assert [field_w(it, 190, MODULE_SCOPE) for it in devices] == [1530, 1530, 2500, 2500]
        assert {nvml.nvmlDeviceGetEnforcedPowerLimit(it) for it in devices} == {1_200_000}
        assert [draw_w(it) for it in devices] == [679, 679, 1000, 1000]
        held_back_s = gpus.on("n1")[0].throttled_s
        assert_rate(lambda: throttled_ns(devices[0]) / 1000, 1e6)
        nvml.nvmlDeviceSetPowerManagementLimit(devices[1], 500_000)
        assert [draw_w(it) for it in devices[:2]] == [873, 485]
        assert gpus.on("n1")[0].throttled_s == held_back_s
        for device in devices[:2]:
            assert_rate(lambda device=device: energy_mj(device), (873 + 485 + 130) * 1000)
        assert energy_mj(devices[0]) <= energy_mj(devices[1]) <= energy_mj(devices[0])
    first, second, third, fourth = (gpu.energy_j for gpu in gpus.on("n1"))
    assert first == second != third == fourth


def test_grace_keeps_persistence_mode_while_another_client_is_attached(gpus):
    install(gpus, "GH200", "H100")
    with client() as [grace, plain]:
        with other_client(gpus, "print('in'); input()") as other:
            assert other.stdout.readline() == "in\n"
            for device in (grace, plain):
                nvml.nvmlDeviceSetPersistenceMode(device, 1)
            assert error_of(nvml.nvmlDeviceSetPersistenceMode, grace, 0) == nvml.NVML_ERROR_IN_USE
            nvml.nvmlDeviceSetPersistenceMode(plain, 0)
        assert gpus.has_clients("n1")
        nvml.nvmlDeviceSetPersistenceMode(grace, 0)
        assert gpus.has_clients("n1")


def test_every_call_costs_time_and_holds_up_nobody_else(gpus, devices):
    gpus.set_timing("n1", Timing(0.05, 0, 0))
    assert seconds(nvml.nvmlDeviceGetCount) >= 0.05
    assert seconds(lambda: energy_mj(devices[0])) >= 0.05
    starts = gpus.calls("n1")["nvmlInitWithFlags"]
    gpus.set_timing("n1", Timing(600, 0, 0))
    with other_client(gpus, "") as other:
        wait_until(lambda: gpus.calls("n1")["nvmlInitWithFlags"] > starts, "the slow call")
        gpus.set_timing("n1", Timing(0, 0, 0))
        assert nvml.nvmlDeviceGetCount() == 4
        assert other.poll() is None


def test_only_visible_cold_gpus_slow_the_start(gpus, monkeypatch):
    def start_s():
        took_s = seconds(nvml.nvmlInit)
        nvml.nvmlShutdown()
        return took_s

    gpus.set_timing("n1", Timing(0, 0.1, 0.05))
    assert start_s() >= 0.3
    gpus.set_timing("n1", Timing(0, 0.1, 20))
    with gpus.attach("n1"):
        assert 0.1 <= start_s() < 20
    for index in (A100, H100):
        gpus.set("n1", index, persistence=True)
    monkeypatch.setenv("NVML_SIM_HIDDEN", "3,0")
    assert 0.1 <= start_s() < 20


def test_calls_cost_time_by_default(folder):
    gpus = Gpus(folder / "nvml", NODES, Library.CURRENT)
    code = """import time
nvmlShutdown(); start = time.monotonic(); nvmlInit()
for _ in range(100): nvmlDeviceGetCount()
print(time.monotonic() - start)"""
    with other_client(gpus, code) as other:
        assert float(other.stdout.readline()) >= 0.1 + 4 * 0.02 + 100 * 0.001


def test_the_calls_of_all_a_nodes_processes_are_counted(gpus):
    code = "for _ in range(200): nvmlDeviceGetPowerUsage(gpu)"
    with other_client(gpus, code) as one, other_client(gpus, code) as two:
        assert (one.wait(), two.wait()) == (0, 0)
    assert gpus.calls("n1") == {
        "nvmlInitWithFlags": 2,
        "nvmlDeviceGetHandleByIndex_v2": 2,
        "nvmlDeviceGetPowerUsage": 400,
    }
    assert not gpus.calls("n2")


def test_the_draw_is_read_as_a_mean_of_a_second_except_on_older_gpus(gpus):
    install(gpus, "H100", "A100", "T4", "P2000")
    with client() as [h100, *older]:
        for index, device in enumerate(older, 1):
            gpus.set("n1", index, demand_w=55)
            assert nvml.nvmlDeviceGetPowerUsage(device) == 55_000
        before = time.monotonic()
        gpus.set("n1", 0, demand_w=200)
        start = time.monotonic()

        def mean_w():
            least_s = min(time.monotonic() - start, 1)
            watts = nvml.nvmlDeviceGetPowerUsage(h100) / 1000
            most_s = min(time.monotonic() - before, 1)
            assert 700 - 500 * most_s - 0.01 <= watts <= 700 - 500 * least_s + 0.01
            return watts

        wait_until(lambda: mean_w() == 200, "the mean to follow")


def test_the_busiest_gpu_fits_its_page_and_keeps_a_fair_mean(gpus):
    gpus.install(Node("n1", [Gpu("GB200", slices=["1g.23gb"] * 7)] * 2))
    gpus.set("n1", 0, profile_limit_w=300)
    with client() as [device, _]:
        end = time.monotonic() + 1.1
        while time.monotonic() < end:
            update(device, 2, MAX_Q)
            nvml.nvmlDeviceSetPowerManagementLimit(device, 400_000)
        gpus.set("n1", 0, persistence=True, limit_w=350, profiles=["HPC", "MAX_Q"])
        assert 290_000 <= nvml.nvmlDeviceGetPowerUsage(device) <= 388_000


def test_the_energy_counter_follows_the_true_draw(gpus, devices):
    nvml.nvmlDeviceSetPowerManagementLimit(devices[B200], 400_000)
    assert_rate(lambda: energy_mj(devices[B200]), 388_000)
    before_mj = energy_mj(devices[B200])
    assert before_mj <= round(gpus.on("n1")[B200].energy_j * 1000) <= energy_mj(devices[B200])
    gpus.reset_counters("n1", B200)
    assert energy_mj(devices[B200]) < before_mj


def test_the_throttle_counter_also_runs_without_a_cap(gpus, devices):
    def field_us():
        return throttled_ns(devices[B200]) / 1000

    def violation_us():
        status = nvml.nvmlDeviceGetViolationStatus(devices[B200], nvml.NVML_PERF_POLICY_POWER)
        return status.violationTime / 1000

    assert_rate(field_us, 600_000)
    assert_rate(violation_us, 600_000)
    for share in (1.0, 0.0):
        gpus.set("n1", B200, false_throttle=share)
        assert_rate(field_us, share * 1e6)
    assert gpus.on("n1")[B200].throttled_s == 0
    nvml.nvmlDeviceSetPowerManagementLimit(devices[B200], 400_000)
    assert_rate(field_us, 1e6)
    assert_rate(lambda: gpus.on("n1")[B200].throttled_s * 1e6, 1e6)


def test_a_profile_can_move_the_limit(gpus, devices):
    device = devices[B200]
    gpus.set("n1", B200, profile_limit_w=800)
    update(device, nvml.NVML_POWER_PROFILE_OPERATION_SET, MAX_Q, LLM_TRAINING)
    assert nvml.nvmlDeviceGetPowerManagementLimit(device) == 800_000
    nvml.nvmlDeviceSetPowerManagementLimit(device, 700_000)
    update(device, nvml.NVML_POWER_PROFILE_OPERATION_CLEAR, MAX_Q)
    assert nvml.nvmlDeviceGetPowerManagementLimit(device) == 700_000
    update(device, nvml.NVML_POWER_PROFILE_OPERATION_SET_AND_OVERWRITE)
    assert [(e.what, e.old, e.new) for e in gpus.events() if e.cause == "firmware"] == [
        ("limit_w", 1000, 800),
        ("limit_w", 700, 1000),
    ]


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


@pytest.mark.parametrize(
    ("model", "kind", "sms"), [("H100", 0, 16), ("H100", 7, 26), ("B200", 7, 26), ("A100", 0, 16)]
)
def test_the_double_memory_slice_has_two_compute_profiles_since_hopper(gpus, model, kind, sms):
    install(gpus, model)
    with client() as [gpu]:
        nvml.nvmlDeviceSetMigMode(gpu, nvml.NVML_DEVICE_MIG_ENABLE)
        plain, double = (
            nvml.nvmlDeviceCreateGpuInstance(
                gpu, nvml.nvmlDeviceGetGpuInstanceProfileInfo(gpu, it).id
            )
            for it in (
                nvml.NVML_GPU_INSTANCE_PROFILE_1_SLICE,
                nvml.NVML_GPU_INSTANCE_PROFILE_1_SLICE_REV2,
            )
        )

        def info_of(instance, kind):
            return nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, kind, 0, version=1)

        def count_of(kind):
            computes, count = (nvml.c_nvmlComputeInstance_t * 1)(), ctypes.c_uint()
            nvml.nvmlGpuInstanceGetComputeInstances(double, kind, computes, ctypes.byref(count))
            return count.value

        info = info_of(double, kind)
        assert (info.sliceCount, info.multiprocessorCount) == (1, sms)
        nvml.nvmlGpuInstanceCreateComputeInstance(double, info.id)
        part = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, 0)
        assert nvml.nvmlDeviceGetAttributes(part).multiprocessorCount == sms
        assert gpus.on("n1")[0].slice_sms == [sms]
        assert error_of(info_of, plain, 7) == NOT_SUPPORTED
        if model == "A100":
            assert error_of(info_of, double, 7) == NOT_SUPPORTED
        else:
            assert (count_of(kind), count_of(7 - kind)) == (1, 0)


def test_another_client_holds_up_a_mig_switch_only_on_the_a100(gpus, devices):
    with gpus.attach("n1"):
        assert nvml.nvmlDeviceSetMigMode(devices[H100], 1) == nvml.NVML_SUCCESS
        assert nvml.nvmlDeviceSetMigMode(devices[A100], 1) == nvml.NVML_ERROR_IN_USE
        assert nvml.nvmlDeviceGetMigMode(devices[A100]) == [0, 1]
    with client():
        assert nvml.nvmlDeviceSetMigMode(devices[A100], 1) == nvml.NVML_SUCCESS
    assert nvml.nvmlDeviceGetMigMode(devices[A100]) == [1, 1]


def test_a_reset_needs_every_client_gone_and_loses_one_gpus_state(gpus):
    for index in (H100, B200):
        gpus.set("n1", index, persistence=True, limit_w=300)
    gpus.set("n1", B200, profiles=["MAX_Q"])
    for attached in (client(), gpus.attach("n1")):
        with attached:
            assert (gpus.has_clients("n1"), gpus.has_clients("n2")) == (True, False)
            with pytest.raises(InUse):
                gpus.reset("n1", B200)
    assert not gpus.has_clients("n1")
    before = gpus.on("n1")[B200]
    assert before.limit_w == 300
    gpus.reset("n1", B200)
    after = gpus.on("n1")[B200]
    assert (after.limit_w, after.requested_profiles, after.persistence) == (1000, [], False)
    assert (after.energy_j < before.energy_j, after.throttled_s) == (True, 0)
    assert gpus.on("n1")[H100].limit_w == 300


def test_a_driver_upgrade_needs_every_client_gone_and_resets_every_gpu(gpus):
    gpus.set("n1", H100, persistence=True, limit_w=300)
    with client():
        with pytest.raises(InUse):
            gpus.upgrade_driver("n1", "610.10")
        assert nvml.nvmlSystemGetDriverVersion() == "595.71.05"
    gpus.upgrade_driver("n1", "610.10")
    with client() as devices:
        assert nvml.nvmlSystemGetDriverVersion() == "610.10"
        assert nvml.nvmlDeviceGetPowerManagementLimit(devices[H100]) == 700_000
    assert gpus.on("n1")[MIG].slices == []


def test_hidden_gpus_are_left_out_and_the_rest_renumbered(gpus, monkeypatch):
    states = gpus.on("n1")
    monkeypatch.setenv("NVML_SIM_HIDDEN", f"{states[A100].minor},{states[MIG].minor}")
    with client() as devices:
        assert [
            (
                nvml.nvmlDeviceGetIndex(device),
                nvml.nvmlDeviceGetUUID(device),
                nvml.nvmlDeviceGetMinorNumber(device),
                nvml.nvmlDeviceGetPciInfo(device).bus,
            )
            for device in devices
        ] == [(0, states[H100].uuid, 2, 36), (1, states[B200].uuid, 3, 48)]
        assert error_of(nvml.nvmlDeviceGetHandleByIndex, 2) == nvml.NVML_ERROR_INVALID_ARGUMENT
        for uuid in (states[A100].uuid, states[MIG].slice_uuids[0]):
            assert error_of(nvml.nvmlDeviceGetHandleByUUID, uuid) == nvml.NVML_ERROR_NOT_FOUND
        nvml.nvmlDeviceSetPowerManagementLimit(devices[0], 300_000)
        assert gpus.altered() == {("n1", 2): (300, "")}


@pytest.mark.skipif(bool(cgroups.obstacle()), reason=str(cgroups.obstacle()))
@pytest.mark.on_host
def test_a_jobs_device_cgroup_hides_the_other_gpus(start_cluster):
    cluster = start_cluster(
        nodes=uniform_nodes(1), constrain_devices=True, server=False, plugin=False, hooks=False
    )
    code = """from pynvml import *; nvmlInit()
for i in range(nvmlDeviceGetCount()): print(nvmlDeviceGetMinorNumber(nvmlDeviceGetHandleByIndex(i)))
"""
    env = {"SLURMD_NODENAME": "n1", "LD_LIBRARY_PATH": str(cluster.gpus.library.parent)}
    program = (sys.executable, "-c", code)
    assert cluster.run(*program, env=env).stdout.split() == ["1", "2", "3", "0"]
    assert cluster.run("srun", "--gpus=2", *program, env=env).stdout.split() == ["1", "0"]


def test_mig_mode_can_wait_for_a_reset(gpus):
    gpus.require_reset_for_mig("n1", B200)
    with client() as devices:
        assert nvml.nvmlDeviceSetMigMode(devices[B200], 1) == nvml.NVML_ERROR_RESET_REQUIRED
        assert nvml.nvmlDeviceGetMigMode(devices[B200]) == [0, 1]
    gpus.reset("n1", B200)
    with client() as devices:
        assert nvml.nvmlDeviceGetMigMode(devices[B200]) == [1, 1]


def test_mig_instances_do_not_outlast_a_reboot(gpus, devices):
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
