"""The roles that a job needs, started on their slots: learners, critics, samplers and the reward."""

import importlib
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

from clusterctl.config.ppo import PpoJob, Reward
from clusterctl.errors import BadInput
from clusterctl.rewards import load_scorer
from clusterctl.trainer import sampling
from clusterctl.trainer.actors import Group, Site, Slot
from clusterctl.trainer.learner import CRITIC, POLICY, Learner
from clusterctl.trainer.records import note
from clusterctl.trainer.sampling import EngineSpec, Request, Response


def choose_backend(job: PpoJob) -> ModuleType:
    wanted = job.rollout.backend
    reasons: list[str] = []
    for name in ("vllm", "transformers") if wanted == "auto" else (wanted,):
        backend = importlib.import_module(f"{sampling.__name__}.{name}")
        reason = backend.unusable(job)
        if reason is None:
            note(f"sampling with {name}" + "".join(f" ({reason})" for reason in reasons))
            return backend
        reasons.append(f"not {name}: {reason}")
    raise BadInput(f'rollout.backend is "{wanted}", but it cannot run ({"; ".join(reasons)})')


class RewardModel:
    """A scorer on a learner's GPU."""

    def __init__(self, reward: Reward) -> None:
        self.scorer = load_scorer(reward)

    def score(
        self, prompts: Sequence[str], responses: Sequence[str], answers: Sequence[str | None]
    ) -> list[float]:
        return self.scorer.score(prompts, responses, answers)


class RemoteScorer:
    def __init__(self, reward: Reward, site: Site) -> None:
        self.group = site.start("reward model", RewardModel, (site.critics or site.learners)[-1:])
        self.group.call("construct", (reward,))

    def score(
        self, prompts: Sequence[str], responses: Sequence[str], answers: Sequence[str | None]
    ) -> list[float]:
        return self.group.call("score", prompts, responses, answers)[0]

    def close(self) -> None:
        """Its actor ends with the job."""


class Team:
    def __init__(self, job: PpoJob, site: Site, backend: ModuleType, stop_tokens: list[int]) -> None:
        self.job, self.stop_tokens = job, stop_tokens
        shared = job.placement.mode == "shared"
        # Where each learner holds the whole policy, transformers samples from that, and nothing is sent.
        embedded = shared and backend.__name__.endswith(".transformers") and job.train.zero_stage < 3
        self.sleeps = shared and not embedded and job.placement.device == "cuda"
        self.stale = True  # the engines lack the current weights

        self.learners = self._start("learner", site, site.learners)
        self.critics = self._start("critic", site, site.critics) if site.critics else self.learners
        self.engines = None if embedded else site.start("sampler", backend.Engine, site.engines)
        roles = {self.learners: [POLICY]}
        if job.has_critic:
            roles.setdefault(self.critics, []).append(CRITIC)
        for group in roles:
            group.call("construct", each=[(job, rank, len(group)) for rank in range(len(group))])
        self.dtype: str = self.learners.call("dtype")[0]
        self.exact = embedded and self.dtype == "float32"  # the sampler's log-probs are the learners' too

        loading = []
        if self.engines:
            _announce(self.engines)
            specs = [
                (EngineSpec(job, i, self.dtype, stop_tokens, self.sleeps),) for i in range(len(self.engines))
            ]
            loading.append(self.engines.submit("construct", each=specs))
            if self.sleeps:  # an engine measures the free memory, so it comes first
                loading.pop()()
                self.engines.call("sleep")
        for group, held in roles.items():
            ip = group.slots[0].ip
            [port] = group.call("listen", each=[ip])
            loading.append(group.submit("load", ip, port, held))
        for wait in loading:
            wait()
        if self.engines:
            self.learners.call("connect", backend.__name__, self.engines.members)

    @staticmethod
    def _start(name: str, site: Site, slots: list[Slot]) -> Group:
        group = site.start(name, Learner, slots)
        _announce(group)
        return group

    def holder(self, what: str) -> Group:
        return self.critics if what == CRITIC else self.learners

    def sync(self) -> None:
        """Give the engines the policy's weights, unless they have them."""
        if self.engines and self.stale:
            self.learners.call("release")
            self.engines.call("begin_update")
            self.learners.call("send_weights")
            self.engines.call("end_update")
            self.stale = False

    def generate(self, groups: list[list[Request]], temperature: float) -> list[Response]:
        """The responses to all requests, in order. A group shares a prompt, and stays on one sampler."""
        self.sync()
        samplers = self.engines or self.learners
        if len(groups) < len(samplers):
            groups = [[request] for group in groups for request in group]
        count = min(len(samplers), len(groups))
        shares = [[request for group in groups[first::count] for request in group] for first in range(count)]
        extra = () if self.engines else (self.stop_tokens,)
        answers = [iter(share) for share in samplers.call("generate", temperature, *extra, each=shares)]
        return [next(answers[index % count]) for index, group in enumerate(groups) for _ in group]

    def rest(self) -> None:
        """Engines that share GPUs make room for the learners."""
        if self.engines and self.sleeps and not self.stale:
            self.engines.call("sleep")
            self.stale = True

    def read(self, what: str) -> Iterator[Any]:
        """The bytes of a role's state, or of the policy's weights, as a safetensors file."""
        self.rest()
        group = self.holder(what)
        group.call("begin_save", what)
        pending = group.submit("next_chunk")
        while (chunk := pending()[0]) is not None:
            pending = group.submit("next_chunk")
            yield chunk

    def restore(self, role: str, chunks: Iterable[bytes]) -> None:
        group = self.holder(role)
        group.call("begin_restore", role)
        for chunk in chunks:
            group.call("restore_chunk", role, group.share(chunk))
        self.stale = True


def _announce(group: Group) -> None:
    for rank, slot in enumerate(group.slots):
        note(f"{group.name} {rank} is on {slot}")
