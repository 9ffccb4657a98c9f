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

POLLS = 64  # for the longest response; a pause waits for two of them
MOST_ROUNDS = 16  # of one poll
POLLS_AHEAD = 2  # one is queued behind the running one, so that no sampler waits for the driver
BATCHES_AHEAD = 2  # so that a sampler can fill the place of a response at once
WORTH_A_MOVE = 0.75  # of the idle sampler's speed; a move costs a prefill
IDLE_SECONDS = 0.1  # for which a poll waits for environments, when there is nothing to decode


class GroupMember(NamedTuple):
    group: PromptGroup
    number: int  # in the group

    @property
    def episode(self) -> RunningEpisode:
        return self.group.episodes[self.number]


class InFlight:
    """Polls each sampler at its own pace, and gives it groups as it has room.

    While the samplers are alike, no clock decides what a batch holds, so a run can be repeated. With no
    `on_end`, each sampler works through its own share. With one, the order of ends counts too, and where a
    run is otherwise repeatable, polls are taken in the order of their starts.
    """

    def __init__(
        self,
        workers: Samplers,
        on_end: Callable[[list[PromptGroup]], None] | None = None,
        use: int = CONTINUATION,
        version: int = 0,
    ) -> None:
        job = self.job = workers.job
        self.workers = workers
        self.on_end = on_end
        self.use = use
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
        return any(self.running) or bool(self.waiting) or bool(self.backlog)

    def add(self, groups: Iterable[PromptGroup]) -> None:
        """Starts the groups' episodes, or continues each on the sampler that began it."""
        new = []
        for group in groups:
            members = [
                GroupMember(group, number) for number, one in enumerate(group.episodes) if not one.ended
            ]
            new.append([member for member in members if not member.episode.sampled])
            for member in members:
                if member.episode.sampled:
                    self._place(member)
        if any(new):
            self.backlog.deal([members for members in new if members], self._busy())

    def poll(self) -> None:
        """Keeps every sampler at work, and waits for one poll of one of them."""
        self._hand_out()
        self._start_polls()
        if self.polls:
            in_order = self.in_order and not self.workers.speeds.differ
            self._finish_poll(self.polls[0] if in_order else self.workers.first_done(self.polls))
        awaited = [] if any(self.running) or self.backlog else [s.episode.awaited for s in self.waiting]
        if awaited:
            futures.wait(filter(None, awaited), IDLE_SECONDS, futures.FIRST_COMPLETED)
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
        waiting = Counter(member.episode.sampler for member in self.waiting)
        return [len(running) + waiting[sampler] for sampler, running in enumerate(self.running)]

    def _hand_out(self) -> None:
        if self.use == EVALUATION and not (self.on_end or self.backlog):
            self._relieve_the_slowest()
        self._fill()
        if self.backlog and (self.on_end or self.workers.speeds.differ):
            self.backlog.rebalance(self._busy())
            self._fill()

    def _relieve_the_slowest(self) -> None:
        """Divides a slow sampler's responses anew once a faster one is idle. They keep their tokens.

        An evaluation may be the run's only work, and be handed out whole before any speed is known. Episodes
        that are trained on never move, so that each sampler's log-probs can be judged by themselves.
        """
        speeds, samplers = self.workers.speeds.relative, range(len(self.running))
        fast = max((at for at in samplers if not self.running[at]), key=speeds.__getitem__, default=None)
        slow = max(samplers, key=lambda at: len(self.running[at]) / speeds[at])
        if fast is None or not self.running[slow] or speeds[slow] > WORTH_A_MOVE * speeds[fast]:
            return
        for poll in [poll for poll in self.polls if poll.index == slow]:
            self._finish_poll(poll)
        for member in self.running[slow].values():
            self.backlog.push(fast, [member])
        self._receive(slow, *self.workers.abort([slow]))
        self.running[slow] = {}
        self.unsent[slow] = {}
        self.backlog.rebalance(self._busy())

    def _fill(self) -> None:
        for sampler, capacity in enumerate(self.workers.capacities):
            while self.backlog.queued[sampler] and len(self.running[sampler]) < BATCHES_AHEAD * capacity:
                for member in self.backlog.take(sampler):
                    member.episode.sampler = sampler
                    self._place(member)

    def _start_polls(self) -> None:
        started = Counter(poll.index for poll in self.polls)
        for depth, sampler in itertools.product(range(POLLS_AHEAD), range(len(self.running))):
            if self.running[sampler] and started[sampler] <= depth:
                added = self.unsent[sampler]
                self.unsent[sampler] = {}
                self.polls.append(self.workers.start_poll(sampler, added, self._rounds(sampler)))

    def _rounds(self, sampler: int) -> int | None:
        """A slow sampler's polls have fewer, so that a pause waits no longer for it."""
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
        while self.polls:
            self._finish_poll(self.polls[0])
        busy = [sampler for sampler, running in enumerate(self.running) if running]
        for sampler, partial in zip(busy, self.workers.abort(busy), strict=True):
            self._receive(sampler, partial)
        self._clear()
        if self.failure:
            raise self.failure

    def _receive(self, sampler: int, responses: dict[int, Response]) -> None:
        members = [self.running[sampler].pop(key) for key in responses]
        for member, more in zip(members, responses.values(), strict=True):
            member.episode.turns[-1].extend(more, self.version)
        self._advance([member for member in members if not member.episode.needs_tokens])

    def _wake(self) -> None:
        waiting, self.waiting, ready = self.waiting, [], list[GroupMember]()
        for member in waiting:
            assert member.episode.awaited
            (ready if member.episode.awaited.done() else self.waiting).append(member)
        self._advance(ready)

    def _advance(self, members: list[GroupMember]) -> None:
        ended = []
        for member in members:
            try:
                member.episode.advance()
            except Error as error:  # raised later, once no request is left to hinder a save
                self.failure = self.failure or error
                continue
            self._place(member)
            ended += [member.group] * member.group.ended
        if ended and self.on_end:
            self.on_end(ended)

    def _place(self, member: GroupMember) -> None:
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
        """A continuation needs a seed of its own, or it would repeat the first tokens' noise."""
        episode = member.episode
        sampled = episode.sampled + episode.restarts * self.job.length
        if episode.first_seed is not None and not sampled:
            return episode.first_seed
        return seed_of(self.job, self.use, member.group.position, member.number, sampled)
