"""A LoRA adapter that vLLM applies beside the base model's weights, which never change."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from clusterctl.config.ppo import PpoJob
from clusterctl.data.lora_merge import LoraMerge
from clusterctl.errors import BadInput
from clusterctl.trainer import private
from clusterctl.trainer.model import loading, lora
from clusterctl.trainer.sampling import checksums
from clusterctl.trainer.sampling.vllm_rpc import WorkerExtension, call_workers

RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM has kernels for
WORKER = "clusterctl.trainer.sampling.vllm_worker.WorkerExtension"
LOAD_BASE, LOAD_ROUNDED = "lora_base", "lora_rounded"  # its load formats for a `LoraMerge`
LOAD_NF4 = "nf4"  # and for a `RoundedBase`
IN_FP32 = "vLLM cannot apply this LoRA adapter, so it samples in fp32, which takes twice the memory"
NF4_UNPACKED = (
    "vLLM holds the NF4 base in fp32, and each sync sends all of it; "
    'with rollout.backend = "transformers" it stays in 4 bits'
)


def has_kernels(job: PpoJob, dtype: str) -> bool:
    """In fp32 only the CPU applies an adapter. Only NF4 needs it to, since fp32 can hold any other merge."""
    return dtype != "float32" or (job.model.quantization is not None and job.placement.device == "cpu")


def can_apply(config: Any, rank: int, on_cpus: bool) -> bool:
    """`config` is vLLM's `ModelConfig`."""
    from vllm.model_executor.models import supports_lora

    kind, _ = private.require("vllm", "registry.resolve_model_cls", config)(config.architectures, config)
    lacks_kernel = config.is_moe and on_cpus  # beside LoRA, experts run on Triton
    return supports_lora(kind) and rank <= RANKS[-1] and not lacks_kernel


def can_separate(source: str, merge: LoraMerge, config: Any, on_cpus: bool) -> bool:
    return can_apply(config, merge.config["r"], on_cpus) and lora.can_separate(source, merge)


def engine_arguments(rank: int, layers: Iterable[str]) -> dict[str, Any]:
    return {
        "enable_lora": True,
        "max_lora_rank": next(known for known in RANKS if known >= rank),
        "lora_target_modules": sorted({name.rpartition(".")[2] for name in layers}),
    }


def load(llm: Any, folder: Path, number: int) -> Any:
    """Gives the workers an adapter, under an id that is new. Returns the `LoRARequest` that names it."""
    from vllm.lora.request import LoRARequest

    request = LoRARequest(f"policy-{number}", number, str(folder))
    llm.llm_engine.add_lora(request)
    idle = call_workers(llm, WorkerExtension.idle_adapter_layers, number)[0]
    if idle:
        raise BadInput(
            f"vLLM cannot apply LoRA to {idle[0]}; leave that kind of layer out of train.lora_targets, "
            'or set rollout.backend = "transformers"'
        )
    return request


class LoraAdapter:
    """The adapter of a policy that is being trained, which each sync replaces."""

    def __init__(self, job: PpoJob) -> None:
        self.config = lora.config(loading.skeleton(job.model.path, torch.bfloat16), job.train)
        self.received: dict[str, torch.Tensor] = {}
        self.request: Any = None  # names the adapter that is installed
        self.checksums: dict[str, int] = {}  # of the installed adapter

    def engine_arguments(self) -> dict[str, Any]:
        return engine_arguments(self.config.r, self.config.target_modules)

    def receive(self, bucket: bytes) -> None:
        self.received |= safetensors.torch.load(bucket)

    def install(self, llm: Any) -> None:
        """Replaces the installed adapter with the tensors received."""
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
