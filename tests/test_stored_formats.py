"""The database and node files of every release open whole."""

import json
import re

import pytest

from rig import wait_until
from rig.budget import Budget
from rig.jobs import report
from rig.munge import signed
from rig.stored import STORED, narrowed, put_in_place, site


@pytest.mark.parametrize("release", sorted(STORED.iterdir()), ids=lambda folder: folder.name)
def test_what_a_release_stored_is_all_there(start_cluster, release):
    cluster = start_cluster(**site())
    for daemon in (cluster.server, *cluster.agents.values()):
        daemon.stop()
    put_in_place(release, cluster)
    cluster.server.start()
    for view, then in json.loads((release / "shown.json").read_text()).items():
        assert narrowed(cluster.gpupower(*view.split()), then) == then, view

    assert cluster.run("gpupower", "job", "2", check=False).returncode == 1
    cluster.agents["n1"].start()
    wait_until(lambda: not list(cluster.state.glob("n1/outbox/*")), "n1's outbox to be delivered")
    (gpu,) = report(cluster, 2)["gpus"]
    assert (gpu["enforced_profiles"], gpu["energy_j"] > 0) == (["LLM_TRAINING"], True)
    assert not list(cluster.state.glob("n1/**/*.damaged"))


def test_a_node_of_the_first_release_is_refused_and_named_until_its_upgrade(start_cluster):
    budget = Budget(start_cluster(**site()))
    cluster = budget.cluster
    cluster.agents["n1"].stop()
    body = json.dumps({"report": {"node": "n1", "version": "0.1.0", "holds": []}}).encode()
    headers = signed(cluster, "root", "/v1/sync", body)
    status, reply = cluster.http("/v1/sync", "POST", body, headers)
    assert (status, b"until you upgrade it" in reply) == (409, True)
    assert re.search(r"n1.*runs gpupower 0\.1\.0", budget.attempt("status").stdout)

    cluster.agents["n1"].start()
    budget.wait_status(lambda it: it["healthy"], "the upgraded node's report")
