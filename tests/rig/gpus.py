"""The tests' side of the simulated NVML in tests/nvml-sim."""

import ctypes
import fcntl
import json
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, Literal

from rig.layout import Node
from rig.locks import locked
from rig.paths import built
from rig.waiting import wait_until

PROFILE_IDS = {
    "MAX_P": 0,
    "MAX_Q": 1,
    "NETWORK": 4,
    "BALANCED": 5,
    "LLM_INFERENCE": 6,
    "LLM_TRAINING": 7,
    "HPC": 13,
}
PROFILE_NAMES = {number: name for name, number in PROFILE_IDS.items()}

# By node and minor number: the limit, and the enforced profiles joined by commas.
Altered = dict[tuple[str, int], tuple[float, str]]


class Library(Enum):
    """A driver generation, as the prefix of the symbols that it lacks."""

    CURRENT = None
    NO_UPDATE_CALL = b"nvmlDeviceWorkloadPowerProfileUpdateProfiles_v1"
    NO_PROFILES = b"nvmlDeviceWorkloadPowerProfile"
    NO_INSTANCE_CALLS = b"nvmlDeviceCreateGpuInstance"


class InUse(RuntimeError):
    """An attached NVML client stands in the way of a reset or a driver upgrade."""


@dataclass(frozen=True)
class Timing:
    """What NVML costs. The defaults are assumed, not measured."""

    call_s: float = 0.001
    # nvmlInit takes this on top.
    start_s: float = 0.1
    # And this for each visible GPU without persistence mode, unless a client is attached.
    cold_gpu_s: float = 0.02


@dataclass(frozen=True)
class Fault:
    effect: object
    # Parts of the names of the NVML functions that it strikes; "$" marks the end. Empty means all.
    calls: Sequence[str] = ()

    def on(self, *calls: str) -> "Fault":
        return replace(self, calls=calls)

    @staticmethod
    def error(code: int) -> "Fault":
        return Fault({"error": code})

    @staticmethod
    def delay(seconds: float) -> "Fault":
        return Fault({"delay_ms": round(seconds * 1000)})

    @staticmethod
    def hang() -> "Fault":
        """Blocks until the node's faults are cleared."""
        return Fault("hang")

    @staticmethod
    def crash() -> "Fault":
        return Fault("abort")

    @staticmethod
    def ignored_writes() -> "Fault":
        """Writes report success and change nothing."""
        return Fault("ignore").on(*WRITES)

    @staticmethod
    def lost_gpu() -> "Fault":
        return Fault.error(15).on("nvmlDevice")

    @staticmethod
    def no_permission() -> "Fault":
        return Fault.error(4).on(*WRITES)

    @staticmethod
    def no_driver() -> "Fault":
        return Fault.error(9).on("nvmlInit")

    @staticmethod
    def no_energy_counter() -> "Fault":
        return Fault.error(3).on("GetTotalEnergyConsumption")

    @staticmethod
    def no_limit_getter() -> "Fault":
        """The enforced limit and the range can still be read."""
        return Fault.error(3).on("GetPowerManagementLimit$")


WRITES = ("Set", "Clear", "Update", "Create", "Destroy")


@dataclass(frozen=True)
class GpuState:
    node: str
    index: int
    uuid: str
    minor: int
    name: str
    slice_uuids: list[str]
    # Whether MIG mode is on, and the profile of each MIG device.
    mig: bool
    slices: list[str]
    slice_sms: list[int]
    min_w: float
    default_w: float
    max_w: float
    limit_w: float
    enforced_limit_w: float
    # The true draw at this instant.
    draw_w: float
    # What NVML's counter shows, which on Grace is the whole module's energy.
    energy_j: float
    # The true time for which the enforced limit has held the GPU back.
    throttled_s: float
    # The ceiling on the SM clock, the work's share of its full speed, and the seconds of work done.
    ceiling_mhz: int | None
    speed: float
    work_s: float
    persistence: bool
    # NVML's names, in the order of their ids.
    requested_profiles: list[str]
    enforced_profiles: list[str]


@dataclass(frozen=True)
class Event:
    time_us: int
    node: str
    pid: int
    cause: Literal["nvml", "test", "unload", "reboot", "install", "firmware"]
    what: Literal["limit_w", "profiles", "persistence", "ceiling_mhz", "mig", "load", "fault"]
    uuid: str
    # A limit is None while its GPU is not installed. A load's `new` is the hook's
    # SLURM_SCRIPT_CONTEXT, if a hook loaded the library, and a fault's is the call it struck.
    # A MIG change has the mode, the pending mode, and the counts of GPU instances and of devices.
    old: Any
    new: Any


@cache
def _control_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(built("libnvml_sim.so")))


def _milliwatts(watts: float) -> int:
    return round(watts * 1000)


def _names(ids: Iterable[int]) -> list[str]:
    return [PROFILE_NAMES[number] for number in ids]


def _uuid(prefix: str, *seed: object) -> str:
    return f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_OID, repr(seed))}"


