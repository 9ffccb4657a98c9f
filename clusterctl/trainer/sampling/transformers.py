"""The sampling back end that uses the transformers library.

It runs either inside a learner, directly on the policy, or as a separate engine with its own model.
"""

from typing import Any

import safetensors.torch
import torch

from clusterctl.common.config.train_job import SamplingJob
from clusterctl.common.runfolder.records import warn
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
from clusterctl.trainer.sampling.ray_transfer import sender
from clusterctl.trainer.sampling.stop_strings import stop_strings_of

__all__ = ["ENGINE", "sender", "why_unusable"]


def why_unusable(job: SamplingJob) -> str | None:
    """Returns why the transformers back end cannot run this job, or None if it can."""
    if job.placement.tensor_parallel > 1:
        return "only vLLM can split a model over GPUs"
    return None


class TransformersEngine(PatchReceiver):
    """A sampling engine that holds its own transformers copy of the policy.

    `Sampler` describes its methods.
    """

    def __init__(self, spec: EngineSpec) -> None:
        spec = spec.with_dtype()
        self.spec = spec
        self.device = torch.device(spec.job.placement.device or "cpu")
        if self.device.type == "cpu":
            cpu.tune()
        attention.avoid_cudnn()

        job = spec.job
        self.model = self._load()
        self.decoder = Decoder(self.model, job.rollout, spec.stop_tokens, stop_strings_of(job))

    def _load(self) -> Any:
        """Loads the job's model for sampling, and adds a LoRA adapter if the job trains one."""
        job = self.spec.job
        dtype = getattr(torch, self.spec.dtype)
        merge = lora.find_merge_to_undo(job, self.spec.dtype)
        if merge and not lora.can_unmerge(job.model.path, merge):
            warn("this LoRA adapter stays merged, so the model samples in fp32, which takes twice the memory")
            dtype = torch.float32
            merge = None

        quantized = job.model.quantization is not None
        model = networks.load(job.model.path, dtype, self.device, length=job.length, quantized=quantized)
        if merge:
            lora.unmerge(model, merge)
        if job.train.lora_rank:
            lora.add(model, job.train)
        else:
            model.requires_grad_(False)
        return model

    def preload(self, spec: EngineSpec) -> None:
        """Does nothing, since importing this module has already imported every library that is needed."""

    def form(self) -> WeightForm:
        return "adapter" if self.spec.job.train.lora_rank else "module"

    def _weights(self) -> ModuleWeights:
        """Returns the engine's tensors that a weight sync replaces: the LoRA adapter, or the whole model."""
        if self.form() == "adapter":
            return AdapterWeights(self.model)
        return ModuleWeights(self.model)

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
        """Overwrites the model's weights with the given tensors of the same names."""
        own = self._weights().tensors
        for name, tensor in tensors.items():
            own[name].detach().copy_(tensor)

    def end_update(self) -> None:
        """Does nothing after a weight sync, since this engine's caches end with its requests."""

    def checksums(self) -> list[dict[str, int]]:
        return [checksums.of(self._weights())]

    def base_checksums(self) -> list[dict[str, int]]:
        return [quantization.checksums(self.model)]


ENGINE: type[Sampler] = TransformersEngine
