"""TLS, bearer tokens, and the limits on requests."""

import http.client
import json
import os
import secrets
import socket

import pytest

from rig import uniform_nodes
from rig.cluster import SERVER_PORT
from rig.jobs import report, srun
from rig.sandbox import USERS
from rig.tls import make_certificate, make_server_certificate

LIST = ("/v1/gpus", "POST", b'{"nodes":null}')
PAUSE = ("/v1/mode", "POST", b'{"mode":"pause","nodes":null}')
TLS = """
url = "https://ctl:6840"
tls_certificate = "server.pem"
tls_key = "server.key"
tls_ca = "ca.pem"
"""
TOKENS = """
tokens = [
  { file = "root.token", user = "root" },
  { file = "alice.token", user = "alice" },
  { file = "metrics.token" },
]
"""


class Site:
    """A cluster whose server a test starts itself, with keys and tokens at hand."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.folder = cluster.etc / "gpupower"
        self.config = self.folder / "gpupower.toml"
        self.base = self.config.read_text()
        make_server_certificate(self.folder / "ca.pem", self.folder / "server.pem")
        self.tokens = {name: secrets.token_hex(32) for name in ("root", "alice", "metrics")}
        for name, token in self.tokens.items():
            file = self.folder / f"{name}.token"
            file.touch(0o600)
            file.write_text(f"{token}\r\n")
            os.chown(file, USERS.get(name, 0), 0)

    def configure(self, server):
        self.config.write_text(f"{self.base}\n[server]\n{server}")

    def serve(self):
        server = self.cluster.spawn("gpupowerd")
        assert "listening on" in next(line for line in server.stderr if "listen" in line)
        return server

    def bearer(self, name):
        return {"Authorization": f"Bearer {self.tokens[name]}"}


@pytest.fixture
def site(start_cluster):
    return Site(start_cluster(nodes=uniform_nodes(1), server=False))


def test_the_main_job_runs_over_tls_with_munge_and_with_tokens_alone(site):
    cluster = site.cluster
    site.configure(TLS + TOKENS)
    site.serve()
    assert srun(cluster, "--gpus=1", "--gpu-power=400").during == {("n1", 0): (400, "")}
    assert report(cluster, 1)["gpus"][0]["limit_w"] == 400
    with pytest.raises((http.client.HTTPException, ConnectionError)):
        cluster.http("/v1/health")

    site.base = site.base.replace("munge.socket.2", "absent.socket")
    site.configure(TLS + 'token_file = "root.token"')
    assert srun(cluster, "--gpus=1", "--gpu-power=450").during == {("n1", 0): (450, "")}
    assert not list(cluster.state.glob("n1/outbox/*"))
    own = {"GPUPOWER_TOKEN_FILE": "/etc/gpupower/alice.token"}
    shown = cluster.run("gpupower", "job", "2", "--json", user="alice", env=own)
    assert json.loads(shown.stdout)["gpus"][0]["limit_w"] == 450
    denied = cluster.run("gpupower", "mode", "pause", user="alice", env=own, check=False)
    assert (denied.returncode, "permission denied" in denied.stderr) == (1, True)

    make_certificate(site.folder / "ca.pem")
    refused = cluster.run("gpupower", "status", check=False)
    assert (refused.returncode, "certificate" in refused.stderr) == (1, True)

    site.configure('url = "http://ctl:6840"\ntoken_file = "root.token"')
    refused = cluster.run("gpupower", "status", check=False)
    assert (refused.returncode, "in the clear" in refused.stderr) == (1, True)


@pytest.mark.on_host
def test_the_authority_comes_from_the_named_file_or_else_from_the_system(site):
    def complaint(**env):
        return site.cluster.run("gpupower", "status", env=env, check=False).stderr

    site.configure(TLS)
    site.serve()
    ca = site.folder / "ca.pem"
    ca.write_bytes(b"\xef\xbb\xbf" + (plain := ca.read_bytes()))
    assert complaint() == ""

    (site.folder / "system.pem").write_bytes(plain)
    system = "/etc/gpupower/system.pem"
    make_certificate(ca)
    assert "certificate" in complaint(SSL_CERT_FILE=system)
    site.configure(TLS.replace('tls_ca = "ca.pem"', ""))
    assert complaint(SSL_CERT_FILE=system) == ""
    assert "UnknownIssuer" in complaint()
    assert "no bundle of trusted certificates" in complaint(SSL_CERT_FILE="/dev/null")


def test_a_token_does_what_its_user_may_within_the_limits(site):
    cluster = site.cluster
    site.configure(TOKENS)
    site.serve()

    def status(call, name):
        return cluster.http(*call, site.bearer(name))[0]

    assert [status(LIST, name) for name in ("root", "alice", "metrics")] == [200, 200, 403]
    assert [status(PAUSE, name) for name in ("alice", "metrics", "root")] == [403, 403, 200]
    for wrong in ("Bearer", "Bearer x", f"Basic {site.tokens['root']}"):
        assert cluster.http(*LIST, {"Authorization": wrong})[0] == 401

    deep = (*LIST[:2], b'{"extra":' + b"[" * 100_000)
    assert status(deep, "alice") == 400
    padded = LIST[2].ljust(2 << 20)
    assert status((*LIST[:2], padded), "alice") == 200
    code, body = cluster.http(*LIST[:2], padded + b" ", site.bearer("alice"))
    assert (code, b"at most 2097152 bytes" in body) == (400, True)

    # One call at a time may come no faster than the steady rate, on a busy machine.
    (bearer,) = site.bearer("alice").values()
    call = f"POST {LIST[0]} HTTP/1.1\r\nHost: localhost\r\nAuthorization: {bearer}\r\n\r\n"
    with cluster.sandbox.network():
        connection = socket.create_connection(("127.0.0.1", SERVER_PORT), timeout=60)
    with connection:
        replies = b""
        while b"HTTP/1.1 429" not in replies:
            expected = replies.count(b"HTTP/1.1 ") + 200
            assert expected < 20_000
            connection.sendall(call.encode() * 200)
            while replies.count(b"HTTP/1.1 ") < expected:
                more = connection.recv(1 << 20)
                assert more
                replies += more
    assert replies.partition(b"HTTP/1.1 429")[0].count(b"HTTP/1.1 ") > 1900
    assert status(LIST, "root") == 200


def test_a_server_that_cannot_be_safe_says_why_and_does_not_start(site):
    (site.folder / "short.token").touch(0o600)
    (site.folder / "open.token").write_text(site.tokens["root"])
    for server, cause in [
        ('tls_key = "server.key"', "needs both"),
        ('tls_certificate = "server.key"\ntls_key = "server.key"', "holds no certificate"),
        ('tls_certificate = "server.pem"\ntls_key = "ca.key"', "is not the key"),
        ('tls_certificate = "server.pem"\ntls_key = "none"', "/etc/gpupower/none"),
        ('tokens = [{ file = "short.token" }]', "holds no token"),
        ('tokens = [{ file = "open.token" }]', "chmod 600"),
        ('tokens = [{ file = "root.token", user = "carol" }]', "no user 'carol'"),
        ('tokens = [{ file = "root.token" }, { file = "root.token" }]', "the same token"),
    ]:
        site.configure(server)
        refused = site.cluster.run("gpupowerd", check=False)
        assert (refused.returncode, cause in refused.stderr) == (1, True), refused.stderr
    site.config.write_text(site.base)
