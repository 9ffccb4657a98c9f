"""Samples with a model of transformers: inside a learner, on the policy itself, or as an engine."""

from typing import Any

import safetensors.torch
import torch

from clusterctl.config.ppo import PpoJob
from clusterctl.runfolder.records import warn
from clusterctl.trainer.model import attention, cpu, lora, networks, quantization
from clusterctl.trainer.model.weights import AdapterWeights, ModuleWeights
from clusterctl.trainer.sampling import (
    EngineSpec,
    PollResult,
    Request,
    Response,
    Sampler,
    WeightForm,
    checksums,
)
from clusterctl.trainer.sampling.decoding import Decoder
from clusterctl.trainer.sampling.patch_receiver import PatchReceiver
from clusterctl.trainer.sampling.plain import sender
from clusterctl.trainer.sampling.stop_strings import stop_strings_of

__all__ = ["ENGINE", "sender", "unusable"]


def unusable(job: PpoJob) -> str | None:
    return "only vLLM can split a model over GPUs" if job.placement.tensor_parallel > 1 else None


class TransformersEngine(PatchReceiver):
    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec = spec.with_dtype()
        self.device = torch.device(spec.job.placement.device or "cpu")
        if self.device.type == "cpu":
            cpu.tune()
        attention.avoid_cudnn()
        job = spec.job
        self.model = self._load()
        self.decoder = Decoder(self.model, job.rollout, spec.stop_tokens, stop_strings_of(job))

    def _load(self) -> Any:
        job = self.spec.job
        dtype = getattr(torch, self.spec.dtype)
        merge = lora.merge_to_separate(job, self.spec.dtype)
        if merge and not lora.can_separate(job.model.path, merge):
            warn("this LoRA adapter stays merged, so the model samples in fp32, which takes twice the memory")
            dtype = torch.float32
            merge = None
        quantized = job.model.quantization is not None
        model = networks.load(job.model.path, dtype, self.device, length=job.length, quantized=quantized)
        if merge:
            lora.separate(model, merge)
        if job.train.lora_rank:
            lora.add(model, job.train)
        else:
            model.requires_grad_(False)
        return model

    def preload(self, spec: EngineSpec) -> None:
        """This module has imported all that it needs."""

    def form(self) -> WeightForm:
        return "adapter" if self.spec.job.train.lora_rank else "module"

    def _weights(self) -> ModuleWeights:
        return (AdapterWeights if self.form() == "adapter" else ModuleWeights)(self.model)

    def capacity(self) -> int:
        return self.spec.job.rollout.max_sequences

    def poll(self, added: dict[int, Request], rounds: int | None) -> PollResult:
        return self.decoder.poll(added, rounds)

    def abort(self) -> dict[int, Response]:
        return self.decoder.abort()

    def sleep(self) -> None:
        self.model.to("cpu")
        torch.cuda.empty_cache()

    def begin_update(self) -> None:
        self.model.to(self.device)

    def load_weights(self, bucket: bytes) -> None:
        self._copy_in(safetensors.torch.load(bucket))

    def starting_weights(self) -> ModuleWeights:
        return self._weights()

    def load_host_copy(self) -> None:
        self._copy_in(self.host_copy.tensors)

    def _copy_in(self, tensors: dict[str, torch.Tensor]) -> None:
        own = self._weights().tensors
        for name, tensor in tensors.items():
            own[name].detach().copy_(tensor)

    def end_update(self) -> None:
        """There is nothing to drop, since no cache outlives its requests."""

    def checksums(self) -> list[dict[str, int]]:
        return [checksums.of(self._weights())]

    def base_checksums(self) -> list[dict[str, int]]:
        return [quantization.checksums(self.model)]


ENGINE: type[Sampler] = TransformersEngine
