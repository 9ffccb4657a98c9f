"""The part of `Learner` that measures its GPU memory, and makes room in it."""

import resource
from functools import partial
from typing import Any

import ray
import torch
from torch import nn

from clusterctl.config.memory_choices import CONTEXT, PassMemory, Savings, SharedGpu
from clusterctl.config.ppo import PpoJob
from clusterctl.trainer.model import activations, gpu_memory, loading, networks, zero
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.model.parking import Parking, frozen_tensors
from clusterctl.trainer.sampling import dtype_of


class LearnerMemory:
    job: PpoJob
    device: torch.device
    model: Any
    trained: dict[str, zero.ZeroModel]
    reference: nn.Module | None = None
    parkings: tuple[Parking, ...] = ()

    def dtype(self) -> str:
        return dtype_of(self.job)

    def _networks(self) -> list[nn.Module]:
        """Each `Policy` and `Critic`, without DeepSpeed's engine around it."""
        held = [trained.engine for trained in self.trained.values()] + [self.reference]
        return [getattr(one, "module", one) for one in held if one is not None]

    def device_bytes(self, on_gpu: bool) -> float:
        """The size of its GPU, or the memory that Ray has on its node. It needs no constructor."""
        if on_gpu:
            return torch.cuda.get_device_properties(0).total_memory
        here = ray.get_runtime_context().get_node_id()
        resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
        return resources.get("memory", 0) + resources.get("object_store_memory", 0)

    def shared_gpu(self) -> SharedGpu | None:
        """Measures the GPU before its engine starts. None on a CPU."""
        sizes = gpu_memory.free_and_total(self.device)
        if not sizes:
            return None
        frozen = sum(tensor.nbytes for network in self._networks() for tensor in frozen_tensors(network))
        tensors = (*self.model.parameters(), *self.model.buffers())
        policy = sum(torch.Size(zero.full_shape(tensor)).numel() * tensor.itemsize for tensor in tensors)
        return SharedGpu(sizes[1], sizes[0] - CONTEXT, frozen, policy / self.job.placement.tensor_parallel)

    def start_parking(self) -> int:
        """From now on `release` parks the frozen weights. Returns their bytes."""
        parkings = (Parking(network, self.device) for network in self._networks())
        self.parkings = tuple(parking for parking in parkings if parking.prepare())
        self.release()
        return sum(parking.bytes for parking in self.parkings)

    def release(self) -> None:
        """Frees the GPU memory that is not in use, for whoever shares the GPU."""
        for trained in self.trained.values():
            trained.release()
        if self.parkings and hasattr(self.reference, "module"):  # ZeRO-3 may have gathered some of it
            self.reference.empty_partition_cache()  # type: ignore[union-attr]
        for parking in self.parkings:
            parking.park()
        if self.job.placement.mode == "shared" or (self.job.reward and self.job.reward.model):
            torch.cuda.empty_cache()

    def pass_memory(self) -> PassMemory | None:
        """Measures a pass of each trained model, by a step that changes nothing. None on a CPU."""
        if gpu_memory.free_bytes(self.device) is None:
            return None
        for parking in self.parkings:
            parking.unpark()
        saved = max(map(self._probe, self.trained.values()))
        gpu_memory.reset_peak(self.device)
        for trained in self.trained.values():  # the peak of this step is that of the gradients
            trained.prime(self._forward(trained, 1))
        room = gpu_memory.free_bytes(self.device) or 0
        self.release()
        config = loading.config_of(self.job.model.path).get_text_config()
        state = config.hidden_size * getattr(torch, self.dtype()).itemsize
        parts = [part for trained in self.trained.values() for part in trained.engine.modules()]
        can = any(getattr(part, "supports_gradient_checkpointing", False) for part in parts)
        return PassMemory(
            room, config.num_hidden_layers, saved.in_all, saved.in_mlps, state, config.vocab_size, can
        )

    def _probe(self, trained: zero.ZeroModel) -> gpu_memory.Saved:
        """Returns what the longest sequence would keep with no savings. It adds zeros to the gradient."""
        activations.apply(trained.engine, Savings())
        longest = min(gpu_memory.PROBE_TOKENS, self.job.length - 1)
        probes = []
        for tokens in (max(1, longest // 2), longest):
            output, saved = gpu_memory.saved_by(
                partial(self._forward, trained, tokens), trained.engine, tokens
            )
            trained.backward(output.sum() * 0, last=False)
            probes.append(saved)
        return gpu_memory.at_length(probes[0], probes[1], self.job.length)

    def _forward(self, trained: zero.ZeroModel, tokens: int) -> torch.Tensor:
        pack = Pack.of([([0], [0] * tokens)]).to(self.device)
        is_policy = isinstance(trained.engine.module, networks.Policy)
        return trained.engine(pack, 1.0) if is_policy else trained.engine(pack)

    def verified_savings(self, savings: Savings) -> Savings:
        return activations.verified(savings, self.job.model.path, getattr(torch, self.dtype()), self.device)

    def set_savings(self, savings: Savings) -> None:
        for trained in self.trained.values():
            activations.apply(trained.engine, savings)

    def peak_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
