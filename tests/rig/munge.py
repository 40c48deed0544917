"""Credentials of the private cluster's own munged, as gpupower's clients make them."""

import hashlib
import uuid

from rig.cluster import Cluster

HEADER = "gpupower-credential"


def credential(cluster: Cluster, user: str, *parts: bytes) -> str:
    framed = b"".join(len(part).to_bytes(8, "big") + part for part in parts)
    payload = cluster.work / uuid.uuid4().hex
    payload.write_bytes(hashlib.sha256(framed).digest())
    payload.chmod(0o644)
    return cluster.run("munge", "--input", payload, user=user).stdout.strip()


def signed(cluster: Cluster, user: str, path: str, body: bytes) -> dict[str, str]:
    return {HEADER: credential(cluster, user, b"gpupower request", path.encode(), body)}
