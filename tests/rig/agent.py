"""A cluster of one node whose agent is at work."""

from collections.abc import Callable, Sequence

from rig import Cluster, Gpu, Node, wait_until


def with_agent(start: Callable[..., Cluster], gpus: Sequence[Gpu] = (), **setup: object) -> Cluster:
    cluster = start(nodes=[Node("n1", gpus or [Gpu()] * 2)], agents=True, **setup)
    wait_until(lambda: cluster.gpupower("gpus")["gpus"], "the agent's first round")
    return cluster
