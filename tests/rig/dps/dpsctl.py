"""dpsctl: a script that hands its arguments to the test, which takes the documented flags alone."""

import json
import re
from collections.abc import Callable
from socketserver import StreamRequestHandler
from typing import Any

from rig.dps.gateway import Accounts
from rig.dps.model import Json, Model, RpcError

SCRIPT = """#!/bin/bash
exec 3<>/dev/tcp/127.0.0.1/{port} || exit
printf '%s\\0' "$UID" "$HOME" "$DPSCTL_USERNAME" "$DPSCTL_PASSWORD" "$@" >&3
echo >&3
read -r status <&3
cat <&3
exit "$status"
"""
GLOBAL_FLAGS = ["--host", "dps.example", "--port", "443"]

# A flag's field in the gateway's JSON, and how its value is read. A switch has no reader.
Flag = tuple[str, Callable[[str], Any] | None]
GROUP: dict[str, Flag] = {"--resource-group": ("groupName", str)}
NODES: dict[str, Flag] = {"--entities": ("resourceNames", lambda text: text.split(","))}
STRICT: dict[str, Flag] = {"--strict-policy": ("strict", None)}
VERBS: dict[str, dict[str, Flag]] = {
    "create": {
        **GROUP,
        "--external-id": ("externalId", int),
        "--policy-bundle": ("policyBundle", str),
        "--priority": ("priority", int),
        "--workload-profile-ids": ("workloadProfileIds", lambda text: json.loads(f"[{text}]")),
    },
    "add": {**GROUP, **NODES, **STRICT},
    "remove": {**GROUP, **NODES},
    "activate": {**GROUP, **STRICT, "--sync": ("sync", None)},
    "delete": GROUP,
    "list": {"--active": ("listActiveOnly", None)},
}


def _parse(model: Model, words: list[str]) -> tuple[str, Json]:
    if words[0] != "resource-group" or words[1] not in VERBS:
        raise model.violation(f"the command {words}")
    verb, rest, request = words[1], iter(words[2:]), {}
    for flag in rest:
        if flag not in VERBS[verb]:
            raise model.violation(f"{verb}: the flag {flag}")
        name, read = VERBS[verb][flag]
        request[name] = read(next(rest)) if read else True
    if verb == "activate" and not request.pop("sync", False):
        request["async"] = {}
    return verb, request


def _snake_case(text: str) -> str:
    return re.sub(r'"\w+":', lambda key: re.sub("([A-Z])", r"_\1", key[0]).lower(), text)


def handler(
    model: Model, accounts: Accounts, runs: list[tuple[int, list[str]]]
) -> type[StreamRequestHandler]:
    """`runs` gets each run's user and arguments."""

    def answer(home: str, username: str, password: str, words: list[str]) -> str:
        if not home or words[: len(GLOBAL_FLAGS)] != GLOBAL_FLAGS:
            raise model.violation(f"HOME is {home!r}, and the arguments are {words}")
        words = words[len(GLOBAL_FLAGS) :]
        if words == ["login"]:
            accounts.log_in({"passwordCredential": {"username": username, "password": password}})
            return "Logged in"
        if accounts.password and not accounts.access:
            if accounts.logins:
                raise RpcError("Unauthenticated", "the login has expired")
            raise RpcError("CLIENT_ERROR", "no access token available")
        verb, request = _parse(model, words)
        reply = model.call(verb, request)
        if isinstance(reply, str):
            return reply
        if verb == "list":
            groups = [it | {"externalId": int(it["externalId"])} for it in reply["resourceGroups"]]
            reply = {"resourceGroups": groups}
        return _snake_case(json.dumps(reply, indent=2))

    class Handler(StreamRequestHandler):
        def handle(self) -> None:
            uid, home, username, password, *words, _ = self.rfile.readline().decode().split("\0")
            runs.append((int(uid), words))
            try:
                status, output = 0, answer(home, username, password, words)
            except RpcError as error:
                failure = {"code": error.code, "message": error.message}
                status, output = 1, json.dumps({"status": {"error": failure}})
            self.wfile.write(f"{status}\n{output}\n".encode())

    return Handler
