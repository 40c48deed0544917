"""The database and node files of every release open whole."""

import json

import pytest

from rig import wait_until
from rig.jobs import report
from rig.stored import STORED, put_in_place, site


def narrowed(now, then):
    """`now` without the keys and the last entries that were added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: narrowed(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list):
        return [narrowed(*pair) for pair in zip(now, then, strict=False)]
    return now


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
