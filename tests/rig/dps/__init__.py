"""A stand-in for NVIDIA's DPS, written from its documentation. No real DPS has checked it."""

from rig.dps.model import Answer, Group, Model, RpcError
from rig.dps.site import PASSWORD, DpsSite

__all__ = ["PASSWORD", "Answer", "DpsSite", "Group", "Model", "RpcError"]
