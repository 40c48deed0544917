"""gpupowerd's line for each request: what it holds, when it shows, and what it never holds."""

import http.client
import json
import re
import secrets
import sqlite3
from contextlib import closing

import pytest

from rig import uniform_nodes
from rig.cluster import SERVER_PORT
from rig.sandbox import USERS
from rig.waiting import wait_until

TOKEN = secrets.token_hex(32)
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture
def serve(start_cluster):
    def start(level):
        cluster = start_cluster(nodes=uniform_nodes(1), gpupower_toml=f'log.level = "{level}"')
        (cluster.etc / "gpupower/token").touch(0o600)
        (cluster.etc / "gpupower/token").write_text(TOKEN)
        config = cluster.etc / "gpupower/gpupower.toml"
        tokens = '[server]\ntokens = [{file = "token", user = "root"}]\n'
        config.write_text(config.read_text().replace("[server]\n", tokens))
        cluster.server.restart()
        return cluster

    return start


def wait_for_line(cluster, kind, path, uid, status, method="POST"):
    """Returns the request's duration in milliseconds."""
    fields = f"method={method} path={path} peer=[0-9.]+ uid={uid} status={status}"
    line = re.compile(f"^gpupowerd: {kind} {fields} duration_ms=([0-9.]+)$", re.MULTILINE)
    wait_until(lambda: line.search(cluster.server.log.read_text()), line.pattern)
    return float(line.findall(cluster.server.log.read_text())[0])


def connect(cluster):
    connection = http.client.HTTPConnection("127.0.0.1", SERVER_PORT)
    with cluster.sandbox.network():
        connection.connect()
    return closing(connection)


def poll_until_nothing_is_new(connection, wait_ms):
    """Reports as a strict Prolog does, until one long poll has waited for all of its time."""
    stamp = {"boot_id": "b", "uptime_ns": 1}
    report = {"node": "n9", "version": "", "from_agent": False, "stamp": stamp}
    report |= {"generation": 0, "gpus": [], "holds": []}
    while True:
        body = json.dumps({"report": report, "wait_ms": wait_ms})
        connection.request("POST", "/v1/nodes/sync", body, BEARER)
        generation = json.load(connection.getresponse())["generation"]
        if generation == report["generation"]:
            return
        report["generation"] = generation
        stamp["uptime_ns"] += 1


def test_each_request_has_a_line_and_no_line_has_a_secret(serve):
    cluster = serve("trace")
    any_kind = "(?:slow )?request"
    cluster.gpupower("gpus", user="alice")
    wait_for_line(cluster, any_kind, "/v1/gpus[a-z/]*", USERS["alice"], 200)

    _, reply = cluster.http("/v1/web/link", "POST", b"{}", BEARER)
    link = json.loads(reply)["path"].removeprefix("/#login=")
    with connect(cluster) as connection:
        connection.request("POST", "/web/login", json.dumps(link))
        response = connection.getresponse()
        cookie, key = response.getheader("Set-Cookie").split(";")[0], json.load(response)
    session = {"Cookie": cookie, "gpupower-session": key}
    assert cluster.http("/v1/web/viewer", "POST", b"{}", session)[0] == 200
    wrong = secrets.token_hex(32)
    for header in ({"Authorization": f"Bearer {wrong}"}, {"gpupower-credential": wrong}):
        assert cluster.http("/v1/status", "POST", b"{}", header)[0] == 401
    assert cluster.http(f"/metrics?token={TOKEN}")[0] == 400
    assert cluster.http(f"/%23login={link}")[0] == 404
    with connect(cluster) as agent:
        agent.sock.settimeout(2)
        with pytest.raises(TimeoutError):
            poll_until_nothing_is_new(agent, wait_ms=60_000)

    wait_for_line(cluster, "request", "/v1/nodes/sync", 0, "none")
    for path in ("/v1/web/link", "/web/login", "/v1/web/viewer"):
        wait_for_line(cluster, any_kind, path, 0, 200)
    wait_for_line(cluster, any_kind, "/v1/status", "none", 401)
    wait_for_line(cluster, any_kind, "/metrics", "none", 400, "GET")
    wait_for_line(cluster, any_kind, "unknown", "none", 404, "GET")
    log = cluster.server.log.read_text()
    assert log.count("path=/v1/web/viewer") == 1
    for secret in (TOKEN, link, cookie.partition("=")[2], key, wrong, "MUNGE:", "token="):
        assert secret not in log


def test_by_default_only_slow_and_failed_requests_show(serve):
    cluster = serve("info")
    with connect(cluster) as late, connect(cluster) as agent:
        late.request("POST", "/v1/status", headers={**BEARER, "Content-Length": "2"})
        # Its body is missing for as long as this takes.
        poll_until_nothing_is_new(agent, wait_ms=2000)
        late.send(b"{}")
        assert late.getresponse().status == 200
    assert wait_for_line(cluster, "slow request", "/v1/status", 0, 200) >= 1000

    with closing(sqlite3.connect(next(cluster.state.rglob("gpupowerd.db")))) as database:
        database.execute("ALTER TABLE events RENAME TO lost")
        assert cluster.http("/v1/events", "POST", b'{"limit":1}', BEARER)[0] == 503
        database.execute("ALTER TABLE lost RENAME TO events")
    wait_for_line(cluster, "failed request", "/v1/events", 0, 503)
    log = cluster.server.log.read_text()
    assert "gpupowerd: request" not in log
    assert "slow request method=POST path=/v1/nodes/sync" not in log
