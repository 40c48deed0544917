"""Slurm's GPU indices lead to the right simulated GPU, and never to a neighbour's."""

import shutil
from collections import Counter

import pytest

from rig import Fault, Gpu, Hook, Node, uniform_nodes, wait_until
from rig.jobs import enforced, groups, report, srun, told, wait_released

MAX_Q = "--gpu-power-profile=max-q"
# In NVML's order. No GPU's minor number is its index.
MINORS = (2, 3, 1, 0)
SHUFFLED = [Gpu("H100", minor) for minor in MINORS]


def written_minors(cluster, node="n1"):
    minors = {gpu.uuid: gpu.minor for gpu in cluster.gpus.on(node)}
    return {minors[event.uuid] for event in cluster.gpus.writes() if event.node == node}


def check_orders(cluster, orders):
    """Fills each node with jobs of one GPU, and finds each job's GPU by its cap."""
    script = "echo $SLURM_JOB_GPUS > gpu-$SLURM_JOB_ID; until [ -e end ]; do sleep 0.1; done"
    jobs = {
        cluster.sbatch("-w", node, "--gres=gpu:1", f"--gpu-power={cap}", script=script): (node, cap)
        for node, order in orders.items()
        for cap in range(300, 300 + len(order))
    }
    for job, (node, cap) in jobs.items():
        index = int(cluster.wait_file(f"gpu-{job}"))
        capped = [gpu.minor for gpu in cluster.gpus.on(node) if gpu.limit_w == cap]
        assert capped == [orders[node][index]], (node, index)
    (cluster.work / "end").touch()
    cluster.wait_idle()
    for node, order in orders.items():
        assert written_minors(cluster, node) == set(order), node


def test_indices_follow_the_order_of_types_lines_and_files(start_cluster):
    mixed = [Gpu("A100", 3), Gpu("H100", 0), Gpu("A100", 1), Gpu("H100", 2)]
    cluster = start_cluster(
        nodes=[
            Node("sorted", SHUFFLED),
            Node("files", SHUFFLED),
            Node("skipped", SHUFFLED, gres="gpu:3"),
            Node("types", mixed, gres="gpu:h100:2,gpu:a100:2"),
        ],
        gres_conf="""
            NodeName=sorted Name=gpu Type=h100 File=/dev/nvidia[0-3]
            NodeName=files Name=gpu Type=h100 File=/dev/nvidia[3,0]
            NodeName=files Name=gpu Type=h100 File=/dev/nvidia[1-2]
            NodeName=skipped Name=gpu File=/dev/nvidia[0,2-3]
            NodeName=types Name=gpu Type=a100 File=/dev/nvidia[1,3]
            NodeName=types Name=gpu Type=h100 File=/dev/nvidia2
            NodeName=types Name=gpu Type=h100 File=/dev/nvidia0
        """,
    )
    orders = {"files": [3, 0, 1, 2], "skipped": [0, 2, 3], "types": [2, 0, 1, 3]}
    check_orders(cluster, {"sorted": [0, 1, 2, 3], **orders})


@pytest.mark.parametrize("has_links", [True, False], ids=["nvml", "nvidia"])
def test_indices_follow_the_detected_order(start_cluster, has_links):
    """Debian's Slurm has no NVML, so its own stand-in for detection lists the GPUs."""

    def links(index):
        row = ",".join("-1" if other == index else "0" for other in range(4))
        return row if has_links else "(null)"

    detected = "".join(
        f"h100|16|0-15|{links(index)}|/dev/nvidia{minor}\n" for index, minor in enumerate(MINORS)
    )
    cluster = start_cluster(
        nodes=[Node("n1", SHUFFLED)], gres_conf="", etc={"slurm/fake_gpus.conf": detected}
    )
    check_orders(cluster, {"n1": list(MINORS) if has_links else sorted(MINORS)})


def held_minors(cluster, job, gpus, visible):
    """Calls the node hooks by hand, for what only a Slurm with NVML would tell them."""
    env = {"SPANK_GPUPOWER_CAP": "300", "CUDA_VISIBLE_DEVICES": visible}
    assert cluster.call_hook(Hook.PROLOG, job, gpus=gpus, env=env).returncode == 0
    minors = sorted(minor for _, minor in cluster.gpus.altered())
    assert cluster.call_hook(Hook.EPILOG, job, gpus=gpus, env=env).returncode == 0
    return minors


