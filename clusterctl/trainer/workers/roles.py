"""Starts the roles that a job needs on their slots: learners, critics, samplers and the reward model."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from clusterctl.config.ppo import PpoJob, Reward
from clusterctl.errors import BadInput, Error
from clusterctl.rewards import load_scorer
from clusterctl.rewards.base import Answers, Texts
from clusterctl.runfolder.records import note
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.sampling import Backend, EngineSpec, Request, Response, Sampler, transformers, vllm
from clusterctl.trainer.workers.actors import ActorGroup, Pending, Slots
from clusterctl.trainer.workers.learner import CRITIC, POLICY, REFERENCE, Learner, LossFunction, UpdateResult

BACKENDS: dict[str, Backend] = {"vllm": vllm, "transformers": transformers}  # in the order of preference


def choose_backend(job: PpoJob) -> Backend:
    wanted = job.rollout.backend
    reasons: list[str] = []
    for name in BACKENDS if wanted == "auto" else [wanted]:
        reason = BACKENDS[name].unusable(job)
        if reason is None:
            note(f"sampling with {name}" + "".join(f" ({reason})" for reason in reasons))
            return BACKENDS[name]
        reasons.append(f"not {name}: {reason}")
    raise BadInput(f'rollout.backend is "{wanted}", but it cannot run ({"; ".join(reasons)})')


class RewardModel:
    """The actor that runs a reward model on a learner's GPU. `RemoteScorer` calls it from the driver."""

    def __init__(self, reward: Reward) -> None:
        self.scorer = load_scorer(reward)

    def score(self, prompts: Texts, responses: Texts, answers: Answers) -> list[float]:
        return self.scorer.score(prompts, responses, answers)


class RemoteScorer:
    def __init__(self, reward: Reward, site: Slots) -> None:
        self.group = site.start("reward model", RewardModel, (site.critics or site.learners)[-1:])
        self.group.construct([partial(RewardModel, reward)])()

    def score(self, prompts: Texts, responses: Texts, answers: Answers) -> list[float]:
        return self.group.run(RewardModel.score, prompts, responses, answers)[0]

    def close(self) -> None:
        """Its actor ends with the job."""


