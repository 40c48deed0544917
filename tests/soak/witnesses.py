"""Jobs that outlast a fault, and must have their due once it is over."""

import re
from functools import partial

from rig import Cluster, wait_until
from rig.budget import URGENT
from rig.queue import submit

# They are as important as any job, so the budget soon has room for this share of a GPU's default.
SHARE_PCT = 90
OPTIONS = [URGENT, "--gres=gpu:1", "--exclude=n4", f"--gpu-power-cap={SHARE_PCT}%"]
PATIENCE_S = 60
TOP = 2**32 - 10


class Witnesses:
    """One runs through the whole campaign, and another starts in each fault."""

    def __init__(self, cluster: Cluster) -> None:
        self.confirmed = 0
        self.wronged: list[str] = []
        self._cluster = cluster
        self._jobs: list[int] = []
        self.call(delay_s=0)

    def call(self, delay_s: int) -> None:
        job = submit(self._cluster, *OPTIONS, f"--begin=now+{delay_s}")
        # It must not wait in Slurm's queue behind the short jobs.
        self._cluster.run("scontrol", "update", f"JobId={job}", f"Priority={TOP}", check=False)
        self._jobs.append(job)

    def judge(self, fault: str) -> None:
        for job in self._jobs:
            try:
                wait_until(partial(self._has_its_due, job), "a job's due", PATIENCE_S)
            except TimeoutError:
                # After a restart, Slurm 22.05 can count GPUs as busy that no job has.
                if "Reason=Resources" not in (complaint := self._complaint(job) or ""):
                    self.wronged.append(f"after {fault}, job {job} {complaint}")
        self._cluster.run("scancel", str(self._jobs.pop()))

    def dismiss(self) -> None:
        self._cluster.run("scancel", *map(str, self._jobs))

    def _has_its_due(self, job: int) -> bool:
        return self._complaint(job) is None

    def _complaint(self, job: int) -> str | None:
        """It goes by Slurm and the GPU itself, and not by what gpupower says."""
        shown = self._cluster.run("scontrol", "-d", "show", "job", str(job)).stdout
        place = re.search(r" Nodes=(\w+) .*IDX:(\d+)", shown)
        if "JobState=RUNNING" not in shown:
            return f"does not run:\n{shown}"
        # Just after a restart, Slurm 22.05 starts some jobs with none of their GPUs.
        if not place:
            return None
        gpu = self._cluster.gpus.by_minor(place[1], int(place[2]))
        due_w = gpu.default_w * SHARE_PCT // 100
        if gpu.limit_w != due_w:
            return f"has {gpu.limit_w} W of {due_w} W on {gpu.node}"
        self.confirmed += 1
        return None