def test_autodetect_with_nvml_means_nvmls_order(start_cluster):
    cluster = start_cluster(nodes=[Node("n1", SHUFFLED)], server=False)
    (cluster.etc / "slurm/gres.conf").write_text("AutoDetect=nvml\n")
    assert [held_minors(cluster, 900 + n, str(n), str(n)) for n in range(4)] == [[2], [3], [1], [0]]
    (cluster.etc / "slurm/gres.conf").write_text("AutoDetect=nvidia\n")
    assert [held_minors(cluster, 910 + n, str(n), str(n)) for n in range(4)] == [[0], [1], [2], [3]]


NVML_AND_FILES = "AutoDetect=nvml\nName=gpu Type=h100 File=/dev/nvidia[0-3]\n"
UNPRIVILEGED = "/usr/bin/setpriv --inh-caps=-all --bounding-set=-all"


@pytest.mark.parametrize("launcher", ["", UNPRIVILEGED], ids=["root", "unprivileged"])
def test_a_slurmd_without_nvml_keeps_the_order_of_the_files(start_cluster, launcher):
    """Without capabilities slurmd's memory map cannot be read, as can happen to the agent."""
    cluster = start_cluster(nodes=[Node("n1", SHUFFLED)], gres_conf=NVML_AND_FILES)
    cluster.hooks.wrap(Hook.PROLOG, f'exec {launcher} "$HOOK"')
    check_orders(cluster, {"n1": [0, 1, 2, 3]})


def test_the_plugin_folder_decides_the_order_or_nothing_is_touched(start_cluster):
    cluster = start_cluster(nodes=[Node("n1", SHUFFLED)], gres_conf=NVML_AND_FILES, server=False)
    cluster.slurmd["n1"].stop()
    slurm_conf = cluster.etc / "slurm/slurm.conf"
    sound = slurm_conf.read_text()
    slurm_conf.write_text(f"{sound}PluginDir=/absent:{cluster.work}\n")
    held = [held_minors(cluster, 900, "0", "0")]
    for job, plugin in enumerate(["gpu_generic.so", "gpu_nvml.so"], 901):
        (cluster.work / plugin).touch()
        held.append(held_minors(cluster, job, "0", "0"))
    slurm_conf.write_text(sound)
    assert held == [[], [0], [MINORS[0]]]
    assert "set PluginDir" in report(cluster, 900)["notices"][0]


def test_a_dynamic_nodes_gres_is_read_from_roots_slurmd_by_any_of_its_names(start_cluster):
    cluster = start_cluster(nodes=[Node("n1", SHUFFLED)], server=False)
    cluster.slurmd["n1"].stop()
    paths = [cluster.etc / "slurm" / name for name in ("slurm.conf", "gres.conf")]
    sound = {path: path.read_text() for path in paths}
    paths[0].write_text(sound[paths[0]].replace("NodeName=n1", "NodeName=other"))
    paths[1].write_text("Name=gpu Type=a File=/dev/nvidia0\nName=gpu Type=b File=/dev/nvidia1\n")
    stand_in = shutil.copy(cluster.sandbox.path("/bin/dash"), cluster.work / "slurmd-wlm")
    held = []
    for job, (user, node) in enumerate([("alice", "n1"), ("root", "n2"), ("root", "n1")], 900):
        wait = ["-c", "echo started; read line", "slurmd"]
        arguments = ["-Z", "-N", node, "--conf", "Gres=gpu:b:1,gpu:a:1"]
        assert cluster.spawn(stand_in, *wait, *arguments, user=user).stdout.readline()
        held.append(held_minors(cluster, job, "0", "0"))
    for path, text in sound.items():
        path.write_text(text)
    assert held == [[], [], [1]]


def test_a_device_file_by_another_name_leads_to_its_gpu(start_cluster):
    cluster = start_cluster(nodes=[Node("n1", SHUFFLED)])
    make = """
        mkdir /dev/gpus && cd /dev/gpus
        ln -s ../nvidia2 nvidia0
        ln -s /dev/nvidia0 by-slot && ln -s by-slot card0
        mknod card1 c 195 3
        mknod nvidia2 c 195 1
    """
    cluster.run("sh", "-ec", make)
    files = ",".join(f"/dev/gpus/{name}" for name in ("nvidia0", "card0", "card1", "nvidia2"))
    (cluster.etc / "slurm/gres.conf").write_text(f"Name=gpu Type=h100 File={files}\n")
    cluster.slurmd["n1"].restart()
    check_orders(cluster, {"n1": [2, 0, 3, 1]})


