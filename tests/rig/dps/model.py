"""DPS's resource groups, behind both the gateway and dpsctl. It speaks the gateway's JSON."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rig.gpus import Gpus

Json = dict[str, Any]
OK: Json = {"status": {"ok": True}}
BUNDLE_LIMITS_W = {"MaxP": 990, "MaxQ": 810, "MaxLPS": 900}
CODES = {
    "InvalidArgument": (3, 400),
    "NotFound": (5, 404),
    "AlreadyExists": (6, 409),
    "FailedPrecondition": (9, 400),
    "Internal": (13, 500),
    "Unavailable": (14, 503),
    "Unauthenticated": (16, 401),
    # dpsctl's own, which no gateway sends.
    "CLIENT_ERROR": (2, 500),
}


class RpcError(Exception):
    def __init__(self, code: str, message: str) -> None:
        self.code, self.message = code, message
        self.number, self.http_status = CODES[code]


@dataclass
class Group:
    external_id: int
    nodes: list[str] = field(default_factory=list)
    active: bool = False
    bundle: str = "MaxP"
    priority: int = 0
    profiles: list[int] = field(default_factory=list)


# A reply, raw text, an RPC error, or an event that the call waits for before it is carried out.
Answer = Json | str | RpcError | threading.Event


class Model:
    def __init__(self, gpus: Gpus) -> None:
        self.groups: dict[str, Group] = {}
        self.calls: list[tuple[str, Json]] = []
        # What a client sent that the documentation does not allow.
        self.violations: list[str] = []
        # The fields of a create request that are dropped without a word, as unknown ones would be.
        self.dropped_fields: set[str] = set()
        self._gpus = gpus
        self._faults: dict[str, list[tuple[Answer, bool]]] = {}
        self._lock = threading.Lock()

    def inject(self, method: str, *answers: Answer, carried_out: bool = False) -> None:
        """The next calls of `method` get these answers, in place of their effect or after it."""
        self._faults[method] = [(answer, carried_out) for answer in answers]

    def changes(self) -> list[str]:
        return [method for method, _ in self.calls if method != "list"]

    def last(self, method: str) -> Json:
        return next(request for name, request in reversed(self.calls) if name == method)

    def violation(self, what: str) -> RpcError:
        self.violations.append(what)
        return RpcError("InvalidArgument", what)

    def call(self, method: str, request: Json) -> Json | str:
        handle: Callable[[Json], Json] = getattr(self, f"_{method}")
        with self._lock:
            self.calls.append((method, request))
            faults = self._faults.get(method)
            answer, carried_out = faults.pop(0) if faults else (None, True)
        if isinstance(answer, threading.Event):
            answer.wait(60)
            answer, carried_out = None, True
        with self._lock:
            reply = handle(request) if carried_out else OK
        if isinstance(answer, RpcError):
            raise answer
        return reply if answer is None else answer

    def _find(self, request: Json) -> Group:
        if request["groupName"] not in self.groups:
            raise RpcError("NotFound", "no such resource group")
        return self.groups[request["groupName"]]

    def _limit(self, nodes: list[str], watts: int | None) -> None:
        for node in nodes:
            for gpu in self._gpus.on(node):
                self._gpus.set_out_of_band_limit(node, gpu.index, watts)

    def _create(self, request: Json) -> Json:
        if request["groupName"] in self.groups:
            raise RpcError("AlreadyExists", "that name is taken")
        request = {key: value for key, value in request.items() if key not in self.dropped_fields}
        profiles = request.get("workloadProfileIds", [])
        if not all(3 <= number <= 258 for number in profiles):
            raise self.violation(f"profile ids {profiles}")
        self.groups[request["groupName"]] = Group(
            int(request["externalId"]),
            bundle=request.get("policyBundle", "MaxP"),
            priority=request.get("priority", 0),
            profiles=profiles,
        )
        return OK

    def _add(self, request: Json) -> Json:
        group = self._find(request)
        for node in request["resourceNames"]:
            if node not in {gpu.node for gpu in self._gpus.all()}:
                raise self.violation(f"unknown node {node}")
            for name, other in self.groups.items():
                if node in other.nodes:
                    return {"status": {"diagMsg": f"{node} already exists in group {name}"}}
        group.nodes += request["resourceNames"]
        return OK

    def _remove(self, request: Json) -> Json:
        group = self._find(request)
        group.nodes = [node for node in group.nodes if node not in request["resourceNames"]]
        self._limit(request["resourceNames"], None)
        return OK

    def _activate(self, request: Json) -> Json:
        group = self._find(request)
        if "async" in request:
            raise self.violation("an asynchronous activation")
        if group.active:
            raise RpcError("FailedPrecondition", "the group is in the wrong state")
        group.active = True
        self._limit(group.nodes, BUNDLE_LIMITS_W[group.bundle])
        return OK | {"nodeStatuses": {node: {"policyApplyStatus": OK} for node in group.nodes}}

    def _delete(self, request: Json) -> Json:
        group = self._find(request)
        if group.active:
            self._limit(group.nodes, None)
        del self.groups[request["groupName"]]
        return OK

    def _list(self, request: Json) -> Json:
        """The plain list leaves the active groups out, as NVIDIA's own test script expects."""
        listed = [
            {
                "groupName": name,
                "externalId": str(group.external_id),
                "activationStatus": "active" if group.active else "inactive",
                "resourceNames": [*group.nodes],
                "workloadProfileIds": {"ids": group.profiles},
                "policyBundle": group.bundle,
                "priority": group.priority,
            }
            for name, group in self.groups.items()
            if group.active == request.get("listActiveOnly", False)
        ]
        return OK | {"resourceGroups": listed}
