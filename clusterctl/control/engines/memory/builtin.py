"""The memory of one GPU of the built-in trainer, with the choices that a run would make on it."""

from collections.abc import Iterable

from clusterctl.common.config import memory_choices
from clusterctl.common.config.memory_choices import CONTEXT, PassChoice, SharedGpu
from clusterctl.common.config.tasks import CRITIC, POLICY, REFERENCE, REWARD, SAMPLER
from clusterctl.control.engines.memory import models
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.control.engines.memory.work import GpuMemory, Workload, sampler_need

SYNC_BUFFERS = 2 * (256 << 20)


def usage(shape: Shape, work: Workload, roles: Iterable[str], gpu_memory: int | None) -> GpuMemory:
    return _Gpu(shape, work, [role for role in roles if role in work.ranks], gpu_memory).usage()


class _Gpu:
    """A learner with some of the models, an engine and a reward model may share it. Each is one process."""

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
        self.contexts = CONTEXT * (bool(self.models) + self.samples + bool(self.reward))
        self.at_rest = sum(model.at_rest for model in self.models.values()) + self.reward
        self.found = GpuMemory(self.at_rest, host=sum(model.host for model in self.models.values()))

    def usage(self) -> GpuMemory:
        if self.samples:
            self._add_sampling()
        if self.models:
            self._add_passes()
        return self.found

    def _add_sampling(self) -> None:
        weights, working = sampler_need(self.shape, self.work)
        parked = self.found.parked = self._parked(weights)
        beside = self.at_rest - parked
        self.found.floor = max(self.found.floor, beside + weights)
        self.found.phases["generate"] = self.contexts + beside + self._engine(weights + working, beside)
        if POLICY in self.models:
            self._add_sync(beside + weights)
            self.found.host += parked + (weights if self.work.parks else 0)

    def _parked(self, engine_weights: float) -> float:
        frozen = sum(model.frozen for model in self.models.values())
        parks = self.train.park_frozen
        if parks is None and self.total:
            gpu = SharedGpu(self.total, self.total - self.contexts - self.at_rest, frozen, engine_weights)
            parks = gpu.needs_parking(self.work.utilization)
        return frozen if parks else 0

    def _engine(self, need: float, beside: float) -> float:
        """vLLM takes all of its share. Where that is too small, the result is what it would have to be."""
        if not self.total or not self.work.vllm:
            return need
        if self.work.utilization:
            return max(need, self.work.utilization * self.total)
        free = self.total - self.contexts - beside
        share = memory_choices.engine_share(free, self.total) * self.total
        return share if need <= share else need + max(0, free - share)  # and what it leaves free

    def _add_sync(self, weights: float) -> None:
        """The engine has woken its weights, and not yet its KV cache."""
        sends_adapter = self.work.lora and (self.work.weight_bytes == 2 or not self.work.vllm)
        if not sends_adapter and self.found.parked:  # the base model is read, to merge the adapter into it
            weights += self.models[POLICY].frozen
        buffers = 0 if sends_adapter else SYNC_BUFFERS + self.work.weight_bytes * self.shape.largest_tensor
        self.found.floor = max(self.found.floor, weights)
        self.found.phases["sync"] = self.contexts + weights + buffers

    def _add_passes(self) -> None:
        held = self.contexts + self.at_rest
        gradients = max(model.gradients for model in self.models.values())  # one model trains at a time
        memory = models.pass_memory(self.shape, self.work, (self.total or 0) - held - gradients)
        choice = self.found.choice = self._choice(memory)
        tokens = max(self.work.length, choice.tokens or self.work.tokens)  # no sequence is cut
        self.found.phases["train"] = held + gradients + memory.peak(tokens, choice.savings)
        if REFERENCE in self.models or self.reward:  # a pass without gradients holds one layer at a time
            self.found.phases["score"] = held + memory.peak(tokens, memory_choices.Savings(True, True))
        if choice.savings.offload_activations:
            # torch rounds pinned memory up to a power of two, and keeps that of smaller passes too.
            self.found.host += 2 * self.shape.layers * (1 << int(tokens * memory.state - 1).bit_length())

    def _choice(self, memory: memory_choices.PassMemory) -> PassChoice:
        if self.total:
            return memory_choices.choose_pass(self.train, self.work.length, [memory])
        savings = memory_choices.given_savings(self.train)
        recomputes = savings.gradient_checkpointing or self.work.recompute
        return PassChoice(self.work.tokens, savings._replace(gradient_checkpointing=recomputes))
