"""Has vLLM apply a LoRA adapter separately from the base model's weights, which then never change."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from clusterctl.common.config.train_job import SamplingJob
from clusterctl.common.data.lora_merge import LoraMerge
from clusterctl.errors import BadInput
from clusterctl.trainer import private
from clusterctl.trainer.model import loading, lora
from clusterctl.trainer.sampling import checksums
from clusterctl.trainer.sampling.vllm_rpc import WorkerExtension, call_workers

RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the LoRA ranks that vLLM has kernels for
WORKER = "clusterctl.trainer.sampling.vllm_worker.WorkerExtension"
# The names under which this package's model loaders are registered with vLLM, as values of `load_format`.
LOAD_BASE = "lora_base"  # loads a `LoraMerge` without its adapter
LOAD_ROUNDED = "lora_rounded"  # loads a `LoraMerge` with its merged weights rounded
LOAD_NF4 = "nf4"  # loads a `QuantizedBase`
IN_FP32 = "vLLM cannot apply this LoRA adapter, so it samples in fp32, which takes twice the memory"
NF4_UNPACKED = (
    "vLLM holds the NF4 base in fp32, and each sync sends all of it; "
    'with rollout.backend = "transformers" it stays in 4 bits'
)


def has_kernels(job: SamplingJob, dtype: str) -> bool:
    """Returns True if vLLM should apply a LoRA adapter separately at this dtype and on this device.

    In fp32, only vLLM's CPU build can do so. Only an NF4 base needs it there, since fp32 weights can hold any
    other base with the adapter merged in.
    """
    if dtype != "float32":
        return True
    return job.model.quantization is not None and job.placement.device == "cpu"


def can_apply(config: Any, rank: int, on_cpus: bool) -> bool:
    """Returns True if vLLM supports a LoRA adapter of this rank on the model of its `ModelConfig`."""
    from vllm.model_executor.models import supports_lora

    resolve_model_class = private.require("vllm", "registry.resolve_model_cls", config)
    model_class, _ = resolve_model_class(config.architectures, config)
    lacks_kernel = config.is_moe and on_cpus  # with LoRA, vLLM runs the experts on Triton
    return supports_lora(model_class) and rank <= RANKS[-1] and not lacks_kernel


def can_unmerge(source: str, merge: LoraMerge, config: Any, on_cpus: bool) -> bool:
    """Returns True if vLLM can run a merged LoRA model as its base weights plus a separate adapter."""
    return can_apply(config, merge.config["r"], on_cpus) and lora.can_unmerge(source, merge)


def engine_arguments(rank: int, layers: Iterable[str]) -> dict[str, Any]:
    """Returns the arguments of `vllm.LLM` that enable a LoRA adapter of this rank on the named layers."""
    return {
        "enable_lora": True,
        "max_lora_rank": next(known for known in RANKS if known >= rank),
        "lora_target_modules": sorted({name.rpartition(".")[2] for name in layers}),
    }


def load(llm: Any, folder: Path, number: int) -> Any:
    """Loads the LoRA adapter in `folder` into vLLM's workers, and returns the `LoRARequest` that selects it.

    `number` is the adapter's id, which must be new. Raises `BadInput` if vLLM would skip a layer of the
    adapter.
    """
    from vllm.lora.request import LoRARequest

    request = LoRARequest(f"policy-{number}", number, str(folder))
    llm.llm_engine.add_lora(request)
    idle = call_workers(llm, WorkerExtension.unmatched_adapter_layers, number)[0]
    if idle:
        raise BadInput(
            f"vLLM cannot apply LoRA to {idle[0]}; leave that kind of layer out of train.lora_targets, "
            'or set rollout.backend = "transformers"'
        )
    return request


class LoraAdapter:
    """A vLLM engine's copy of the LoRA adapter that is being trained, which each weight sync replaces."""

    def __init__(self, job: SamplingJob) -> None:
        self.config = lora.config(loading.skeleton(job.model.path, torch.bfloat16), job.train)
        self.received: dict[str, torch.Tensor] = {}
        self.request: Any = None  # names the adapter that is installed
        self.checksums: dict[str, int] = {}  # of the installed adapter

    def engine_arguments(self) -> dict[str, Any]:
        return engine_arguments(self.config.r, self.config.target_modules)

    def receive(self, bucket: bytes) -> None:
        """Keeps one serialized bucket of the new adapter's tensors, until `install` loads them all."""
        self.received |= safetensors.torch.load(bucket)

    def install(self, llm: Any) -> None:
        """Replaces the LoRA adapter in vLLM with the tensors received since the last call, if any."""
        tensors = self.received
        self.received = {}
        self.checksums = {}
        if not tensors:
            return

        number = self.request.lora_int_id + 1 if self.request else 1
        with tempfile.TemporaryDirectory() as folder:  # the workers read it once, and keep it on the host
            self.config.save_pretrained(folder)
            safetensors.torch.save_file(tensors, Path(folder, lora.WEIGHTS_FILE))
            self.request = load(llm, Path(folder), number)
        self.checksums = checksums.of(tensors.items())