def test_a_uuid_outranks_an_index_and_an_unknown_device_touches_nothing(start_cluster):
    cluster = start_cluster(nodes=[Node("n1", SHUFFLED)], server=False)
    uuids = {gpu.minor: gpu.uuid for gpu in cluster.gpus.on("n1")}
    assert held_minors(cluster, 900, "0,1", f"{uuids[3]},{uuids[2]}") == [2, 3]
    assert held_minors(cluster, 901, "2", None) == [2]
    assert held_minors(cluster, 902, "2", "0") == [2]
    for job, (gpus, visible) in enumerate([("4", "4"), ("0", "GPU-0000"), ("-1", "-1")], 903):
        assert held_minors(cluster, job, gpus, visible) == []
        assert "untouched" in report(cluster, job)["notices"][0]
    (cluster.etc / "slurm/gres.conf").unlink()
    assert held_minors(cluster, 910, "0", "0") == []


def test_a_lost_gpu_does_not_shift_its_neighbours(start_either):
    cluster = start_either(nodes=[Node("n1", SHUFFLED)])
    srun(cluster, "--gpus=1")
    cluster.gpus.inject("n1", Fault.lost_gpu(), gpu=MINORS.index(1))
    ran = srun(cluster, "--gpus=3", "--gpu-power=300")
    assert (ran.status, ran.during) == (0, {("n1", 0): (300, ""), ("n1", 2): (300, "")})
    assert any("warning" in line for line in ran.told)
    assert written_minors(cluster) == {0, 2}
    assert report(cluster, ran.job)["energy_j"] is None


def test_a_gpu_lost_before_any_job_touches_no_neighbour(start_cluster):
    cluster = start_cluster(nodes=[Node("n1", SHUFFLED)])
    cluster.gpus.inject("n1", Fault.lost_gpu(), gpu=MINORS.index(0))
    ran = srun(cluster, "--gpus=1", "--gpu-power=300")
    assert (ran.status, cluster.gpus.writes()) == (0, [])
    assert any("warning" in line for line in ran.told)


def test_two_jobs_on_one_node_each_have_their_own_gpus(start_either):
    cluster = start_either(nodes=uniform_nodes(1))
    first = cluster.start_job("--gpus=1", MAX_Q)
    plain = cluster.start_job("--gpus=1")
    second = cluster.start_job("--gpus=2", "--gpu-power=400", user="bob")
    bobs = {("n1", 2): (400, ""), ("n1", 3): (400, "")}
    assert cluster.gpus.altered() == {("n1", 0): (850, "MAX_Q"), **bobs}
    if cluster.setup.server:
        assert groups(cluster) == [(job, ["n1"]) for job in (first, plain, second)]
    cluster.end_job(first)
    assert cluster.gpus.altered() == bobs
    cluster.end_job(second)
    assert written_minors(cluster) == {0, 2, 3}
    for job, minors in ((first, [0]), (plain, [1]), (second, [2, 3])):
        gpus = [cluster.gpus.by_minor("n1", minor) for minor in minors]
        shown = [(gpu["index"], gpu["uuid"]) for gpu in report(cluster, job)["gpus"]]
        assert shown == [(gpu.index, gpu.uuid) for gpu in gpus]


def assert_declined(cluster, job, minor):
    assert any("declined" in line for line in told(cluster.output(job)))
    (gpu,) = report(cluster, job)["gpus"]
    assert (gpu["uuid"], gpu["shared"]) == (cluster.gpus.by_minor("n1", minor).uuid, True)


def test_a_mig_slice_is_declined_and_shifts_no_whole_gpu(start_either):
    split = Gpu("A100", minor=0, slices=["3g.20gb"] * 2)
    cluster = start_either(
        nodes=[Node("n1", [Gpu("A100", minor=1), split], gres="gpu:half:2,gpu:a100:1")],
        gres_conf="""
            Name=gpu Type=half MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap[12-13]
            Name=gpu Type=half MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap[21-22]
            Name=gpu Type=a100 File=/dev/nvidia1
        """,
    )
    halves = [cluster.start_job("--gres=gpu:half:1", "--gpu-power=150") for _ in range(2)]
    assert srun(cluster, "--gres=gpu:a100:1", "--gpu-power=250").during == {("n1", 1): (250, "")}
    for job in halves:
        assert cluster.end_job(job) == "COMPLETED"
        assert_declined(cluster, job, 0)
        assert report(cluster, job)["notices"] == report(cluster, halves[0])["notices"]
    assert srun(cluster, "--gres=gpu:half:1", "--gpu-power=150", "--gpu-power-strict").status != 0

    slices = cluster.gpus.by_minor("n1", 0).slice_uuids
    assert held_minors(cluster, 900, "1", slices[1]) == []
    assert report(cluster, 900)["gpus"][0]["shared"]
    assert written_minors(cluster) == {1}
    assert srun(cluster, "--gres=gpu:half:2", "--gpu-power=150").during == {("n1", 0): (150, "")}


