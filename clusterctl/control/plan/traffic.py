"""Counts what a step of the built-in trainer sends between nodes.

docs/internals/traffic.md has the rules.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from clusterctl.common.config.train_job import MICRO_TOKENS, USUAL_PROMPT, TrainJob
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.control.plan.links import Link

GRADIENT_BYTES = 4
PATCH_SHARE = {2: 1 / 50, 4: 0.35}  # a weight patch's share of the model's size, by bytes per weight
TOKEN_BYTES = 16  # sent to a rank for every token of a batch
SAMPLED_BYTES = 32  # sent in addition for each token that was sampled
KEPT_WHOLE = 100_000  # ZeRO-3 gathers a tensor of fewer numbers only once an update
KEPT_FOR_BACKWARD = 5e8  # ZeRO-3 keeps this many parameters from a forward pass for the backward pass


@dataclass(frozen=True)
class Seating:
    """The name of the node of each learner, critic and engine, in the order of their ranks."""

    head: str
    learners: list[str]
    critics: list[str]  # the learners', unless critics have ranks of their own
    engines: list[str]

    @property
    def nodes(self) -> set[str]:
        return {self.head, *self.learners, *self.critics, *self.engines}


class Crossing(NamedTuple):
    """The bytes of one kind of data, such as gradients, that are sent between nodes."""

    total: float = 0  # bytes, between all nodes
    busiest: float = 0  # bytes in one direction, of the node that has the most

    def times(self, factor: float) -> "Crossing":
        return Crossing(self.total * factor, self.busiest * factor)


@dataclass(frozen=True)
class Traffic:
    """All that one training step sends between nodes, with the link speed that gives its duration."""

    flows: dict[str, Crossing]  # by what is sent
    link: Link  # the slowest

    @property
    def bytes(self) -> int:
        return round(sum(flow.total for flow in self.flows.values()))

    @property
    def seconds(self) -> float:
        return sum(map(self.seconds_of, self.flows.values()))

    def seconds_of(self, flow: Crossing) -> float:
        return 8 * flow.busiest / (1e9 * self.link.gbps)


def of_step(job: TrainJob, shape: Shape, seats: Seating, link: Link) -> Traffic:
    """Estimates the traffic between nodes in one training step.

    `job` must have its placement and its ZeRO stage filled in, and on GPUs also the size of a pass.
    """
    step = _Step(job, shape)
    flows = {"the policy's updates": step.updates(seats.learners)}
    if job.has_critic:
        flows["the critic's updates"] = step.updates(seats.critics)
    if job.train.zero_stage == 3:
        flows["old log-probs"] = step.forward(seats.learners, is_trained=True).times(step.old_share)
        if job.has_reference:
            flows["the reference"] = step.forward(seats.learners, is_trained=job.train.lora_rank > 0)
        if job.has_critic:
            flows["values"] = step.forward(seats.critics, is_trained=True)
    flows["the weight sync"] = step.sync(seats)
    flows["tokens"] = step.tokens(seats)
    return Traffic({name: flow for name, flow in flows.items() if flow.total}, link)


def most_sampled(job: TrainJob) -> int:
    """Returns the largest number of sampled tokens in one sequence.

    A reasoning model gets longer responses than the job's default limit.
    """
    if not job.kind.samples:
        return job.length
    if job.agent:
        return job.sampling.most_sampled
    return max(job.sampling.most_sampled, job.length - (job.data.max_prompt_tokens or USUAL_PROMPT))


def _ring(ranks: list[str]) -> Crossing:
    """Returns the traffic of a ring all-gather of one byte. Each rank sends all but one share to the next."""
    next_ranks = ranks[1:] + ranks[:1]
    senders = [node for node, next_node in zip(ranks, next_ranks, strict=True) if node != next_node]
    most = max(map(senders.count, set(senders)), default=0)
    return Crossing(len(senders), most).times(1 - 1 / len(ranks))


class _Step:
    """Calculates each kind of traffic in one training step of a job."""

    def __init__(self, job: TrainJob, shape: Shape) -> None:
        self.job = job
        self.shape = shape
        train = job.train
        self.weight_bytes = 4 if job.in_fp32 else 2
        self.minibatches = job.sequences_per_step / job.batch
        self.trained = shape.adapter_parameters(train.lora_rank, train.lora_targets) or shape.parameters
        self.split = shape.parameters - _kept_whole(shape)  # what ZeRO-3 gathers for a pass
        self.sampled = most_sampled(job)
        self.on_gpus = job.placement.device == "cuda"

    @property
    def old_share(self) -> float:
        """The share of the minibatches that need a pass for their old log-probs."""
        if not self.job.kind.samples:
            return 0
        algorithm = self.job.sampling.algorithm
        if algorithm.old_logprobs == "sampler":
            return 0
        return 1 if algorithm.kl_coef and algorithm.kl_place == "reward" else 1 - 1 / self.minibatches

    def passes(self, ranks: list[str]) -> int:
        """Returns each rank's number of passes in one update, if every sequence is as long as allowed."""
        job = self.job
        train = self.job.train
        sequences = math.ceil(job.batch / len(ranks))
        if train.micro_batch:
            return math.ceil(sequences / train.micro_batch)
        budget = train.micro_tokens or MICRO_TOKENS[job.placement.device or "cpu"]
        return min(sequences, math.ceil(sequences * self.length / budget))

    @property
    def length(self) -> float:
        """The number of tokens in a sequence, where the sequences of a group share their prompt."""
        return self.sampled + (self.job.length - self.sampled) / self.job.sequences_per_row

    def updates(self, ranks: list[str]) -> Crossing:
        """Returns the traffic of one model's gradient exchanges and weight gathers in a step.

        An all-reduce costs two rings. A reduce-scatter costs one, except that Gloo runs it as an all-reduce.
        """
        train = self.job.train
        stage = self.job.train.zero_stage
        gradients = GRADIENT_BYTES * self.trained
        weights = self.weight_bytes * self.trained
        if stage == 3:
            gathers = self.weight_bytes * (self.split + max(0, self.split - KEPT_FOR_BACKWARD))
            small = self.trained if train.lora_rank else self.trained - self.split
            each_pass = gathers + gradients * (1 if self.on_gpus else 2)
            sent = self.passes(ranks) * each_pass + self.weight_bytes * small
        else:
            reductions = self.passes(ranks) if stage == 2 and not train.lora_rank else 1
            sent = reductions * 2 * gradients + (weights if stage else 0)
        return _ring(ranks).times(sent * self.minibatches * train.ppo_epochs)

    def forward(self, ranks: list[str], is_trained: bool) -> Crossing:
        """Returns the traffic of one model's scoring passes in a step under ZeRO-3.

        The parameters that a trained model keeps for a backward pass are gathered only once.
        """
        kept = min(self.split, KEPT_FOR_BACKWARD) if is_trained else 0
        gathered = kept + (self.split - kept) * self.passes(ranks) * self.minibatches
        return _ring(ranks).times(self.weight_bytes * gathered)

    def sync(self, seats: Seating) -> Crossing:
        """Returns the traffic of sending the new weights from the learners to the sampling engines."""
        job = self.job
        if not seats.engines:
            return Crossing()
        transfer = job.sampling.rollout.weight_transfer
        size: float = self.weight_bytes * self.trained
        of_model = job.placement.mode == "split" and not job.train.lora_rank
        by_patches = of_model and transfer in ("auto", "patches")
        by_nccl = of_model and transfer == "whole" and self.on_gpus
        senders = seats.learners[:1] if by_patches or by_nccl else seats.learners
        away = len({*seats.engines} - {*senders})
        if by_patches:
            size *= PATCH_SHARE[self.weight_bytes]

        gathered = 0
        if job.train.zero_stage == 3 and not job.train.lora_rank:
            gathered = self.weight_bytes * self.split
        ring = _ring(seats.learners).times(gathered)
        return Crossing(ring.total + away * size, ring.busiest + away * size)

    def tokens(self, seats: Seating) -> Crossing:
        """Returns the traffic of the token batches that the driver sends to ranks on other nodes."""
        job = self.job
        epochs = self.job.train.ppo_epochs
        reference_passes = 1 if job.has_reference else 0
        rounds = [(seats.learners, epochs + self.old_share + reference_passes)]
        if job.has_critic:
            rounds.append((seats.critics, epochs + 1))
        away = sum(count * (1 - ranks.count(seats.head) / len(ranks)) for ranks, count in rounds)
        size = job.sequences_per_step * (TOKEN_BYTES * self.length + SAMPLED_BYTES * self.sampled)
        return Crossing(size, size).times(away)


def _kept_whole(shape: Shape) -> int:
    """Counts the parameters in tensors so small that ZeRO-3 does not gather them for every pass."""
    layer_sizes = [math.prod(dimensions) for dimensions in shape.matrices.values()]
    sizes = layer_sizes * shape.layers + [shape.hidden * shape.vocabulary]
    return min(shape.parameters, sum(size for size in sizes if size <= KEPT_WHOLE))
