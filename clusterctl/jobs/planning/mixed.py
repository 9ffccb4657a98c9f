"""Decides which GPUs each role of a built-in job may have: by `[placement.on]`, or by their models."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from clusterctl.config.external import ExternalJob
from clusterctl.config.placement import On
from clusterctl.config.ppo import PpoJob
from clusterctl.config.tasks import BuiltinSftJob, EvalJob
from clusterctl.engines import builtin, external, placement
from clusterctl.engines.base import Gpu
from clusterctl.errors import BadInput
from clusterctl.jobs.load import LoadedJob
from clusterctl.jobs.planning.capacity import ClusterCapacity
from clusterctl.jobs.planning.fit import Plan
from clusterctl.jobs.planning.selectors import Cards, select

FIRST_FOR_VLLM = 7.5  # the compute capability of the oldest cards that its wheels run on
NOWHERE = Cards([])


class Roles(NamedTuple):
    learners: Cards
    engines: Cards
    critics: Cards
    mode: str


class Settled(NamedTuple):
    draft: LoadedJob
    notes: list[str]
    problems: list[str]


def settle(draft: LoadedJob, survey: ClusterCapacity, attempt: Callable[[LoadedJob], Plan]) -> Settled:
    """Returns the job with the sites of each role in `[placement.on]`, and notes on that choice.

    It takes the first way that fits with memory to spare; else the first that fits, or can be placed at all.
    A job without selectors, on like GPUs or on CPUs, comes back as it is.
    """
    job = draft.shipment.job
    _refuse_unused(job, survey)
    if not isinstance(job, PpoJob) or isinstance(job, ExternalJob) or not survey.has_names:
        return Settled(draft, [], [])
    choices = _Choices(job, survey)
    if not choices.given and len(choices.kinds) < 2:
        return Settled(draft, [], [])

    def drafted(roles: Roles) -> LoadedJob:
        return replace(draft, shipment=replace(draft.shipment, job=choices.job_with(roles)))

    tried = []
    for roles in choices.ways():
        tried.append((plan := attempt(drafted(roles)), roles))
        if plan.fits and not plan.tight:
            break
    plan, roles = min(tried, key=lambda pair: _faults(pair[0]))
    if (wider := choices.with_leftovers(roles, plan)) and _faults(attempt(drafted(wider))) <= _faults(plan):
        roles = wider
    return Settled(drafted(roles), choices.notes(roles, passed_over=tried[0][1]), choices.problems(roles))


def _faults(plan: Plan) -> tuple[bool, int, bool]:
    return plan.outcome.verdict == placement.NEVER, len(plan.problems), plan.tight


def _refuse_unused(job: Any, survey: ClusterCapacity) -> None:
    given = job.placement.on.given if hasattr(job, "placement") else {}
    if given and isinstance(job, ExternalJob):
        raise BadInput(
            f"[placement.on] is only for the built-in trainer: {job.engine} asks Ray for its GPUs itself; "
            'set engine = "builtin", or remove it and leave the other cards out of `gpus` in the inventory'
        )
    if given and not survey.has_names:
        raise BadInput(
            "[placement.on] cannot be exported, since Kubernetes chooses the pods' machines; remove it"
        )
    if isinstance(job, BuiltinSftJob) and (unused := sorted(given.keys() - {"learners"})):
        raise BadInput(f'task = "sft" has only learners, so it has no placement.on.{unused[0]}; remove it')
    if "critics" in given and not job.has_critic:
        advantage = job.algorithm.advantage
        raise BadInput(
            f'placement.on.critics is set, but algorithm.advantage = "{advantage}" has no critic; remove it'
        )
    if "critics" in given and not job.placement.critics and not job.placement.leaves_out("critics"):
        raise BadInput(
            "placement.on.critics is set, but placement.critics = 0 keeps the critic in the learners; "
            "remove one of the two"
        )


class _Choices:
    """The ways to give cards to the roles that the job has no selector for."""

    def __init__(self, job: PpoJob, survey: ClusterCapacity) -> None:
        self._job, self._survey, wanted = job, survey, job.placement
        self._on_gpus = builtin.least_layout(wanted, survey.nodes).device == "cuda"
        self._all = Cards.all_of(survey.nodes, self._on_gpus)
        self.given = {
            role: select(f"placement.on.{role}", selector, survey, self._on_gpus)
            for role, selector in wanted.on.given.items()
        }
        self.kinds = self._kinds_of(self._all)
        self._mode = None if wanted.leaves_out("mode") else wanted.mode

    def ways(self) -> Iterator[Roles]:
        """Yields them best first, and at least one."""
        if isinstance(self._job, EvalJob):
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
        engines, free = self.given.get("engines", NOWHERE), self._all - self.given.get("critics", NOWHERE)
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
        if isinstance(self._job, BuiltinSftJob):
            yield NOWHERE, "shared"
            return
        if engines := self.given.get("engines"):
            yield engines, self._mode or ("split" if engines - learners else "shared")
            return
        if self._mode == "split" or (not self._mode and len(self.kinds) > 1):
            yield from ((engines, "split") for engines in self._engine_sets(self._all - learners - critics))
        if self._mode == "split":
            yield self._sampling(self._all) or self._all, "split"
        else:
            yield self._sampling(learners) or learners, "shared"

    def _engine_sets(self, cards: Cards) -> Iterator[Cards]:
        """Those that can sample; then fewer and fewer, since the smallest may not hold the model."""
        cards, lora = self._sampling(cards), self._job.train.lora_rank
        if lora and (with_bf16 := cards.where(lambda _, card: not card.lacks_bf16)):
            cards = with_bf16  # one engine in fp32 would keep the adapter from all the others
        for kind in sorted(self._kinds_of(cards), key=lambda kind: _room_for_weights(kind.gpus[0])):
            yield cards
            cards -= kind

    def _sampling(self, cards: Cards) -> Cards:
        """The cards that the job's back end can use."""
        old = cards.where(lambda _, card: (card.capability or FIRST_FOR_VLLM) < FIRST_FOR_VLLM)
        return cards - old if old and self._uses_vllm else cards

    @cached_property
    def _uses_vllm(self) -> bool:
        """A preset has no vLLM on a cluster with a card that is too old for it."""
        backend, installed, runtime = (
            self._job.rollout.backend,
            self._survey.installed,
            self._survey.inventory.runtime,
        )
        if backend != "auto":
            return backend == "vllm"
        if installed:
            return installed("vllm") is not None
        return bool(runtime.python or runtime.activate or runtime.image or runtime.packages)

    def with_leftovers(self, roles: Roles, plan: Plan) -> Roles | None:
        """Lets the engines also have the cards of the learners' set that no learner takes."""
        assert plan.launch and isinstance(plan.launch.job, PpoJob)
        layout, is_open = plan.launch.job.placement, not self.given and not self._job.placement.engines
        taken = (layout.learners or 0) + layout.critics
        if (
            is_open
            and roles.mode == "split"
            and taken + layout.tensor_parallel <= len(roles.learners | roles.critics)
        ):
            return roles._replace(engines=roles.engines | self._sampling(roles.learners))
        return None

    def job_with(self, roles: Roles) -> PpoJob:
        job, sites = self._job, {role: getattr(roles, role).sites or None for role in On.model_fields}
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
        found = [f"{role} on {cards}" for role in On.model_fields if (cards := getattr(roles, role))]
        if not self.given:
            found.insert(
                0, "the GPUs are not alike, so each role gets its own; [placement.on] chooses others"
            )
        if passed_over.learners.sites != roles.learners.sites:
            found.append(f"no learners on {passed_over.learners}, where the job does not fit as well")
        if roles.mode != self._job.placement.mode:
            found.append(f'placement.mode = "{roles.mode}", since the engines have places of their own')
        if self._needs_fp32(roles):
            found.append('train.precision = "fp32" for all learners, since a GPU that may train has no bf16')
        elif self._job.train.precision != "fp32" and any(card.lacks_bf16 for card in roles.engines.gpus):
            found.append("engines on GPUs without bf16 sample in fp32")
        if roles.engines and (old := self._all - self._sampling(self._all) - roles.learners - roles.engines):
            found.append(f"too old for vLLM, so not used: {old}")
        return found

    def problems(self, roles: Roles) -> list[str]:
        old = roles.engines - self._sampling(roles.engines)
        return [
            f"vLLM's wheels need a compute capability of {FIRST_FOR_VLLM}, and will not start on {old}; "
            'name other GPUs in placement.on.engines, or set rollout.backend = "transformers"'
        ] * bool(old and len(self.kinds) > 1)


def _room_for_weights(card: Gpu) -> float:
    """Weights take twice as much on a card that samples in fp32."""
    return (card.memory or 0) / (1 + card.lacks_bf16)
