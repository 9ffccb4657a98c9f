"""Stands in for NCCL between OpenRLHF's policy and its samplers: the weights go through the group's store."""

import torch


class PyNcclCommunicator:
    def __init__(self, group, device):
        self._group = group

    def broadcast(self, tensor, src, stream):
        tensor.copy_(self._group.broadcast_obj(tensor.clone(), src))


def register_nccl_symmetric_ops(_):
    """vLLM imports it."""


def empty(*args, real=torch.empty, **options):
    return real(*args, **options | ({"device": "cpu"} if options.get("device") == "cuda" else {}))


torch.empty = empty
torch.cuda.current_stream = lambda *_: None