class Workers:
    """The learners and sampling engines of a job, as the driver sees them."""

    def __init__(
        self,
        job: PpoJob,
        slots: Slots,
        backend: Backend,
        stop_tokens: list[int],
        roles: list[str],
        loss: LossFunction,
    ) -> None:
        self.job, self.backend, self.stop_tokens = job, backend, stop_tokens
        shared = job.placement.mode == "shared"
        # Where each learner holds the whole policy, transformers samples from that, and no engine is started.
        embedded = shared and backend is transformers and job.train.zero_stage < 3
        self.sleeps = shared and not embedded and job.placement.device == "cuda"
        self.stale = True  # the engines lack the current weights

        self.learners = self.critics = slots.start("learner", Learner, slots.learners)
        if slots.critics and CRITIC in roles:
            self.critics = slots.start("critic", Learner, slots.critics)
        self.engines = None if embedded else slots.start("sampler", backend.ENGINE, slots.engines)
        self._load_models(roles, loss)
        self.forward_pass, notes = self.learners.run(Learner.describe)[0]
        for text in notes:
            note(text)
        # Whether the sampler's log-probs equal the learners'. Where RoPE changes with the length they do not,
        # since a response's last tokens change the log-probs of its first.
        self.exact = embedded and self.dtype == "float32" and not self.forward_pass.alone
        if self.engines:
            form = self.engines.run(Sampler.form)[0]
            self.learners.run(Learner.connect, backend.__name__, self.engines.members, form)

    def _load_models(self, roles: list[str], loss: LossFunction) -> None:
        groups = dict.fromkeys(map(self.holder, roles))
        for group in groups:
            ranks = len(group)
            group.construct([partial(Learner, self.job, rank, ranks, loss) for rank in range(ranks)])()
        self.dtype = self.learners.run(Learner.dtype)[0]

        loading = []
        if self.engines:
            indices = range(len(self.engines))
            specs = [EngineSpec(self.job, i, self.dtype, self.stop_tokens, self.sleeps) for i in indices]
            loading.append(self.engines.construct([partial(self.backend.ENGINE, spec) for spec in specs]))
            if self.sleeps:  # an engine measures the free memory, so it loads first
                loading.pop()()
                self.engines.run(Sampler.sleep)
        for group in groups:
            ip, own = group.slots[0].ip, [role for role in roles if self.holder(role) is group]
            [port] = group.scatter(Learner.listen, [ip])()
            loading.append(group.start(Learner.load, ip, port, own))
        for wait in loading:
            wait()

    def holder(self, what: str) -> ActorGroup[Learner]:
        return self.critics if what == CRITIC else self.learners

    def start_forward(self, role: str, packs: list[list[Pack]]) -> Pending[list[Tensor]]:
        """Starts computing a role's log-probs, or the critic's values, for each rank's packs."""
        methods = {POLICY: Learner.logprobs, REFERENCE: Learner.reference_logprobs, CRITIC: Learner.values}
        return self.holder(role).scatter(methods[role], packs)

    def start_update(
        self, role: str, packs: list[list[Pack]], divisor: int, rate: float
    ) -> Pending[UpdateResult]:
        self.stale |= role == POLICY
        return self.holder(role).scatter(Learner.update, packs, role, divisor, rate)

    def sync(self) -> None:
        """Sends the policy's weights to the engines, unless they have them."""
        if self.engines and self.stale:
            self.learners.run(Learner.release)
            self.engines.run(Sampler.begin_update)
            sent = self.learners.run(Learner.send_weights)[0]
            self.engines.run(Sampler.end_update)
            _check_sync(self.engines, sent)
            self.stale = False

    def generate(self, groups: list[list[Request]], temperature: float) -> list[Response]:
        """Returns the responses to all requests, in order. A group shares a prompt, and so a sampler."""
        self.sync()
        samplers = len(self.engines or self.learners)
        if len(groups) < samplers:
            groups = [[request] for group in groups for request in group]
        count = min(samplers, len(groups))
        shares = [[request for group in groups[first::count] for request in group] for first in range(count)]
        if self.engines:
            pending = self.engines.scatter(Sampler.generate, shares, temperature)
        else:
            pending = self.learners.scatter(Learner.generate, shares, temperature, self.stop_tokens)
        answers = [iter(share) for share in pending()]
        return [next(answers[index % count]) for index, group in enumerate(groups) for _ in group]

    def sleep_engines(self) -> None:
        """Has the engines that share GPUs free their memory for the learners."""
        if self.engines and self.sleeps and not self.stale:
            self.engines.run(Sampler.sleep)
            self.stale = True

    def read(self, what: str) -> Iterator[Any]:
        """Streams a role's state, or the policy's WEIGHTS or ADAPTER, as the bytes of a safetensors file."""
        self.sleep_engines()
        group = self.holder(what)
        group.run(Learner.begin_save, what)
        pending = group.start(Learner.next_chunk)
        while (chunk := pending()[0]) is not None:
            pending = group.start(Learner.next_chunk)
            yield chunk

    def restore(self, role: str, chunks: Iterable[bytes]) -> None:
        group = self.holder(role)
        group.run(Learner.begin_restore, role)
        for chunk in chunks:
            group.run(Learner.restore_chunk, role, group.share(chunk))
        self.stale = True


def _check_sync(engines: ActorGroup[Sampler], sent: dict[str, int | None]) -> None:
    for index, workers in enumerate(engines.run(Sampler.checksums)):
        for received in workers:
            if wrong := [name for name, total in sent.items() if (name, total) not in received.items()]:
                raise Error(
                    f"the weight sync has failed: by their checksums, {engines.name} {index} on "
                    f"{engines.slots[index]} has stale or wrong values for {len(wrong)} of {len(sent)} "
                    f'tensors, such as {wrong[0]}; set rollout.weight_transfer = "plain" and resume'
                )
