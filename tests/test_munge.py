"""Requests and replies count only with a credential of the private cluster's own munged."""

import json
import re
import select
import signal
import socketserver
import threading
import uuid
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler

import pytest

from rig import Hook, uniform_nodes
from rig.cluster import SERVER_PORT
from rig.jobs import report, srun
from rig.munge import HEADER, credential, signed

LIST = ("/v1/gpus", b'{"nodes":null}')


@pytest.fixture
def cluster(start_cluster):
    return start_cluster(nodes=uniform_nodes(1))


def status(cluster, path, body, headers):
    return cluster.http(path, "POST", body, headers)[0]


def test_a_request_needs_a_fresh_credential_made_for_it(cluster):
    headers = signed(cluster, "alice", *LIST)
    assert status(cluster, *LIST, headers) == 200
    assert status(cluster, *LIST, headers) == 401
    assert status(cluster, *LIST, {}) == 401
    for garbage in ("", "MUNGE:", "MUNGE:AAAA:", "x" * 5000):
        assert status(cluster, *LIST, {HEADER: garbage}) == 401
    assert status(cluster, LIST[0], b'{"nodes":[]}', signed(cluster, "root", *LIST)) == 401
    assert status(cluster, "/v1/nodes", LIST[1], signed(cluster, "root", *LIST)) == 401
    broken = (LIST[0], b'{"nodes":')
    assert status(cluster, *broken, signed(cluster, "root", *broken)) == 400


def test_a_replys_credential_is_only_for_its_caller_and_only_for_a_moment(cluster):
    connection = HTTPConnection("127.0.0.1", SERVER_PORT)
    with closing(connection):
        headers = signed(cluster, "alice", *LIST)
        with cluster.sandbox.network():
            connection.request("POST", *LIST, headers)
        reply = connection.getresponse().headers[HEADER]
    unmunge = ("unmunge", "--output=/dev/null", "--metadata=-")
    assert "Unauthorized" in cluster.run(*unmunge, stdin=reply, user="bob", check=False).stderr
    metadata = cluster.run(*unmunge, stdin=reply, user="alice").stdout
    assert 30 <= int(re.search(r"TTL: +(\d+)", metadata)[1]) < 60


def test_only_root_and_slurm_user_speak_for_the_hooks(cluster):
    job = cluster.start_job("--gpus=1")
    identity = {"id": job, "restart_count": 0, "uid": 2001, "user": "alice"}
    body = json.dumps({"job": identity}).encode()
    for path in ("/v1/nodes/sync", "/v1/sync", "/v1/jobs/start", "/v1/jobs/end"):
        assert status(cluster, path, body, signed(cluster, "alice", path, body)) == 403
    assert report(cluster, job)["state"] == "running"
    cluster.end_job(job)
    for user in ("root", "slurm"):
        headers = signed(cluster, user, "/v1/jobs/end", body)
        assert status(cluster, "/v1/jobs/end", body, headers) == 200


@contextmanager
def mock_server(cluster, reply, signer, *, signed_reply=None, signed_request=None):
    """Answers in gpupowerd's place, on the private cluster's loopback."""
    body = json.dumps(reply).encode()
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            asked.append(self.path)
            self.send_response(200)
            if signer:
                request = (signed_request or self.headers[HEADER]).encode()
                parts = (b"gpupower reply", request, (200).to_bytes(2, "big"), signed_reply or body)
                self.send_header(HEADER, credential(cluster, signer, *parts))
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    class Server(socketserver.TCPServer):
        allow_reuse_address = True

    with cluster.sandbox.network():
        server = Server(("127.0.0.1", SERVER_PORT), Handler)
    with server:
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        try:
            yield
        finally:
            server.shutdown()
            thread.join()
    assert asked


UNTRUSTED = [
    {"signer": None},
    {"signer": "alice"},
    {"signer": "root", "signed_reply": b"another reply"},
    {"signer": "root", "signed_request": "another request"},
]


