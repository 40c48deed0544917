"""Under PrivateData=jobs, nothing tells a user of another's job."""

import json
import re
import secrets

from rig import uniform_nodes
from rig.budget import budget_setup, one_rack
from rig.waiting import wait_until

FIRST_JOB = "FirstJobId=7654321"
SECRETS = re.compile(r"76543\d\d|alice|MAX_Q")
COMMANDS = [
    "status",
    "events",
    "jobs",
    "gpus",
    "gpu n1:0",
    "rg list",
    "pool list",
    "report --by user",
]


def set_private_data(cluster, value):
    conf = cluster.etc / "slurm/slurm.conf"
    conf.write_text(re.sub(r"PrivateData=\w+", f"PrivateData={value}", conf.read_text()))
    cluster.run("scontrol", "reconfigure")


def said(cluster, line, user):
    result = cluster.run("gpupower", *line.split(), "--json", user=user, check=False)
    assert result.returncode in (0, 1), result
    return result.stdout + result.stderr


def test_the_server_shows_a_job_only_to_its_owner_and_to_admins(start_cluster):
    tokens = 'tokens = [{ file = "bob.token", user = "bob" }, { file = "metrics.token" }]'
    setup = budget_setup(one_rack(1800))
    setup["slurm_conf"] += f"\n{FIRST_JOB}\nPrivateData=usage"
    cluster = start_cluster(**setup)
    bearer = {}
    for name in ("bob", "metrics"):
        token, file = secrets.token_hex(32), cluster.etc / f"gpupower/{name}.token"
        file.touch(0o600)
        file.write_text(token)
        bearer[name] = {"Authorization": f"Bearer {token}"}
    config = cluster.etc / "gpupower/gpupower.toml"
    config.write_text(config.read_text().replace("[server]", f"[server]\n{tokens}"))
    cluster.server.restart()
    wait_until(lambda: cluster.run("gpupower", "status", check=False).returncode == 0, "health")

    job = cluster.start_job("-w", "n1", "--gres=gpu:2", "--gpu-power-profile=max-q")
    operation = cluster.gpupower("set", "--job", str(job), "--cap", "900", user="alice")

    def ask(path, **call):
        return cluster.http(path, "POST", json.dumps(call).encode(), bearer["bob"])[1].decode()

    def found(word):
        return len(json.loads(ask("/v1/gpus/find", filter={"search": word}, offset=0))["gpus"])

    def seen_by_bob():
        return {
            **{line: said(cluster, line, "bob") for line in COMMANDS},
            "list": ask("/v1/gpus"),
            "operation": ask("/v1/operations/show", id=operation["operation_id"], wait_ms=0),
            "metrics": cluster.http("/metrics")[1].decode(),
            "metrics by token": cluster.http("/metrics", headers=bearer["bob"])[1].decode(),
        }

    def leaks():
        return {name for name, text in seen_by_bob().items() if SECRETS.search(text)}

    words = [str(job), "slurm-76", "max-q"]
    assert set(seen_by_bob()) - leaks() == {"jobs", "pool list", "report --by user"}
    assert [found(word) for word in words] == [2, 2, 2]

    set_private_data(cluster, "jobs")
    wait_until(lambda: not found(str(job)), "the server to follow PrivateData")
    assert not leaks()
    assert [found(word) for word in [*words, "assigned"]] == [0, 0, 0, 2]
    assert '"running_jobs": 0' in said(cluster, "pool list", "bob")
    for line in ("job {}", "set --job {} --cap 300", "rg status --resource-group slurm-{}"):
        real, absent = (
            said(cluster, line.format(it), "bob").replace(str(it), "") for it in (job, 5)
        )
        assert real == absent
    for line in ("status", "events", "jobs", "gpus", "gpu n1:0", "rg list"):
        assert all(str(job) in said(cluster, line, user) for user in ("alice", "root")), line
    assert f'job_id="{job}"'.encode() in cluster.http("/metrics", headers=bearer["metrics"])[1]


def test_a_node_without_a_server_hides_jobs_too(start_cluster):
    cluster = start_cluster(
        nodes=uniform_nodes(1), server=False, slurm_conf=f"{FIRST_JOB}\nPrivateData=jobs"
    )
    job = cluster.start_job("--gpus=4", "--gpu-power-profile=max-q")
    for line in ("gpus", "gpu n1:0", "jobs"):
        assert str(job) in said(cluster, line, "alice"), line
        assert not SECRETS.search(said(cluster, line, "bob")), line
    real, absent = (said(cluster, f"job {it}", "bob").replace(str(it), "") for it in (job, 5))
    assert real == absent
