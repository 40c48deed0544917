"""What a user sees of a job, and what its GPUs were set to meanwhile."""

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rig.cluster import Cluster
from rig.gpus import Altered
from rig.waiting import TIMEOUT_S, wait_until

CLOSING = r"job [\d_+]+ (?:used|has no figures)"


@dataclass(frozen=True)
class Ran:
    job: int
    status: int
    stderr: str
    # The GPUs that were not as found while the tasks ran, or None if no task started.
    during: Altered | None

    @property
    def told(self) -> list[str]:
        return told(self.stderr)


def told(output: str) -> list[str]:
    """gpupower's lines in a job's output, without their prefix and without the closing line."""
    return re.findall(rf"gpupower: (?!{CLOSING})(.*)", output)


def closing(output: str) -> str | None:
    """The closing line, which must be the only one, and the last of the output."""
    lines = re.findall(rf"gpupower: ({CLOSING}.*)", output)
    if not lines:
        return None
    (line,) = lines
    assert output.splitlines()[-1].endswith(line), output
    return str(line)


def srun(
    cluster: Cluster, *options: str, user: str = "alice", env: Mapping[str, str] | None = None
) -> Ran:
    """Runs a job to the end of its epilogs, and looks at the GPUs while its tasks run."""
    name = uuid.uuid4().hex
    started = cluster.work / name
    task = ["sh", "-c", f": > {started}; cat"]
    process = cluster.spawn("srun", f"--job-name={name}", *options, *task, user=user, env=env)
    wait_until(lambda: started.exists() or process.poll() is not None, "srun's task to start")
    during = cluster.gpus.altered() if started.exists() else None
    _, stderr = process.communicate(timeout=TIMEOUT_S)
    jobs = cluster.run("squeue", "-h", "-t", "all", "-n", name, "-o", "%A").stdout.split()
    assert jobs, f"srun made no job:\n{stderr}"
    job = min(map(int, jobs))
    cluster.wait_job(job)
    return Ran(job, process.returncode, stderr, during)


def report(cluster: Cluster, job: int | str, user: str = "root") -> Any:  # noqa: ANN401
    return cluster.gpupower("job", str(job), user=user)


def enforced(cluster: Cluster, job: int | str) -> list[tuple[str, int | None, str]]:
    """The node, limit and profiles of each GPU in a job's report."""
    gpus = report(cluster, job)["gpus"]
    return [(gpu["node"], gpu["limit_w"], ",".join(gpu["enforced_profiles"])) for gpu in gpus]


def groups(cluster: Cluster) -> list[tuple[int, list[str]]]:
    """The job and nodes of each resource group."""
    listed = cluster.gpupower("resource-group", "list")["resource_groups"]
    return sorted((group["external_id"], group["resource_names"]) for group in listed)


def wait_released(cluster: Cluster) -> None:
    """Waits until every GPU is as found, and the server, if there is one, has no group."""
    wait_until(lambda: not cluster.gpus.altered(), "the GPUs to be as found")
    if cluster.setup.server:
        wait_until(lambda: not groups(cluster), "the groups to be deleted")
