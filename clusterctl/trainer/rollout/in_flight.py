"""Keeps the samplers decoding groups of episodes, which can pause and go on under newer weights."""

import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from clusterctl.errors import Error
from clusterctl.trainer.rollout.episodes import Episode, PromptGroup
from clusterctl.trainer.rollout.prompt_set import CONTINUATION, EVALUATION, seed_of
from clusterctl.trainer.sampling import PollResult, Request, Response
from clusterctl.trainer.workers.actors import Pending
from clusterctl.trainer.workers.samplers import Samplers

POLLS = 64  # for the longest response; a pause waits for two of them
MOST_ROUNDS = 16  # of one poll
IDLE_SECONDS = 0.1  # for which a poll waits for environments, when there is nothing to decode


class Seat(NamedTuple):
    """An episode stays with one sampler, which has its earlier turns in its cache."""

    sampler: int
    group: PromptGroup
    number: int  # in the group

    @property
    def episode(self) -> Episode:
        return self.group.episodes[self.number]


class InFlight:
    """All samplers are polled together, for a fixed number of rounds. So the order of ends is repeatable."""

    def __init__(
        self, workers: Samplers, on_end: Callable[[list[PromptGroup]], None], use: int = CONTINUATION
    ) -> None:
        self.workers, self.on_end, self.job, self.use = workers, on_end, workers.job, use
        self.temperature = self.job.rollout.eval_temperature if use == EVALUATION else None
        self.running: list[dict[int, Seat]] = self._for_each_sampler()
        self.waiting: list[Seat] = []  # for their environments
        self.unsent: list[dict[int, Request]] = self._for_each_sampler()
        self.polls: deque[Pending[PollResult]] = deque()
        self.keys = itertools.count()
        self.version = self.rounds = 0  # of the samplers' weights; and the decoding rounds so far
        self.thread, self.pausing = ThreadPoolExecutor(1, "sampling"), threading.Event()
        self.background: Future[None] | None = None
        self.failure: Error | None = None

    def __bool__(self) -> bool:
        return any(self.running) or bool(self.waiting)

    def add(self, groups: Iterable[PromptGroup]) -> None:
        """Starts or continues the groups' episodes. A group shares a prompt, and so a sampler."""
        for group in groups:
            waiting = Counter(seat.sampler for seat in self.waiting)
            sampler = min(range(len(self.running)), key=lambda at: len(self.running[at]) + waiting[at])
            for number in range(len(group.episodes)):
                self._place(Seat(sampler, group, number))

    def poll(self) -> None:
        """Waits for one poll. The next is queued behind it, so that no sampler waits for the driver."""
        rounds = max(1, min(self.job.rollout.longest_response // POLLS, MOST_ROUNDS))
        while len(self.polls) < 2 and any(self.running):
            self.polls.append(self.workers.start_poll(self.unsent, rounds))
            self.unsent = self._for_each_sampler()
        if self.polls:
            self._finish_poll()
        if awaited := [] if any(self.running) else [s.episode.awaited for s in self.waiting]:
            futures.wait(filter(None, awaited), IDLE_SECONDS, futures.FIRST_COMPLETED)
        self._wake()
        if self.failure:
            self._abort()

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

    def _finish_poll(self) -> None:
        results = self.polls.popleft()()
        self.rounds += max(result.rounds for result in results)
        self._receive([result.ended for result in results])

    def _abort(self) -> None:
        while self.polls:
            self._finish_poll()
        if any(self.running):
            self._receive(self.workers.abort())
        self.running, self.unsent, self.waiting = self._for_each_sampler(), self._for_each_sampler(), []
        if self.failure:
            raise self.failure

    def _receive(self, answers: list[dict[int, Response]]) -> None:
        seats = []
        for running, found in zip(self.running, answers, strict=True):
            for key, more in found.items():
                seats.append(running.pop(key))
                turn = seats[-1].episode.turns[-1]
                turn.tokens += more.tokens
                turn.logprobs += more.logprobs
                turn.versions += [self.version] * len(more.tokens)
                turn.finished = more.finished
        self._advance([seat for seat in seats if not seat.episode.needs_tokens])

    def _wake(self) -> None:
        waiting, self.waiting, ready = self.waiting, [], list[Seat]()
        for seat in waiting:
            assert seat.episode.awaited
            (ready if seat.episode.awaited.done() else self.waiting).append(seat)
        self._advance(ready)

    def _advance(self, seats: list[Seat]) -> None:
        ended = []
        for seat in seats:
            try:
                seat.episode.advance()
            except Error as error:  # raised later, once no request is left to hinder a save
                self.failure = self.failure or error
                continue
            self._place(seat)
            ended += [seat.group] * seat.group.ended
        if ended:
            self.on_end(ended)

    def _place(self, seat: Seat) -> None:
        episode = seat.episode
        if episode.needs_tokens:
            turn, key = episode.turns[-1], next(self.keys)
            # A continuation needs a seed of its own, or it would repeat the first tokens' noise.
            sampled = sum(len(one.tokens) for one in episode.turns) + episode.restarts * self.job.length
            seed = seed_of(self.job, self.use, seat.group.position, seat.number, sampled)
            request = Request(turn.context, seed, list(turn.tokens), turn.limit, self.temperature)
            self.unsent[seat.sampler][key], self.running[seat.sampler][key] = request, seat
        elif not episode.ended:
            self.waiting.append(seat)

    def _for_each_sampler(self) -> list[dict]:
        return [{} for _ in range(self.workers.samplers)]
