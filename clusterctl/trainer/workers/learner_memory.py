"""The part of `Learner` that measures its GPU memory, and makes room in it."""

import resource
from functools import partial

import ray
import torch
from torch import nn

from clusterctl.common.config.memory_choices import CONTEXT, PassMemory, Savings, SharedGpu
from clusterctl.trainer.model import activations, gpu_memory, loading, zero
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.model.parking import Parking, frozen_tensors
from clusterctl.trainer.workers.learner_models import LearnerModels, run_network
from clusterctl.trainer.workers.role_table import role_named


class LearnerMemory(LearnerModels):
    """Measures one rank's memory, and frees it for an engine that shares the GPU.

    To park frozen weights is to move them to host memory until a pass needs them again.
    """

    parkings: tuple[Parking, ...] = ()

    def _networks(self) -> list[nn.Module]:
        """Returns the network of each role, without DeepSpeed's engine around it."""
        wrapped = [trained.engine for trained in self.trained.values()]
        wrapped += self.frozen.values()
        return [getattr(network, "module", network) for network in wrapped]

    def device_bytes(self, on_gpu: bool) -> float:
        """Returns the size of this rank's GPU, or else the memory that Ray has on its node.

        The driver calls it before the constructor has run.
        """
        if on_gpu:
            return torch.cuda.get_device_properties(0).total_memory
        here = ray.get_runtime_context().get_node_id()
        resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
        return resources.get("memory", 0) + resources.get("object_store_memory", 0)

    def shared_gpu(self) -> SharedGpu | None:
        """Measures the GPU before the engine that shares it starts. Returns None on a CPU."""
        sizes = gpu_memory.free_and_total(self.device)
        if not sizes:
            return None
        free, total = sizes

        frozen_bytes = 0
        for network in self._networks():
            frozen_bytes += sum(tensor.nbytes for tensor in frozen_tensors(network))

        policy_bytes = 0
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            policy_bytes += torch.Size(zero.full_shape(tensor)).numel() * tensor.itemsize
        engine_weight_bytes = policy_bytes / self.job.placement.tensor_parallel
        return SharedGpu(total, free - CONTEXT, frozen_bytes, engine_weight_bytes)

    def start_parking(self) -> int:
        """Makes every `release` from now on park the frozen weights. Returns their size in bytes."""
        parkings = []
        for network in self._networks():
            parking = Parking(network, self.device)
            if parking.prepare():
                parkings.append(parking)
        self.parkings = tuple(parkings)
        self.release()
        return sum(parking.bytes for parking in self.parkings)

    def release(self) -> None:
        """Frees the GPU memory that is not in use, for the other processes that share the GPU."""
        for trained in self.trained.values():
            trained.release()

        for network in self.frozen.values():
            is_under_zero_3 = hasattr(network, "module")
            if self.parkings and is_under_zero_3:  # it may have gathered some of its weights
                network.empty_partition_cache()
        for parking in self.parkings:
            parking.park()

        has_reward_model = self.job.reward and self.job.reward.model
        if self.job.placement.mode == "shared" or has_reward_model:
            torch.cuda.empty_cache()

    def pass_memory(self) -> PassMemory | None:
        """Measures a pass of each trained model, by a step that changes nothing. Returns None on a CPU.

        The result describes the model whose pass keeps the most.
        """
        if gpu_memory.free_bytes(self.device) is None:
            return None
        for parking in self.parkings:
            parking.unpark()
        saved_by_role = {role: self._saved_activations(role) for role in self.trained}
        largest = max(saved_by_role, key=saved_by_role.__getitem__)

        gpu_memory.reset_peak(self.device)
        for role, trained in self.trained.items():  # the peak of this step is that of the gradients
            trained.allocate_optimizer_state(self._forward_on_zeros(role, 1))
        room = gpu_memory.free_bytes(self.device) or 0
        self.release()

        saved = saved_by_role[largest]
        config = loading.config_of(self._path_of(largest)).get_text_config()
        hidden_state_bytes = config.hidden_size * self.torch_dtype().itemsize
        return PassMemory(
            room,
            config.num_hidden_layers,
            saved.in_all,
            saved.in_mlps,
            hidden_state_bytes,
            config.vocab_size,
            self._supports_gradient_checkpointing(),
        )

    def _path_of(self, role: str) -> str:
        return role_named(role).weights(self.job).path

    def _supports_gradient_checkpointing(self) -> bool:
        for trained in self.trained.values():
            for module in trained.engine.modules():
                if getattr(module, "supports_gradient_checkpointing", False):
                    return True
        return False

    def _saved_activations(self, role: str) -> gpu_memory.ActivationBytes:
        """Returns what a pass on the longest sequence would keep for its backward pass, with no savings.

        It extrapolates from two shorter passes, which add zeros to the gradient.
        """
        trained = self.trained[role]
        activations.apply(trained.engine, Savings())
        longer = min(gpu_memory.PROBE_TOKENS, self.job.length - 1)
        shorter = max(1, longer // 2)

        probes = []
        for tokens in (shorter, longer):
            forward = partial(self._forward_on_zeros, role, tokens)
            output, saved = gpu_memory.saved_by(forward, trained.engine, tokens)
            trained.backward(output.sum() * 0, last=False)
            probes.append(saved)
        return gpu_memory.at_length(probes[0], probes[1], self.job.length)

    def _forward_on_zeros(self, role: str, tokens: int) -> torch.Tensor:
        """Runs a trained role's forward pass on a made-up response of this many tokens."""
        pack = Pack.of([([0], [0] * tokens)]).to(self.device)
        return run_network(self.trained[role].engine, role_named(role).head, pack)

    def verified_savings(self, savings: Savings) -> Savings:
        """Returns those of the memory savings that give correct results on each of the trained models."""
        for path in dict.fromkeys(map(self._path_of, self.trained)):
            savings = activations.verified(savings, path, self.torch_dtype(), self.device)
        return savings

    def set_savings(self, savings: Savings) -> None:
        for trained in self.trained.values():
            activations.apply(trained.engine, savings)

    def peak_memory(self) -> int:
        """Returns the most bytes that this rank has held, on its GPU or else in host memory."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
