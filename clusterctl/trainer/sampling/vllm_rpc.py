"""Methods that are added to each vLLM worker process, and the function by which an engine calls them.

This module can be imported where vLLM is not installed.
"""

from collections.abc import Iterable
from typing import Any

import safetensors.torch
import torch

from clusterctl.trainer import private
from clusterctl.trainer.sampling import Method, P, R
from clusterctl.trainer.sampling.checksums import Checksums
from clusterctl.trainer.sampling.host_copy import CopyAddress, HostCopy

PROBE = [3, 1, 4, 1, 5]  # the tensor with which CUDA IPC is tried
LORA_LAYER = "lora.layers.base_linear.BaseLinearLayerWithLoRA"
REBUILD_ARGS = "distributed.weight_transfer.packed_tensor.local_rebuild_args"
PRIVATE_PARTS = (f"{LORA_LAYER}._apply_sync", f"{LORA_LAYER}._apply_lora_to_output", REBUILD_ARGS)
rebuild_cuda_tensor = private.require("torch", "multiprocessing.reductions.rebuild_cuda_tensor")


def call_workers(llm: Any, method: Method[Any, P, R], *args: P.args, **named: P.kwargs) -> list[R]:
    """Calls a method of `WorkerExtension` in every worker of a vLLM engine, and returns their results."""
    return llm.collective_rpc(method.__name__, args=args, kwargs=named)


def gpu_uuid() -> str:
    """Returns the UUID of this process's current GPU."""
    return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)


def _load(worker: Any, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Loads named tensors into a vLLM worker's model.

    The model's own loaders fuse the tensors, and keep this worker's shard of each.
    """
    from vllm.config import set_current_vllm_config

    with set_current_vllm_config(worker.vllm_config), torch.no_grad():
        worker.get_model().load_weights(tensors)


class WorkerExtension:
    """Methods that vLLM mixes into its worker class, so `self` is the vLLM worker in each of them."""

    def checksum_loaded_weights(self: Any) -> None:
        """Wraps the model's `load_weights` so that it records a checksum of each tensor that it loads.

        Every route of weight transfer ends in that method.
        """
        model = self.get_model()
        self.loaded_sums = Checksums()
        load = model.load_weights
        model.load_weights = lambda weights: load(self.loaded_sums.record_each(weights))

    def take_checksums(self: Any) -> dict[str, int]:
        """Returns the checksums of the tensors that this worker has loaded since the last call."""
        return self.loaded_sums.take()

    def base_checksums(self: Any) -> dict[str, int]:
        """Returns the checksums of the NF4 matrices that this worker quantized when it loaded the model."""
        return self.get_model().base_checksums  # see `Nf4Loader`

    def unmatched_adapter_layers(self: Any, adapter: int) -> list[str]:
        """Returns the layers of a LoRA adapter that match no layer of the model.

        vLLM would skip such layers silently.
        """
        manager = private.require("vllm", "model_runner.lora_manager._adapter_manager", self)
        weights_of = private.require("vllm", "_get_lora_layer_weights", manager)
        loaded = manager.get_adapter(adapter)
        used = {id(weights_of(loaded, name)) for name in manager.modules}
        return [name for name, weights in loaded.loras.items() if id(weights) not in used]

    def load_bucket(self: Any, bucket: bytes) -> None:
        """Loads a group of weight tensors, serialized with safetensors, into this worker's model."""
        _load(self, safetensors.torch.load(bucket).items())

    def load_host_copy(self: Any, address: CopyAddress) -> None:
        """Loads all weights from the node's shared-memory copy into this worker's model.

        Each tensor is first copied to the device. Checksums are faster there, and vLLM's loaders may change
        the tensors that they get.
        """
        if getattr(self, "host_copy", None) is None or self.host_copy.address != address:
            self.host_copy = HostCopy.open(address)
        tensors = self.host_copy.tensors.items()
        _load(self, ((name, tensor.to(self.device, copy=True)) for name, tensor in tensors))

    def repack_experts(self: Any) -> None:
        """Converts newly loaded mixture-of-experts weights to the layout of vLLM's CPU kernel.

        vLLM does this by itself only after the first load.
        """
        experts = [layer for layer in self.get_model().modules() if hasattr(layer, "w13_weight")]
        if self.vllm_config.model_config.is_moe and not experts:
            raise private.missing("vllm", "w13_weight")
        for layer in experts:
            kernel = private.require("vllm", "quant_method.moe_kernel.fused_experts", layer)
            kernel.process_weights_after_loading(layer)

    def ipc_problem(self: Any, handles: dict[str, tuple]) -> str | None:
        """Tries to read the learner's test tensor by CUDA IPC, and returns why that failed, or None.

        It returns the error instead of raising it, since an exception would disturb the other workers.
        """
        try:
            rebuild_arguments = private.require("vllm", REBUILD_ARGS)
            arguments = rebuild_arguments(handles, gpu_uuid(), self.device.index)
            if rebuild_cuda_tensor(*arguments).tolist() != PROBE:
                return "the engine reads the wrong bytes from the learner's GPU memory"
            return None
        except Exception as error:
            return str(error).partition("\n")[0] or repr(error)
