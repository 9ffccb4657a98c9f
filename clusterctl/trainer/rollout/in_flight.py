"""Keeps the samplers decoding groups of responses, which can pause and go on under newer weights."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from clusterctl.data.prompts import Prompt
from clusterctl.rewards.base import Completion, Grade
from clusterctl.trainer.rollout.prompt_set import CONTINUATION
from clusterctl.trainer.sampling import PollResult, Request, Response
from clusterctl.trainer.workers.actors import Pending
from clusterctl.trainer.workers.samplers import Samplers

POLLS = 64  # for the longest response; a pause waits for two of them
MOST_ROUNDS = 16  # of one poll


@dataclass
class PartialResponse:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finished: bool = False
    ended: bool = False

    def response(self) -> Response:
        return Response(self.tokens, self.logprobs, self.finished)


@dataclass(eq=False)
class PromptGroup:
    """The responses to one prompt."""

    position: int  # of the prompt in the data
    prompt: Prompt
    version: int  # of the weights under which it began
    responses: list[PartialResponse]
    scores: Future[list[tuple[Completion, Grade]]] = field(default_factory=Future)

    @property
    def ended(self) -> bool:
        return all(response.ended for response in self.responses)


class InFlight:
    """All samplers are polled together, for a fixed number of rounds. So the order of ends is repeatable."""

    def __init__(self, workers: Samplers, on_end: Callable[[list[PromptGroup]], None]) -> None:
        self.workers, self.on_end, self.job = workers, on_end, workers.job
        self.running: list[dict[int, tuple[PromptGroup, PartialResponse]]] = self._for_each_sampler()
        self.unsent: list[dict[int, Request]] = self._for_each_sampler()
        self.polls: deque[Pending[PollResult]] = deque()
        self.keys = itertools.count()
        self.version = self.rounds = 0  # of the samplers' weights; and the decoding rounds so far
        self.thread, self.pausing = ThreadPoolExecutor(1, "sampling"), threading.Event()
        self.background: Future[None] | None = None

    def __bool__(self) -> bool:
        return any(self.running)

    def add(self, groups: Iterable[PromptGroup]) -> None:
        """Starts or continues the groups' responses. A group shares a prompt, and so a sampler."""
        for group in groups:
            sampler = min(range(len(self.running)), key=lambda index: len(self.running[index]))
            for index, response in enumerate(group.responses):
                if not response.ended:
                    # A continuation needs a seed of its own, or it would repeat the first tokens' noise.
                    place = [self.job.train.seed, CONTINUATION, group.position, index, len(response.tokens)]
                    seed, key = int(np.random.SeedSequence(place).generate_state(1)[0] >> 1), next(self.keys)
                    self.unsent[sampler][key] = Request(group.prompt.tokens, seed, list(response.tokens))
                    self.running[sampler][key] = group, response

    def poll(self) -> None:
        """Waits for one poll. The next is queued behind it, so that no sampler waits for the driver."""
        rounds = max(1, min(self.job.rollout.max_new_tokens // POLLS, MOST_ROUNDS))
        while len(self.polls) < 2:
            self.polls.append(self.workers.start_poll(self.unsent, rounds))
            self.unsent = self._for_each_sampler()
        self._finish_poll()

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
        while self.polls:
            self._finish_poll()
        if self:
            self._receive(self.workers.abort())
        self.running, self.unsent = self._for_each_sampler(), self._for_each_sampler()

    def close(self) -> None:
        self.pausing.set()
        self.thread.shutdown()

    def _finish_poll(self) -> None:
        results = self.polls.popleft()()
        self.rounds += max(result.rounds for result in results)
        self._receive([result.ended for result in results])

    def _receive(self, answers: list[dict[int, Response]]) -> None:
        ended = []
        for running, found in zip(self.running, answers, strict=True):
            for key, more in found.items():
                group, response = running.pop(key)
                response.tokens += more.tokens
                response.logprobs += more.logprobs
                response.versions += [self.version] * len(more.tokens)
                response.finished = more.finished
                response.ended = more.finished or len(response.tokens) == self.job.rollout.max_new_tokens
                ended += [group] * group.ended
        if ended:
            self.on_end(ended)

    def _for_each_sampler(self) -> list[dict]:
        return [{} for _ in range(self.workers.samplers)]
