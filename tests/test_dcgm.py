"""The hooks keep dcgm-exporter's job mapping folder."""

import os
import stat

from rig import Hook
from rig.layout import Gpu, Node
from rig.sandbox import USERS


def test_each_gpu_and_mig_instance_names_its_jobs(start_cluster):
    split = Gpu("A100", minor=0, slices=["3g.20gb"] * 2)
    cluster = start_cluster(
        nodes=[Node("n1", [Gpu("A100", minor=1), split], gres="gpu:half:2,gpu:a100:1")],
        gres_conf="""
            Name=gpu Type=half MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap[12-13]
            Name=gpu Type=half MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap[21-22]
            Name=gpu Type=a100 File=/dev/nvidia1
        """,
        gpupower_toml='[dcgm]\njob_mapping_dir = "dcgm/jobs"',
    )
    folder = cluster.etc / "gpupower/dcgm/jobs"

    def mapping():
        return {file.name: text for file in folder.iterdir() if (text := file.read_text())}

    whole = cluster.start_job("--gres=gpu:a100:1")
    first, second = (cluster.start_job("--gres=gpu:half:1") for _ in range(2))
    # The names are NVML's indices, which here are neither minor numbers nor Slurm's.
    assert mapping() == {"0": f"{whole}\n", "1.1": f"{first}\n", "1.2": f"{second}\n"}
    assert [stat.S_IMODE(it.stat().st_mode) for it in (folder, folder / "0")] == [0o755, 0o644]

    cluster.end_job(first)
    cluster.end_job(whole)
    assert mapping() == {"1.2": f"{second}\n"}
    cluster.end_job(second)

    kept = cluster.work / "kept"
    kept.write_text("kept")
    (folder / "README").write_text("a site's note")
    (folder / "0").unlink()
    for name in ("0", ".0.new"):
        (folder / name).symlink_to(kept)
    # Job 900's Epilog is lost.
    for job in (900, 901):
        cluster.call_hook(Hook.PROLOG, job, gpus="2")
    assert mapping() == {"0": "901\n", "README": "a site's note"}
    assert kept.read_text() == "kept"

    moved = folder.rename(folder.with_name("moved"))
    folder.symlink_to(moved.name)
    os.lchown(folder, USERS["alice"], USERS["alice"])
    ended = cluster.call_hook(Hook.EPILOG, 901, gpus="2")
    assert (ended.returncode, "symbolic link of alice" in ended.stderr) == (0, True)
    assert mapping()["0"] == "901\n"
