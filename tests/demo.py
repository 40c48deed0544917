"""`make demo`: gpupower's main job on a private real Slurm cluster with simulated GPUs."""

import shlex

from rig import Cluster, Setup

USER = "alice"


def show(cluster: Cluster, command: str) -> None:
    print(f"\n{USER}$ {command}", flush=True)
    result = cluster.run(*shlex.split(command), user=USER)
    print(result.stderr + result.stdout, end="")


def run_and_report(cluster: Cluster, srun: str) -> None:
    show(cluster, srun)
    cluster.wait_idle()
    job_ids = cluster.run("squeue", "-h", "-t", "all", "-o", "%A").stdout.split()
    show(cluster, f"gpupower job {max(map(int, job_ids))}")


def main() -> None:
    with Cluster(Setup(agents=True)) as cluster:
        print(f"Slurm {cluster.slurm_version}, MUNGE and gpupower are real, and run in private.")
        print(
            "The GPUs, four B200 on each of two nodes, are simulated: so are all watts and joules."
        )
        run_and_report(
            cluster, "srun -N2 --gres=gpu:4 --gpu-power-profile=max-q,llm-training sleep 3"
        )
        run_and_report(cluster, "srun -N2 --gres=gpu:4 sleep 3")
        cluster.check_clean()
        print("\nEvery simulated GPU is as it was found, and no node is drained.")


if __name__ == "__main__":
    main()