def test_the_cli_believes_only_the_servers_reply(cluster):
    cluster.server.stop()
    with mock_server(cluster, [], "root"):
        assert cluster.gpupower("events")["events"] == []
    for way in UNTRUSTED:
        with mock_server(cluster, [], **way):
            answer = cluster.run("gpupower", "events", check=False)
        assert (answer.returncode, "is not gpupowerd's" in answer.stderr) == (1, True), way


def test_the_hooks_believe_only_the_servers_reply(cluster):
    cluster.server.stop()
    refusal = {"verdict": "refused", "reason": "no", "for_good": False}
    strict = {"SPANK_GPUPOWER_STRICT": "1"}
    with mock_server(cluster, refusal, "root"):
        assert cluster.call_hook(Hook.PROLOG_SLURMCTLD, 900, env=strict).returncode == 1
    for way in UNTRUSTED:
        with mock_server(cluster, refusal, **way):
            assert cluster.call_hook(Hook.PROLOG_SLURMCTLD, 900, env=strict).returncode == 0, way

    def limit_under(**way):
        record = json.loads((cluster.state / "n1/record.json").read_text())["content"]
        pause = {**record["desired"], "generation": 10**6, "mode": "pause"}
        with mock_server(cluster, pause, **way):
            return srun(cluster, "--gpus=1", "--gpu-power=400").during

    srun(cluster, "--gpus=1")
    for way in UNTRUSTED:
        assert limit_under(**way) == {("n1", 0): (400, "")}, way
    assert len(list(cluster.state.glob("n1/outbox/*"))) == 1 + len(UNTRUSTED)
    assert limit_under(signer="root") == {}


def test_hooks_go_on_without_munge(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1))
    config = cluster.etc / "gpupower/gpupower.toml"
    config.write_text(config.read_text().replace("munge.socket.2", "absent.socket"))
    ran = srun(cluster, "--gpus=1", "--gpu-power=400")
    assert (ran.status, ran.during) == (0, {("n1", 0): (400, "")})
    answer = cluster.run("gpupower", "events", check=False)
    assert (answer.returncode, "absent.socket" in answer.stderr) == (1, True)


def test_a_munged_that_hangs_holds_up_only_those_who_need_it(cluster):
    token = cluster.etc / "gpupower/token"
    token.touch(0o600)
    token.write_text(uuid.uuid4().hex)
    config = cluster.etc / "gpupower/gpupower.toml"
    tokens = '[server]\ntokens = [{ file = "token", user = "alice" }]'
    config.write_text(config.read_text().replace("[server]", tokens))
    cluster.server.restart()
    ending = ("/v1/jobs/end", b'{"job":{"id":900,"restart_count":0,"uid":2001,"user":"alice"}}')
    before, during, after = (signed(cluster, "root", *ending) for _ in range(3))
    assert status(cluster, *ending, before) == 200
    cluster.munged.process.send_signal(signal.SIGSTOP)
    try:
        stuck = [HTTPConnection("127.0.0.1", SERVER_PORT) for _ in range(40)]
        with cluster.sandbox.network():
            for connection in stuck:
                connection.request("POST", *ending, during)
        assert status(cluster, *LIST, {"Authorization": f"Bearer {token.read_text()}"}) == 200
        assert not select.select([it.sock for it in stuck], [], [], 0)[0]
        hook = cluster.call_hook(Hook.PROLOG, 901)
        assert (hook.returncode, "cannot reach munged: no answer" in hook.stderr) == (0, True)
        for connection in stuck:
            with closing(connection):
                reply = connection.getresponse()
                assert (reply.status, b"cannot reach munged" in reply.read()) == (401, True)
    finally:
        cluster.munged.process.send_signal(signal.SIGCONT)
    assert status(cluster, *ending, after) == 200
    cluster.call_hook(Hook.EPILOG, 901)
