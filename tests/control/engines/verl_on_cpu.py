"""A platform for verl's plug-in interface, which stands a CPU in for each of Ray's logical GPUs."""

import contextlib
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import _init_utils
from transformers import PreTrainedModel
from verl.plugin.platform import platform_manager
from verl.plugin.platform.platform_cuda import PlatformCUDA


def nothing(*_, **__):
    return 0


DEVICE = SimpleNamespace(
    **dict.fromkeys(("empty_cache", "ipc_collect", "synchronize", "set_device"), nothing),
    **dict.fromkeys(("memory_allocated", "memory_reserved"), nothing),
    **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), nothing),
    is_available=lambda: True,
    mem_get_info=lambda *_: (1, 1),
    get_device_name=lambda: "CPU",
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
)


class Index(str):
    def __format__(self, _):  # as in f"cpu:{current_device()}"
        return "0"


class Cpu(PlatformCUDA):
    device_name, device_module = "cpu", DEVICE
    set_device = synchronize = empty_cache = set_allocator_settings = is_ipc_supported = nothing

    def current_device(self):
        return Index("cpu")

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, _):
        return contextlib.nullcontext()


platform_manager.set_platform(Cpu())

join = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda backend=None, **options: join("gloo", **options)
_init_utils._check_module_states_for_sync_module_states = nothing  # it refuses weights on a CPU
PreTrainedModel.get_correct_attn_implementation = lambda *_, **__: "sdpa"  # for flash-attn
torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor
