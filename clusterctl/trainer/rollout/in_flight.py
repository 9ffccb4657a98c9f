"""Keeps the samplers decoding groups of episodes, which can pause and go on under newer weights."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from clusterctl.errors import Error
from clusterctl.trainer.rollout.backlog import Backlog
from clusterctl.trainer.rollout.prompt_set import CONTINUATION, EVALUATION, seed_of
from clusterctl.trainer.rollout.running import PromptGroup, RunningEpisode
from clusterctl.trainer.sampling import PollResult, Request, Response
from clusterctl.trainer.workers.actors import ActorCall
from clusterctl.trainer.workers.samplers import Samplers

POLLS = 64  # that the longest response takes; a pause waits for two of them
MOST_ROUNDS = 16  # of decoding, in one poll
POLLS_AHEAD = 2  # one is queued behind the running one, so that no sampler waits for the driver
BATCHES_AHEAD = 2  # of requests that a sampler holds, so that it can replace an ended response at once
WORTH_A_MOVE = (
    0.75  # a move costs a prefill, so the slow one must be below this share of the idle one's speed
)
IDLE_SECONDS = 0.1  # for which a poll waits for environments, when there is nothing to decode


class GroupMember(NamedTuple):
    """One episode of a group."""

    group: PromptGroup
    number: int  # in the group

    @property
    def episode(self) -> RunningEpisode:
        return self.group.episodes[self.number]


class InFlight:
    """Polls each sampler at its own pace, and gives it groups as it has room.

    While the samplers are equally fast, timing has no effect on which requests are decoded together, so a run
    can be repeated. With no `on_end`, each sampler works through its own share. `on_end` is called with the
    groups that have just ended, so their order matters too. Where a run is otherwise repeatable, polls are
    then read in the order in which they were started.
    """

    def __init__(
        self,
        workers: Samplers,
        on_end: Callable[[list[PromptGroup]], None] | None = None,
        use: int = CONTINUATION,
        version: int = 0,
    ) -> None:
        job = workers.job
        self.job = job
        self.workers = workers
        self.on_end = on_end
        self.use = use  # of randomness, from which the seeds follow
        self.version = version  # of the samplers' weights
        self.temperature = job.sampling.rollout.eval_temperature if use == EVALUATION else None

        is_repeatable = job.placement.mode == "shared" and not (job.sampling.rollout.refill or job.agent)
        self.in_order = on_end is not None and is_repeatable
        self.polls: list[ActorCall[PollResult]] = []  # in the order of their starts
        self.keys = itertools.count()
        self.rounds: Counter[int] = Counter()  # of decoding, by each sampler

        self.thread = ThreadPoolExecutor(1, "sampling")
        self.pausing = threading.Event()
        self.background: Future[None] | None = None
        self.failure: Error | None = None
        self._clear()

    def __bool__(self) -> bool:
        """True while any episode has not ended."""
        return any(self.running) or bool(self.waiting) or bool(self.backlog)

    def add(self, groups: Iterable[PromptGroup]) -> None:
        """Starts the groups' episodes, or continues each on the sampler that began it."""
        new_groups = []
        for group in groups:
            new_members = []
            for number, episode in enumerate(group.episodes):
                if episode.ended:
                    continue
                member = GroupMember(group, number)
                if episode.sampled:
                    self._place(member)
                else:
                    new_members.append(member)
            if new_members:
                new_groups.append(new_members)

        if new_groups:
            self.backlog.deal(new_groups, self._busy())

    def poll(self) -> None:
        """Keeps every sampler at work, and waits for one poll of one of them."""
        self._hand_out()
        self._start_polls()
        if self.polls:
            if self.in_order and not self.workers.speeds.differ:
                self._finish_poll(self.polls[0])
            else:
                self._finish_poll(self.workers.first_done(self.polls))

        if self.waiting and not any(self.running) and not self.backlog:
            awaited = [member.episode.awaited for member in self.waiting if member.episode.awaited]
            futures.wait(awaited, IDLE_SECONDS, futures.FIRST_COMPLETED)
        self._wake()
        if self.failure:
            self._abort()

    def finish(self) -> None:
        """Polls until every episode has ended."""
        while self:
            self.poll()
        self.pause()

    def poll_in_background(self) -> None:
        """Goes on polling until `pause`. No other method may be called until then."""

        def keep_polling() -> None:
            while self and not self.pausing.is_set():
                self.poll()

        self.pausing.clear()
        self.background = self.thread.submit(keep_polling)

    def pause(self) -> None:
        """Ends every request. The groups keep their tokens."""
        self.pausing.set()
        if self.background:
            self.background.result()
        self._abort()

    def close(self) -> None:
        self.pausing.set()
        self.thread.shutdown()

    def _clear(self) -> None:
        samplers = range(self.workers.samplers)
        self.backlog: Backlog[GroupMember] = Backlog(self.workers.speeds)
        self.running: list[dict[int, GroupMember]] = [{} for _ in samplers]
        self.unsent: list[dict[int, Request]] = [{} for _ in samplers]
        self.waiting: list[GroupMember] = []  # for their environments

    def _busy(self) -> list[int]:
        """Returns how many episodes each sampler has, including those that wait for their environments."""
        waiting = Counter(member.episode.sampler for member in self.waiting)
        return [len(running) + waiting[sampler] for sampler, running in enumerate(self.running)]

    def _hand_out(self) -> None:
        """Moves groups from the backlog to the samplers that have room."""
        if self.use == EVALUATION and not (self.on_end or self.backlog):
            self._rebalance_from_slowest()
        self._fill()
        if self.backlog and (self.on_end or self.workers.speeds.differ):
            self.backlog.rebalance(self._busy())
            self._fill()

    def _rebalance_from_slowest(self) -> None:
        """Redistributes a slow sampler's responses once a faster sampler is idle. They keep their tokens.

        An evaluation may be the run's only work, and be handed out whole before any speed is known. Episodes
        that are trained on never move, so that each sampler's log-probs can be judged by themselves.
        """
        speeds = self.workers.speeds.relative
        samplers = range(len(self.running))
        idle = [sampler for sampler in samplers if not self.running[sampler]]
        if not idle:
            return
        fast = max(idle, key=lambda sampler: speeds[sampler])
        slow = max(samplers, key=lambda sampler: len(self.running[sampler]) / speeds[sampler])
        if not self.running[slow] or speeds[slow] > WORTH_A_MOVE * speeds[fast]:
            return

        for poll in [poll for poll in self.polls if poll.index == slow]:
            self._finish_poll(poll)
        for member in self.running[slow].values():
            self.backlog.push(fast, [member])
        [partial_responses] = self.workers.abort([slow])
        self._receive(slow, partial_responses)
        self.running[slow] = {}
        self.unsent[slow] = {}
        self.backlog.rebalance(self._busy())

    def _fill(self) -> None:
        """Gives each sampler groups from its own queue, until it holds `BATCHES_AHEAD` batches."""
        for sampler, capacity in enumerate(self.workers.capacities):
            while self.backlog.queued[sampler] and len(self.running[sampler]) < BATCHES_AHEAD * capacity:
                for member in self.backlog.take(sampler):
                    member.episode.sampler = sampler
                    self._place(member)

    def _start_polls(self) -> None:
        """Starts polls, until each sampler with requests has `POLLS_AHEAD` of them."""
        started = Counter(poll.index for poll in self.polls)
        for depth, sampler in itertools.product(range(POLLS_AHEAD), range(len(self.running))):
            if self.running[sampler] and started[sampler] <= depth:
                added = self.unsent[sampler]
                self.unsent[sampler] = {}
                self.polls.append(self.workers.start_poll(sampler, added, self._rounds(sampler)))

    def _rounds(self, sampler: int) -> int | None:
        """Returns how many rounds of decoding a poll may take, or None for no limit.

        A slow sampler's polls have fewer, so that a pause does not wait longer for it than for the others.
        """
        if not self.on_end:
            return None
        usual = min(self.job.sampling.rollout.longest_response // POLLS, MOST_ROUNDS)
        return max(1, round(usual * self.workers.speeds.relative[sampler]))

    def _finish_poll(self, poll: ActorCall[PollResult]) -> None:
        self.polls.remove(poll)
        result = self.workers.finish_poll(poll)
        self.rounds[poll.index] += result.rounds
        self._receive(poll.index, result.ended)

    def _abort(self) -> None:
        """Ends all requests, stores their tokens so far, and raises the failure of an episode, if any."""
        while self.polls:
            self._finish_poll(self.polls[0])
        busy = [sampler for sampler, running in enumerate(self.running) if running]
        for sampler, partial in zip(busy, self.workers.abort(busy), strict=True):
            self._receive(sampler, partial)
        self._clear()
        if self.failure:
            raise self.failure

    def _receive(self, sampler: int, responses: dict[int, Response]) -> None:
        """Adds a sampler's tokens to their turns, and advances the episodes whose turn has ended."""
        members = [self.running[sampler].pop(key) for key in responses]
        for member, more in zip(members, responses.values(), strict=True):
            member.episode.turns[-1].extend(more, self.version)
        self._advance([member for member in members if not member.episode.needs_tokens])

    def _wake(self) -> None:
        """Advances the episodes whose environments have replied."""
        ready = []
        still_waiting = []
        for member in self.waiting:
            assert member.episode.awaited
            if member.episode.awaited.done():
                ready.append(member)
            else:
                still_waiting.append(member)
        self.waiting = still_waiting
        self._advance(ready)

    def _advance(self, members: list[GroupMember]) -> None:
        """Moves each episode on, and reports the groups that have thereby ended."""
        ended = []
        for member in members:
            try:
                member.episode.advance()
            except Error as error:  # raised later, once no request is left to hinder a save
                self.failure = self.failure or error
                continue
            self._place(member)
            if member.group.ended:
                ended.append(member.group)
        if ended and self.on_end:
            self.on_end(ended)

    def _place(self, member: GroupMember) -> None:
        """Queues a request for an episode that needs tokens, or lets it wait for its environment."""
        episode = member.episode
        if episode.needs_tokens:
            turn = episode.turns[-1]
            key = next(self.keys)
            request = Request(
                turn.context, self._seed(member), list(turn.tokens), turn.limit, self.temperature
            )
            self.unsent[episode.sampler][key] = request
            self.running[episode.sampler][key] = member
        elif not episode.ended:
            self.waiting.append(member)

    def _seed(self, member: GroupMember) -> int:
        """Returns the seed of an episode's next request.

        Each continuation and each retry has its own, or it would repeat the noise of the first tokens.
        """
        episode = member.episode
        sampled = episode.sampled + episode.restarts * self.job.length
        if episode.first_seed is not None and not sampled:
            return episode.first_seed
        return seed_of(self.job, self.use, member.group.position, member.number, sampled)
