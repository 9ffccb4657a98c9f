"""A LoRA adapter that vLLM applies beside the base model's weights, which never change."""

import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from clusterctl.config.ppo import PpoJob
from clusterctl.errors import BadInput
from clusterctl.trainer import private
from clusterctl.trainer.model import loading, lora
from clusterctl.trainer.sampling import checksums
from clusterctl.trainer.sampling.vllm_rpc import WorkerExtension, call_workers

RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM has kernels for


def can_apply(job: PpoJob, arguments: dict[str, Any]) -> bool:
    from vllm import EngineArgs
    from vllm.model_executor.models import supports_lora

    config = EngineArgs(**arguments).create_model_config()
    kind, _ = private.require("vllm", "registry.resolve_model_cls", config)(config.architectures, config)
    lacks_kernel = config.is_moe and job.placement.device == "cpu"  # beside LoRA, experts run on Triton
    usual = job.train.lora_rank <= RANKS[-1] and not job.train._lora_on_experts
    return supports_lora(kind) and usual and not lacks_kernel


class LoraAdapter:
    def __init__(self, job: PpoJob) -> None:
        self.config = lora.config(loading.skeleton(job.model.path, torch.bfloat16), job.train)
        self.received: dict[str, torch.Tensor] = {}
        self.request: Any = None  # names the adapter that is installed
        self.checksums: dict[str, int] = {}  # of the installed adapter

    def engine_arguments(self) -> dict[str, Any]:
        return {
            "enable_lora": True,
            "max_lora_rank": next(rank for rank in RANKS if rank >= self.config.r),
            "lora_target_modules": sorted({name.rpartition(".")[2] for name in self.config.target_modules}),
        }

    def receive(self, bucket: bytes) -> None:
        self.received |= safetensors.torch.load(bucket)

    def install(self, llm: Any) -> None:
        """Replaces the installed adapter with the tensors received, under a new adapter id."""
        from vllm.lora.request import LoRARequest

        tensors, self.received, self.checksums = self.received, {}, {}
        if not tensors:
            return
        number = self.request.lora_int_id + 1 if self.request else 1
        with tempfile.TemporaryDirectory() as folder:  # the workers read it once, and keep it on the host
            self.config.save_pretrained(folder)
            safetensors.torch.save_file(tensors, Path(folder, lora.WEIGHTS_FILE))
            self.request = LoRARequest(f"policy-{number}", number, folder)
            llm.llm_engine.add_lora(self.request)
        if idle := call_workers(llm, WorkerExtension.idle_adapter_layers, number)[0]:
            raise BadInput(
                f"vLLM cannot apply LoRA to {idle[0]}; leave that kind of layer out of train.lora_targets, "
                'or set rollout.backend = "transformers"'
            )
        self.checksums = checksums.of(tensors.items())
