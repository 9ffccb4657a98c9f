"""Estimates one GPU's memory under the built-in trainer, making the same memory choices as a real run."""

from collections.abc import Iterable

from clusterctl.common.config import memory_choices
from clusterctl.common.config.memory_choices import CONTEXT, PassChoice, SharedGpu
from clusterctl.common.config.tasks import CRITIC, POLICY, REFERENCE, REWARD, SAMPLER
from clusterctl.control.engines.memory import models
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.control.engines.memory.work import GpuMemory, Workload, sampler_need

SYNC_BUFFERS = 2 * (256 << 20)


def usage(shape: Shape, work: Workload, roles: Iterable[str], gpu_memory: int | None) -> GpuMemory:
    """Estimates the memory of one GPU that `roles` share, in each phase of the built-in trainer's step."""
    return _Gpu(shape, work, [role for role in roles if role in work.ranks], gpu_memory).usage()


class _Gpu:
    """The memory estimate of one GPU, built up phase by phase.

    Up to three processes share the GPU: a learner with its models, a sampling engine and a reward model.
    """

    def __init__(self, shape: Shape, work: Workload, roles: list[str], total: int | None) -> None:
        assert work.train
        self.shape = shape
        self.work = work
        self.train = work.train
        self.total = total
        learnt = [role for role in roles if role in (POLICY, REFERENCE, CRITIC)]
        self.models = {role: models.model_memory(shape, work, role) for role in learnt}
        self.samples = SAMPLER in roles
        self.reward = 2 * shape.parameters if REWARD in roles else 0
        processes = [bool(self.models), self.samples, bool(self.reward)]
        self.contexts = CONTEXT * processes.count(True)  # each process has a CUDA context
        self.at_rest = sum(model.at_rest for model in self.models.values()) + self.reward
        self.found = GpuMemory(self.at_rest, host=sum(model.host for model in self.models.values()))

    def usage(self) -> GpuMemory:
        if self.samples:
            self._add_sampling()
        if self.models:
            self._add_passes()
        return self.found

    def _add_sampling(self) -> None:
        """Adds the phases in which the sampling engine is awake: generation and the weight sync."""
        weights, working = sampler_need(self.shape, self.work)
        parked = self._parked(weights)
        self.found.parked = parked
        beside = self.at_rest - parked
        self.found.floor = max(self.found.floor, beside + weights)
        self.found.phases["generate"] = self.contexts + beside + self._engine(weights + working, beside)
        if POLICY in self.models:
            self._add_sync(beside + weights)
            self.found.host += parked + (weights if self.work.parks else 0)

    def _parked(self, engine_weights: float) -> float:
        """Returns the bytes of frozen weights that are moved to host memory while the engine samples."""
        frozen = sum(model.frozen for model in self.models.values())
        parks = self.train.park_frozen
        if parks is None and self.total:
            gpu = SharedGpu(self.total, self.total - self.contexts - self.at_rest, frozen, engine_weights)
            parks = gpu.needs_parking(self.work.utilization)
        return frozen if parks else 0

    def _engine(self, need: float, beside: float) -> float:
        """Returns the GPU memory that the sampling engine takes, given its minimum `need`.

        vLLM always takes its whole share of the GPU. If that share is too small, the result is the memory
        that would be needed.
        """
        if not self.total or not self.work.vllm:
            return need
        if self.work.utilization:
            return max(need, self.work.utilization * self.total)
        free = self.total - self.contexts - beside
        share = memory_choices.engine_share(free, self.total) * self.total
        if need <= share:
            return share
        headroom = max(0, free - share)  # what the engine leaves free
        return need + headroom

    def _add_sync(self, weights: float) -> None:
        """Adds the weight sync phase, in which the engine's weights are on the GPU without its KV cache."""
        sends_adapter = self.work.lora and (self.work.weight_bytes == 2 or not self.work.vllm)
        if not sends_adapter and self.found.parked:  # the base model is read, to merge the adapter into it
            weights += self.models[POLICY].frozen
        buffers = 0 if sends_adapter else SYNC_BUFFERS + self.work.weight_bytes * self.shape.largest_tensor
        self.found.floor = max(self.found.floor, weights)
        self.found.phases["sync"] = self.contexts + weights + buffers

    def _add_passes(self) -> None:
        """Estimates the peak memory of a training pass, and of a pass of the reference or reward model."""
        held = self.contexts + self.at_rest
        gradients = max(model.gradients for model in self.models.values())  # one model trains at a time
        memory = models.pass_memory(self.shape, self.work, (self.total or 0) - held - gradients)
        choice = self._choice(memory)
        self.found.choice = choice

        tokens = max(self.work.length, choice.tokens or self.work.tokens)  # no sequence is cut
        self.found.phases["train"] = held + gradients + memory.peak(tokens, choice.savings)
        if REFERENCE in self.models or self.reward:  # a pass without gradients holds one layer at a time
            self.found.phases["score"] = held + memory.peak(tokens, memory_choices.Savings(True, True))
        if choice.savings.offload_activations:
            # torch rounds pinned memory up to a power of two, and keeps that of smaller passes too.
            pinned = 1 << int(tokens * memory.state - 1).bit_length()
            self.found.host += 2 * self.shape.layers * pinned

    def _choice(self, memory: memory_choices.PassMemory) -> PassChoice:
        """Returns the tokens per pass and the memory savings that a run would choose on this GPU."""
        if self.total:
            return memory_choices.choose_pass(self.train, self.work.length, [memory])
        savings = memory_choices.given_savings(self.train)
        recomputes = savings.gradient_checkpointing or self.work.recompute
        return PassChoice(self.work.tokens, savings._replace(gradient_checkpointing=recomputes))
