"""The HTTP gateway. It takes the documented fields alone, each of its own type."""

import json
import secrets
from http.server import BaseHTTPRequestHandler
from typing import Any

from rig.dps.model import Json, Model, RpcError

PREFIX = "/api/nvidia.dcpower.v1."
# By method: the model's name for it, its fields, and those that a careful client always sends.
METHODS: dict[str, tuple[str, dict[str, Any], set[str]]] = {
    "ResourceGroupCreate": (
        "create",
        {"externalId": (int, str), "groupName": str, "policyName": str, "properties": dict}
        | {"workloadProfileIds": list, "policyBundle": str, "priority": int}
        | {"prsEnabled": bool, "dpmEnable": bool, "sharedGpuEnable": bool},
        {"externalId", "groupName", "prsEnabled", "dpmEnable", "sharedGpuEnable"},
    ),
    "ResourceGroupAddResources": (
        "add",
        {"groupName": str, "resourceNames": list, "policyName": str}
        | {"strict": bool, "allowReprovision": bool},
        {"groupName", "resourceNames", "allowReprovision"},
    ),
    "ResourceGroupRemoveResources": (
        "remove",
        {"groupName": str, "resourceNames": list},
        {"groupName", "resourceNames"},
    ),
    "ActivateResourceGroup": (
        "activate",
        {"groupName": str, "strict": bool, "allowReprovision": bool}
        | {"async": dict, "partialActivation": dict},
        {"groupName", "allowReprovision"},
    ),
    "ResourceGroupDelete": (
        "delete",
        {"groupName": str, "wppsDisableAsyncVerification": bool},
        {"groupName"},
    ),
    "ResourceGroupList": ("list", {"listActiveOnly": bool}, set()),
}


class Accounts:
    """One account, or with no password a server that asks for none."""

    def __init__(self, password: str | None) -> None:
        self.password = password
        self.access: set[str] = set()
        self.refresh: set[str] = set()
        self.issued: list[str] = []
        # "password" or "refresh", for each time that tokens were given.
        self.logins: list[str] = []

    def grant(self, how: str) -> Json:
        access, refresh = secrets.token_hex(), secrets.token_hex()
        self.access.add(access)
        self.refresh.add(refresh)
        self.issued += [access, refresh]
        self.logins.append(how)
        return {"accessToken": access, "refreshToken": refresh}

    def log_in(self, request: Json) -> Json:
        if request != {"passwordCredential": {"username": "slurm", "password": self.password}}:
            raise RpcError("Unauthenticated", f"bad login: {json.dumps(request)}")
        return self.grant("password")

    def renew(self, request: Json) -> Json:
        if request.keys() != {"refreshToken"} or request["refreshToken"] not in self.refresh:
            raise RpcError("Unauthenticated", "bad refresh token")
        self.refresh.remove(request["refreshToken"])
        return self.grant("refresh")


def handler(model: Model, accounts: Accounts) -> type[BaseHTTPRequestHandler]:
    def answer(path: str, authorization: str, request: Json) -> Json | str:
        if path == f"{PREFIX}AuthService/Token":
            return accounts.log_in(request)
        if path == f"{PREFIX}AuthService/RefreshToken":
            return accounts.renew(request)
        if accounts.password and authorization not in {f"Bearer {it}" for it in accounts.access}:
            raise RpcError("Unauthenticated", f"bad token: {authorization}")
        method = METHODS.get(path.removeprefix(f"{PREFIX}ResourceGroupManagementService/"))
        if not method:
            raise model.violation(f"the path {path}")
        name, fields, required = method
        wrong = [
            key for key, value in request.items() if not isinstance(value, fields.get(key, ()))
        ]
        if faults := [*wrong, *(required - request.keys())]:
            raise model.violation(f"{name}: the fields {faults}")
        return model.call(name, request)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                if self.headers.get_content_type() != "application/json":
                    raise model.violation("the content type")
                status, reply = 200, answer(self.path, self.headers["Authorization"], request)
            except RpcError as error:
                status, reply = error.http_status, {"code": error.number, "message": error.message}
            body = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_arguments: object) -> None:
            pass

    return Handler
