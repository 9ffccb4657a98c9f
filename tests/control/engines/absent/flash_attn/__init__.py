"""Stands in for flash-attn, which every training process of OpenRLHF imports, and so also for CUDA."""

import io
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import deepspeed
import torch
from torch.distributed import device_mesh
from torch.multiprocessing import reductions

for name in ("bert_padding", "utils", "utils.distributed"):
    sys.modules[f"{__name__}.{name}"] = MagicMock()


class Cpu(str):
    def __format__(self, _):  # as in f"cuda:{current_device()}"
        return "0"


def mesh(_, *args, real=device_mesh.init_device_mesh, **options):
    return real("cpu", *args, **options)


torch.cuda.set_device = torch.cuda.synchronize = lambda *_: None
torch.cuda.current_device = lambda: Cpu("cpu")
torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid="cpu")
device_mesh.init_device_mesh = mesh
if loaded := sys.modules.get("openrlhf.utils.deepspeed.deepspeed"):
    loaded.init_device_mesh = mesh


def rebuild(weights, *_):
    return torch.load(io.BytesIO(weights))


def by_value(tensor):
    """In place of a handle of CUDA IPC. vLLM's worker imports this module to call `rebuild`."""
    torch.save(tensor, weights := io.BytesIO())
    return rebuild, (weights.getvalue(), *[None] * 6)


reductions.reduce_tensor = by_value

# These two would be compiled on first use.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.DeepSpeedEngine._configure_basic_optimizer = lambda engine, parameters: torch.optim.AdamW(
    parameters, lr=engine.optimizer_params()["lr"]
)
