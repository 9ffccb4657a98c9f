"""Scores by HTTP: POST {"prompts", "responses", "answers"}, and get {"rewards"} back."""

import asyncio
import json
import time
from collections.abc import Sequence

import aiohttp

from clusterctl.common.runfolder.records import progress, warn
from clusterctl.errors import Error
from clusterctl.rewards.base import Completion, Grade, Sample, as_reward
from clusterctl.rewards.service_client import Failure, Miscounted, Service

BATCH = 32  # samples in one request
FIRST_PAUSE = 1.0  # seconds before a retry; they double
LONGEST_PAUSE = 60.0
LONGEST_WAIT = 600.0  # seconds for which Retry-After may put us off, with no reward in between
TICK = 1.0  # seconds between signs of life during a wait


class ServiceScorer:
    def __init__(
        self, url: str, timeout: float, retries: int, workers: int, on_error: float | None = None
    ) -> None:
        self.service = Service(url, timeout)
        self.retries = retries
        self.workers = workers
        self.on_error = on_error

    def grade(self, completions: Sequence[Completion]) -> list[Grade]:
        try:
            return asyncio.run(self._grade([one.sample for one in completions]))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def close(self) -> None:
        """Does nothing, since connections last for only one call of `grade`."""

    async def _grade(self, todo: list[Sample]) -> list[Grade]:
        batches = [todo[start : start + BATCH] for start in range(0, len(todo), BATCH)]
        async with self.service.connect() as session, asyncio.TaskGroup() as group:
            grading = Grading(self, session)
            tasks = [group.create_task(grading.grade(batch)) for batch in batches]
        return [grade for task in tasks for grade in task.result()]


class Grading:
    """One call of `grade`. It waits, tries again, and splits a failed batch to find the sample at fault."""

    def __init__(self, scorer: ServiceScorer, session: aiohttp.ClientSession) -> None:
        self.service = scorer.service
        self.retries = scorer.retries
        self.on_error = scorer.on_error
        self.session = session
        self.slots = asyncio.Semaphore(scorer.workers)
        self.not_before = 0.0  # Retry-After holds for all workers
        self.put_off_since: float | None = None  # the first Retry-After since the last reward
        self.is_down = False  # it failed a check, and has given no reward since

    async def grade(self, batch: list[Sample]) -> list[Grade]:
        async with self.slots:
            return await self._grade(batch, is_part=False)

    async def _grade(self, batch: list[Sample], is_part: bool) -> list[Grade]:
        try:
            values = await self._post_with_retries(batch, is_part)
        except Failure as failure:
            if not failure.by_sample or not await self._service_works(batch):
                return self._all_failed(failure, batch)
            if len(batch) == 1:
                return await self._last_try(batch)
            if not is_part:
                warn(f"{self.service.subject} {failure}; sending the {len(batch)} samples in parts")
            return await self._grade_halves(batch, failure)
        return [*map(self._reward, values, batch)]

    async def _grade_halves(self, batch: list[Sample], failure: Failure) -> list[Grade]:
        middle = len(batch) // 2
        grades = await self._grade(batch[:middle], is_part=True)
        grades += await self._grade(batch[middle:], is_part=True)
        if isinstance(failure, Miscounted) and not any(one.error for one in grades):
            return self._all_failed(failure, batch)  # no sample explains it, so the service cannot be trusted
        return grades

    async def _last_try(self, batch: list[Sample]) -> list[Grade]:
        """Sends a lone sample once more, so that a passing fault of the service is not blamed on it."""
        try:
            values = await self._post_with_retries(batch, is_part=True)
        except Failure as failure:
            return self._all_failed(failure, batch)
        return [*map(self._reward, values, batch)]

    async def _service_works(self, batch: list[Sample]) -> bool:
        """Checks whether the service scores anything: a sample that it has scored, or else a few of these."""
        if self.is_down:
            return False
        spread = dict.fromkeys([batch[0], batch[-1], batch[len(batch) // 2]])
        for sample in [self.service.scored] if self.service.scored else spread:
            try:
                await self._post_with_retries([sample], is_part=True)
            except Failure as failure:
                if not failure.by_sample:
                    break
            else:
                return True
        self.is_down = True
        return False

    async def _post_with_retries(self, batch: list[Sample], is_part: bool) -> list[object]:
        """Posts until the retries are spent. A part of a failed batch is not retried for its own faults."""
        tries = 0
        pause = FIRST_PAUSE
        while True:
            tries += 1
            try:
                return await self._post(batch)
            except Failure as failure:
                if not failure.transient or (is_part and failure.by_sample):
                    raise
                if tries > self.retries:
                    raise type(failure)(f"{failure}, on try {tries} of {tries}", failure.fix) from None
                seconds = max(pause, failure.retry_after)
                warn(f"{self.service.subject} {failure}; trying again in {seconds:.3g} s")
            await _wait_until(time.monotonic() + seconds)
            pause = min(2 * pause, LONGEST_PAUSE)

    async def _post(self, batch: list[Sample]) -> list[object]:
        while time.monotonic() < self.not_before:  # another worker may move it meanwhile
            await _wait_until(self.not_before)
        progress()  # each try has a deadline of its own
        try:
            values = await self.service.post(self.session, batch)
        except Failure as failure:
            if failure.retry_after:
                self._put_off(failure)
            raise
        self.put_off_since = None
        self.is_down = False
        return values

    def _put_off(self, failure: Failure) -> None:
        """Holds back all requests for as long as the service asks, or gives up if that is too long."""
        now = time.monotonic()
        self.put_off_since = self.put_off_since or now
        total = now - self.put_off_since + failure.retry_after
        if total > LONGEST_WAIT:
            raise Failure(
                f"{failure}, and its Retry-After asks for a wait of {total:.0f} s in all",
                f"the longest wait is {LONGEST_WAIT:g} s, so raise the service's quota, or resume later",
            )
        self.not_before = max(self.not_before, now + failure.retry_after)

    def _reward(self, value: object, sample: Sample) -> Grade:
        reward = as_reward(value)
        if reward is not None or value is None:  # null is no verdict
            return Grade(reward)
        shown = self.service.shown(json.dumps(value))
        return self._failed(f"returned {shown}; a reward is one finite number\n{sample}")

    def _all_failed(self, failure: Failure, batch: list[Sample]) -> list[Grade]:
        which = f"The first of the {len(batch)} samples sent" if len(batch) > 1 else "The one sample sent"
        return [self._failed(f"{failure}; {failure.fix}. {which}:\n{batch[0]}")] * len(batch)

    def _failed(self, problem: str) -> Grade:
        message = f"{self.service.subject} {problem}"
        if self.on_error is None:
            raise Error(message) from None
        return Grade(self.on_error, error=message)


async def _wait_until(moment: float) -> None:
    """Sleeps, and keeps telling the runner that the run is not stuck."""
    while (left := moment - time.monotonic()) > 0:
        progress()
        await asyncio.sleep(min(left, TICK))