@pytest.mark.parametrize(("kind", "total", "part"), [("shard", 8, 1), ("mps", 200, 25)])
def test_a_share_of_a_gpu_is_declined(start_either, kind, total, part):
    cluster = start_either(
        nodes=[Node("n1", [Gpu("H100")] * 2, gres=f"gpu:2,{kind}:{total}")],
        slurm_conf=f"GresTypes=gpu,{kind}",
        gres_conf=f"Name=gpu File=/dev/nvidia[0-1]\nName={kind} Count={total}",
    )
    whole = cluster.start_job("--gres=gpu:1", "--gpu-power=400")
    shares = [cluster.start_job(f"--gres={kind}:{part}", "--gpu-power=300") for _ in range(2)]
    assert cluster.gpus.altered() == {("n1", 0): (400, "")}
    for job in shares:
        assert report(cluster, job)["state"] == "running"
        assert cluster.end_job(job) == "COMPLETED"
        assert_declined(cluster, job, 1)
    assert cluster.gpus.altered() == {("n1", 0): (400, "")}
    cluster.end_job(whole)
    assert written_minors(cluster) == {0}


def test_every_way_of_asking_for_gpus(cluster):
    for options, counts in {
        "-N2 --gpus=5": [1, 4],
        "-N1 -n2 --gpus-per-task=1": [2],
        "-N1 --exclusive --gres=gpu:b200:1": [4],
    }.items():
        ran = srun(cluster, *options.split(), "--gpu-power=400")
        assert sorted(Counter(node for node, _ in ran.during).values()) == counts, options
        assert len(report(cluster, ran.job)["gpus"]) == sum(counts)


def test_whole_gpus_count_as_whole_on_a_node_with_shards(start_cluster):
    cluster = start_cluster(
        nodes=[Node("n1", gres="gpu:4,shard:8")],
        slurm_conf="GresTypes=gpu,shard",
        gres_conf="Name=gpu File=/dev/nvidia[0-3] Flags=no_gpu_env\nName=shard Count=8",
    )
    name = "--job-name=x\n   Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:3)"
    array = cluster.sbatch("--array=0-2", "--gres=gpu:1", "--gpu-power=400", "--gpu-power-strict")
    share = cluster.sbatch("--gres=shard:1", "--gpu-power=300", name)
    cluster.wait_idle()
    for task in range(3):
        assert enforced(cluster, f"{array}_{task}") == [("n1", 400, "")]
    assert report(cluster, share)["gpus"][0]["shared"]
    assert 300 not in [event.new for event in cluster.gpus.writes()]


def test_a_stream_of_short_jobs_each_get_their_own_cap(start_either):
    cluster = start_either(agents=True, gpupower_toml='agent.interval = "200ms"')
    jobs = {}
    for cap in range(300, 324):
        jobs[cluster.sbatch(f"--gres=gpu:{1 + cap % 3}", f"--gpu-power={cap}")] = cap
        if cluster.setup.server and cap % 10 == 9:
            cluster.server.restart()
    cluster.wait_idle()
    wait_until(lambda: not list(cluster.state.glob("*/outbox/*")), "the outboxes to empty")
    runs = cluster.gpupower("jobs")["jobs"]
    assert sorted(run["job_id"] for run in runs) == sorted(jobs)
    for run in runs:
        cap = jobs[run["job_id"]]
        assert [gpu["limit_w"] for gpu in run["gpus"]] == [cap] * (1 + cap % 3)
        assert (run["state"], run["notices"], run["energy_j"] > 0) == ("ended", [], True)
        (line,) = told(cluster.output(run["job_id"]))
        assert line.endswith(f"at {cap} W")
    wait_released(cluster)