def when_free(service: Callable[[], object]) -> None:
    """Tries a reset or a driver upgrade until no client is in its way."""

    def attempt() -> bool:
        with suppress(InUse):
            service()
            return True
        return False

    wait_until(attempt, "the last NVML client to let go")


class Gpus:
    """The simulated GPUs of a cluster. A GPU is named by its node and its NVML index."""

    def __init__(
        self, folder: Path, nodes: Iterable[Node], library: Library, timing: Timing | None = None
    ) -> None:
        self._folder = folder
        self._timing = timing or Timing()
        self._installs: dict[str, int] = {}
        self._found: dict[str, list[GpuState]] = {}
        self.library = folder / "libnvidia-ml.so.1"
        folder.mkdir()
        image = built("libnvml_sim.so").read_bytes()
        if library.value:
            # Renamed in the symbol table, the functions are absent for dlsym.
            image = image.replace(library.value, b"gone" + library.value[4:])
        self.library.write_bytes(image)
        for node in nodes:
            self.install(node)

    def install(self, node: Node) -> None:
        """Gives a node new GPUs with new UUIDs, as swapping its tray does."""
        tray = self._installs[node.name] = self._installs.get(node.name, 0) + 1
        identities = [
            {
                "model": gpu.model,
                "uuid": _uuid("GPU", node.name, tray, minor),
                "minor": minor,
                "slices": [
                    {
                        "uuid": _uuid("MIG", node.name, tray, minor, instance),
                        "profile": profile,
                        "gpu_instance": instance,
                    }
                    for instance, profile in enumerate(gpu.slices, 1)
                ],
            }
            for gpu, minor in zip(node.gpus, node.minors(), strict=True)
        ]
        self._control(node.name, {"install": {"driver": node.driver, "gpus": identities}})
        if tray == 1:
            self.set_timing(node.name, self._timing)
        for index, gpu in enumerate(node.gpus):
            if gpu.persistence or gpu.limit_w is not None:
                self.set(node.name, index, persistence=True, limit_w=gpu.limit_w)
        self.remember(node.name)

    def on(self, node: str) -> list[GpuState]:
        gpus = self._control(node, "read")
        for gpu in gpus:
            for key in ("requested_profiles", "enforced_profiles"):
                gpu[key] = _names(gpu[key])
        return [GpuState(node=node, **gpu) for gpu in gpus]

    def all(self) -> list[GpuState]:
        return [gpu for node in self._installs for gpu in self.on(node)]

    def by_minor(self, node: str, minor: int) -> GpuState:
        """The GPU behind /dev/nvidia<minor>."""
        return {gpu.minor: gpu for gpu in self.on(node)}[minor]

    def set(
        self,
        node: str,
        index: int,
        *,
        limit_w: float | None = None,
        profiles: Iterable[str] | None = None,
        persistence: bool | None = None,
        demand_w: float | None = None,
        cap_fill: float | None = None,
        false_throttle: float | None = None,
        profile_limit_w: float | None = None,
        instant_draw: bool | None = None,
        work: dict[str, float] | None = None,
        ceiling_mhz: int | None = None,
    ) -> None:
        """Acts as another writer, or changes how the GPU behaves.

        `demand_w` is the draw without a limit, at first the maximum. `cap_fill` is the share of
        its cap that a capped GPU draws. `false_throttle` is the share of uncapped time that the
        driver counts as throttled. `profile_limit_w` is where firmware profiles move the limit.
        With `instant_draw`, the draw that is read is not the mean of the last second.
        `work` has the fields of `Work` in tests/nvml-sim/src/work.rs.
        """
        changes: list[object] = []
        if work is not None:
            changes.append({"work": work})
        if ceiling_mhz is not None:
            changes.append({"ceiling_mhz": ceiling_mhz})
        if instant_draw is not None:
            changes.append({"instant_draw": instant_draw})
        if cap_fill is not None:
            changes.append({"cap_fill": round(cap_fill * 1000)})
        if false_throttle is not None:
            changes.append({"false_throttle": round(false_throttle * 1000)})
        if profile_limit_w is not None:
            changes.append({"profile_limit_mw": _milliwatts(profile_limit_w)})
        if persistence is not None:
            changes.append({"persistence": persistence})
        if limit_w is not None:
            changes.append({"limit_mw": _milliwatts(limit_w)})
        if profiles is not None:
            changes.append({"profiles": sum(1 << PROFILE_IDS[name] for name in profiles)})
        if demand_w is not None:
            changes.append({"demand_mw": _milliwatts(demand_w)})
        self._change(node, index, *changes)

    def set_out_of_band_limit(self, node: str, index: int, limit_w: float | None) -> None:
        """Acts as the BMC, whose limit shows only in the enforced one."""
        limit_mw = None if limit_w is None else _milliwatts(limit_w)
        self._change(node, index, {"out_of_band_limit_mw": limit_mw})

    def set_module_limit(self, node: str, index: int, watts: float) -> None:
        """Limits the GPU's Grace module, which shows in no limit of the GPU's own."""
        self._change(node, index, {"module_limit_mw": _milliwatts(watts)})

    def set_timing(self, node: str, timing: Timing) -> None:
        microseconds = {
            "call_us": round(timing.call_s * 1e6),
            "start_us": round(timing.start_s * 1e6),
            "cold_gpu_us": round(timing.cold_gpu_s * 1e6),
        }
        self._control(node, {"timing": microseconds})

    def calls(self, node: str) -> Counter[str]:
        """How often all processes have called each symbol, such as "nvmlDeviceGetCount_v2"."""
        return Counter(self._control(node, "calls"))

    def has_clients(self, node: str) -> bool:
        return bool(self._control(node, "has_clients"))

    @contextmanager
    def attach(self, node: str) -> Iterator[None]:
        """Acts as another process that keeps NVML open, as DCGM does."""
        self.on(node)  # Loses the settings that a killed client left.
        with locked(self._folder / "nodes" / node / "clients", fcntl.LOCK_SH):
            yield

    def between_calls(self, node: str) -> AbstractContextManager[None]:
        """Keeps every process out of the node's driver."""
        return locked(self._folder / "nodes" / node / "driver.json")

    def reset_counters(self, node: str, index: int) -> None:
        self._change(node, index, "reset_counters")

    def run_processes(self, node: str, index: int, count: int) -> None:
        """Acts as programs that compute on the GPU without a job."""
        self._change(node, index, {"processes": count})

    def require_reset_for_mig(self, node: str, index: int) -> None:
        """Makes a new MIG mode wait for `reset` or `reboot`, as in a virtual machine."""
        self._change(node, index, {"mig_needs_reset": True})

    def reset(self, node: str, index: int) -> None:
        """Loses settings, counters and MIG instances, and brings in a pending mode; or InUse."""
        self._control(node, {"reset": {"gpu": index}})

    def upgrade_driver(self, node: str, version: str) -> None:
        """Changes the version and resets every GPU, or raises InUse."""
        self._control(node, {"upgrade_driver": version})

    def reboot(self, node: str) -> None:
        """Resets settings, counters and MIG. `Cluster.reboot` also restarts the node's daemons."""
        self._control(node, "reboot")
        self.remember(node)

    def inject(
        self,
        node: str,
        fault: Fault,
        *,
        gpu: int | None = None,
        after: int = 0,
        times: int | None = None,
    ) -> None:
        """Lets `after` matching calls pass, then strikes `times` of them, or all."""
        rule = {"effect": fault.effect, "calls": fault.calls}
        self._control(node, {"inject": {**rule, "gpu": gpu, "after": after, "times": times}})

    def clear_faults(self, node: str | None = None) -> None:
        for name in [node] if node else self._installs:
            self._control(name, "clear_faults")

    def events(self) -> list[Event]:
        """Everything that has happened on any node, in order."""
        self.all()  # Logs what a killed client left undone.
        *lines, _unfinished = (self._folder / "events.log").read_text().split("\n")
        events = [Event(**json.loads(line)) for line in dict.fromkeys(lines)]
        return [
            replace(it, old=_names(it.old), new=_names(it.new)) if it.what == "profiles" else it
            for it in events
        ]

    def writes(self) -> list[Event]:
        """The settings written through NVML, even those that changed nothing."""
        return [event for event in self.events() if event.cause == "nvml" and event.uuid]

    def loads(self) -> list[Event]:
        return [event for event in self.events() if event.what == "load"]

    def remember(self, node: str) -> None:
        """Makes the node's present settings count as "as found"."""
        self._found[node] = self.on(node)

    def altered(self) -> Altered:
        """The GPUs whose limit or profiles are not as found."""
        return {
            (node, now.minor): (now.limit_w, ",".join(now.enforced_profiles))
            for node, found in self._found.items()
            for then, now in zip(found, self.on(node), strict=True)
            if (then.limit_w, then.requested_profiles) != (now.limit_w, now.requested_profiles)
        }

    def changes(self, settings: Sequence[str]) -> list[str]:
        """Describes each of these GpuState fields that is not as found."""
        return [
            f"{node} GPU {now.index}: {name} is {getattr(now, name)}, was {getattr(then, name)}"
            for node, found in self._found.items()
            for then, now in zip(found, self.on(node), strict=True)
            for name in settings
            if getattr(then, name) != getattr(now, name)
        ]

    def _change(self, node: str, index: int, *changes: object) -> None:
        self._control(node, {"change": {"gpu": index, "changes": changes}})

    def _control(self, node: str, command: object) -> Any:  # noqa: ANN401
        request = json.dumps([{"root": str(self._folder), "node": node}, command])
        reply = ctypes.create_string_buffer(1 << 16)
        if code := _control_library().nvmlSimControl(request.encode(), reply, len(reply)):
            raise RuntimeError(f"the simulator answered {request} with NVML error {code}")
        answer = json.loads(reply.value)
        if "error" in answer:
            kind = InUse if answer["in_use"] else RuntimeError
            raise kind(f"the simulator refused {request}: {answer['error']}")
        return answer["answer"]
