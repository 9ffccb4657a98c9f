"""The ways to share a cluster's GPUs out among the roles, where a job's selectors leave a choice."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from clusterctl.common.config.placement import On
from clusterctl.common.config.train_job import TrainJob
from clusterctl.control.engines import builtin, external
from clusterctl.control.engines.base import Capacity, Gpu
from clusterctl.control.plan.capacity import ClusterCapacity
from clusterctl.control.plan.fit import Plan
from clusterctl.control.plan.selectors import Cards, select

FIRST_FOR_VLLM = 7.5  # the compute capability of the oldest cards that its wheels run on
NOWHERE = Cards([])


class Roles(NamedTuple):
    learners: Cards
    engines: Cards
    critics: Cards
    mode: str


class Choices:
    """The ways to give cards to the roles that the job has no selector for."""

    def __init__(self, job: TrainJob, capacity: ClusterCapacity) -> None:
        self._job = job
        self._survey = capacity
        wanted = job.placement
        self._on_gpus = builtin.least_layout(wanted, capacity.nodes).device == "cuda"
        self._all = Cards.all_of(capacity.nodes, self._on_gpus)
        self.given = {
            role: select(f"placement.on.{role}", selector, capacity, self._on_gpus)
            for role, selector in wanted.on.given.items()
        }
        self.kinds = self._kinds_of(self._all)
        self._mode = None if wanted.leaves_out("mode") else wanted.mode

    def ways(self) -> Iterator[Roles]:
        """Yields them best first, and at least one."""
        if not self._job.kind.trains:
            sets = [self.given["engines"]] if self.given else [*self._engine_sets(self._all), self._all]
            yield from (Roles(NOWHERE, engines, NOWHERE, "shared") for engines in sets)
            return
        for learners in self._learner_sets():
            for critics in self._critic_sets(learners):
                for engines, mode in self._engines_beside(learners, critics):
                    yield Roles(learners, engines, critics, mode)

    def _kinds_of(self, cards: Cards) -> list[Cards]:
        """The sets of like cards, the largest first. What is not known of every card does not count."""
        named, sized = (all(getattr(card, fact) for card in self._all.gpus) for fact in ("model", "memory"))

        def kind(card: Gpu) -> tuple[str, int]:  # ECC takes a little of the memory
            return card.model * named, round(2 * math.log2(card.memory or 1)) * sized

        def alike(wanted: tuple[str, int]) -> Cards:
            return cards.where(lambda _, card: kind(card) == wanted)

        def merit(one: Cards) -> tuple[bool, int, int, float]:
            card = one.gpus[0]
            can = not (card.lacks_bf16 and self._job.train.precision == "bf16")
            return can, len(one), kind(card)[1], card.capability or 0

        return sorted(map(alike, dict.fromkeys(map(kind, cards.gpus))), key=merit, reverse=True)

    def _learner_sets(self) -> list[Cards]:
        """Unlike cards learn together only if no set of like ones will do."""
        if "learners" in self.given:
            return [self.given["learners"]]
        engines = self.given.get("engines", NOWHERE)
        free = self._all - self.given.get("critics", NOWHERE)
        if engines and self._mode == "shared":
            return [engines, *filter(None, [engines | free])]
        apart = free - engines
        sets = [*self._kinds_of(apart), apart, engines, free, self._all]
        return [*{tuple(one.sites): one for one in sets if one}.values()]

    def _critic_sets(self, learners: Cards) -> list[Cards]:
        if "critics" in self.given or not self._job.placement.critics:
            return [self.given.get("critics", NOWHERE)]
        spare = self._all - learners - self.given.get("engines", NOWHERE)
        return [learners, *self._kinds_of(spare), *([learners | spare] if spare else [])]

    def _engines_beside(self, learners: Cards, critics: Cards) -> Iterator[tuple[Cards, str]]:
        if not self._job.kind.samples:
            yield NOWHERE, "shared"
            return
        engines = self.given.get("engines")
        if engines:
            yield engines, self._mode or ("split" if engines - learners else "shared")
            return
        shared = self._sampling(learners) or learners, "shared"
        if not self._mode and not self.given and self._job.placement.learners:
            yield shared  # a job that says how large it is does not take all other cards
        if self._mode == "split" or (not self._mode and len(self.kinds) > 1):
            yield from ((engines, "split") for engines in self._engine_sets(self._all - learners - critics))
        yield (self._sampling(self._all) or self._all, "split") if self._mode == "split" else shared

    def _engine_sets(self, cards: Cards) -> Iterator[Cards]:
        """Those that can sample; then fewer and fewer, since the smallest may not hold the model."""
        cards = self._sampling(cards)
        odd = self._without_adapter(cards)
        if odd:
            yield cards  # it has a problem, unless the learners are in fp32 too
            cards -= odd
        for kind in sorted(self._kinds_of(cards), key=lambda kind: _room_for_weights(kind.gpus[0])):
            yield cards
            cards -= kind

    def _sampling(self, cards: Cards) -> Cards:
        """The cards that the job's back end can use."""
        old = cards.where(_is_old)
        return cards - old if old and self._uses_vllm else cards

    @cached_property
    def _uses_vllm(self) -> bool:
        """Offline, only a preset is known to have none: on a cluster with a card that is too old for it."""
        if not self._job.kind.samples:
            return False
        backend = self._job.sampling.rollout.backend
        if backend != "auto":
            return backend == "vllm"
        if self._survey.installed:
            return self._survey.installed("vllm") is not None
        runtime = self._survey.inventory.runtime
        is_own = runtime.python or runtime.activate or runtime.image or runtime.packages
        return bool(is_own or not self._all.where(_is_old))

    def with_leftovers(self, roles: Roles, plan: Plan) -> Roles | None:
        """Lets the engines also have the cards of the learners' set that no learner takes."""
        assert plan.launch and isinstance(plan.launch.job, TrainJob)
        layout = plan.launch.job.placement
        is_open = not self.given and not self._job.placement.engines
        taken = (layout.learners or 0) + layout.critics
        if (
            is_open
            and roles.mode == "split"
            and taken + layout.tensor_parallel <= len(roles.learners | roles.critics)
        ):
            return roles._replace(engines=roles.engines | self._sampling(roles.learners))
        return None

    def job_with(self, roles: Roles) -> TrainJob:
        job = self._job
        sites = {role: getattr(roles, role).sites or None for role in On.model_fields}
        changes: dict[str, Any] = {"on": On(**sites)}
        if roles.mode != job.placement.mode:
            changes["mode"] = roles.mode
        if roles.critics and not job.placement.critics:
            own = len(roles.critics - roles.learners - roles.engines) or len(roles.critics) // 2
            changes["critics"] = external.counts(None, own, job.batch)[0]
        train = job.train.model_copy(update={"precision": "fp32"}) if self._needs_fp32(roles) else job.train
        return job.model_copy(update={"placement": job.placement.model_copy(update=changes), "train": train})

    def _needs_fp32(self, roles: Roles) -> bool:
        training = roles.learners | roles.critics
        return self._job.train.precision == "auto" and any(card.lacks_bf16 for card in training.gpus)

    def notes(self, roles: Roles, passed_over: Roles) -> list[str]:
        placed = {role: cards for role in On.model_fields if (cards := getattr(roles, role))}
        found = [
            f"{role} on {cards if self._on_gpus else cards.node_names}" for role, cards in placed.items()
        ]
        if not self.given:
            found.insert(
                0, "the GPUs are not alike, so they are chosen by model; [placement.on] names others"
            )
        if passed_over.learners.sites != roles.learners.sites:
            found.append(f"no learners on {passed_over.learners}, where the job does not fit as well")
        if roles.mode != self._job.placement.mode:
            found.append(f'placement.mode = "{roles.mode}", since the engines have places of their own')
        if self._needs_fp32(roles):
            found.append('train.precision = "fp32" for all learners, since a GPU that may train has no bf16')
        elif self._job.train.precision != "fp32" and any(card.lacks_bf16 for card in roles.engines.gpus):
            found.append("engines on GPUs without bf16 sample in fp32")
        slow = (roles.learners | roles.critics).where(lambda _, card: card.lacks_bf16)
        if slow and self._job.train.precision == "bf16":
            found.append(f'train.precision is "bf16", which is only emulated, and slow, on {slow}')
        if roles.engines and (old := self._all - self._sampling(self._all) - roles.learners - roles.engines):
            found.append(f"too old for vLLM, so not used: {old}")
        return found

    def problems(self, roles: Roles) -> list[str]:
        """Why these engines cannot sample. On like GPUs, vLLM says so itself."""
        old = roles.engines - self._sampling(roles.engines)
        found = []
        if old and len(self.kinds) > 1:
            found.append(
                f"vLLM's wheels need a compute capability of {FIRST_FOR_VLLM}, and will not start on {old}; "
                'name other GPUs in placement.on.engines, or set rollout.backend = "transformers"'
            )
        elif not self._needs_fp32(roles) and (odd := self._without_adapter(roles.engines)):
            found.append(
                f"with LoRA, vLLM needs merged weights on GPUs without bf16 ({odd}), and takes the adapter "
                'on the others; name one kind in placement.on.engines, or set train.precision = "fp32"'
            )
        return found

    def _without_adapter(self, engines: Cards) -> Cards:
        """The cards whose engines would need LoRA's weights in another form than the rest."""
        train = self._job.train
        plain = engines.where(lambda _, card: card.lacks_bf16)
        differ = train.lora_rank and train.precision != "fp32" and 0 < len(plain) < len(engines)
        return plain if differ and self._uses_vllm else NOWHERE


def _is_old(_: Capacity, card: Gpu) -> bool:
    return (card.capability or FIRST_FOR_VLLM) < FIRST_FOR_VLLM


def _room_for_weights(card: Gpu) -> float:
    """Weights take twice as much on a card that samples in fp32."""
    return (card.memory or 0) / (1 + card.lacks_bf16)
