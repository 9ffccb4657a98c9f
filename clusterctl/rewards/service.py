"""Scores by HTTP: POST {"prompts", "responses", "answers"}, and get {"rewards"} back."""

import asyncio
import json
import time
from collections.abc import Sequence

import aiohttp

from clusterctl.common.runfolder.records import progress, warn
from clusterctl.errors import Error
from clusterctl.rewards.base import Completion, Grade, Sample, as_reward
from clusterctl.rewards.service_client import Failure, Service, WrongRewardCount

BATCH = 32  # samples in one request
FIRST_PAUSE = 1.0  # seconds before the first retry; each later pause is twice as long
LONGEST_PAUSE = 60.0
LONGEST_WAIT = 600.0  # seconds for which Retry-After may delay requests, with no reward in between
TICK = 1.0  # seconds between reports of progress during a wait


class ServiceScorer:
    """Scores with the service at `reward.url`, in batches, with up to `workers` requests at once."""

    def __init__(
        self, url: str, timeout: float, retries: int, workers: int, on_error: float | None = None
    ) -> None:
        self.service = Service(url, timeout)
        self.retries = retries
        self.workers = workers
        self.on_error = on_error

    def grade(self, completions: Sequence[Completion]) -> list[Grade]:
        samples = [completion.sample for completion in completions]
        try:
            return asyncio.run(self._grade(samples))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def close(self) -> None:
        """Does nothing, since connections last for only one call of `grade`."""

    async def _grade(self, samples: list[Sample]) -> list[Grade]:
        batches = [samples[start : start + BATCH] for start in range(0, len(samples), BATCH)]
        async with self.service.connect() as session, asyncio.TaskGroup() as group:
            grading = Grading(self, session)
            tasks = [group.create_task(grading.grade(batch)) for batch in batches]
        return [grade for task in tasks for grade in task.result()]


class Grading:
    """The state of one call of `grade`. It retries, and splits a failed batch to find the sample at fault."""

    def __init__(self, scorer: ServiceScorer, session: aiohttp.ClientSession) -> None:
        self.service = scorer.service
        self.retries = scorer.retries
        self.on_error = scorer.on_error
        self.session = session
        self.request_limit = asyncio.Semaphore(scorer.workers)
        self.not_before = 0.0  # no request is sent before this time; Retry-After holds for all of them
        self.delayed_since: float | None = None  # when the first Retry-After since the last reward came
        self.is_down = False  # the service has failed a check, and has given no reward since

    async def grade(self, batch: list[Sample]) -> list[Grade]:
        async with self.request_limit:
            return await self._grade(batch, is_part=False)

    async def _grade(self, batch: list[Sample], is_part: bool) -> list[Grade]:
        """Grades a batch, or with `is_part` a part of a batch that has failed."""
        try:
            values = await self._post_with_retries(batch, is_part)
        except Failure as failure:
            if not failure.by_sample or not await self._service_works(batch):
                return self._all_failed(failure, batch)
            if len(batch) == 1:
                return await self._retry_alone(batch)
            if not is_part:
                warn(f"{self.service.subject} {failure}; sending the {len(batch)} samples in parts")
            return await self._grade_halves(batch, failure)
        return list(map(self._reward, values, batch))

    async def _grade_halves(self, batch: list[Sample], failure: Failure) -> list[Grade]:
        """Grades each half of a failed batch by itself."""
        middle = len(batch) // 2
        grades = await self._grade(batch[:middle], is_part=True)
        grades += await self._grade(batch[middle:], is_part=True)
        if isinstance(failure, WrongRewardCount) and not any(grade.error for grade in grades):
            return self._all_failed(failure, batch)  # no sample explains it, so the service cannot be trusted
        return grades

    async def _retry_alone(self, batch: list[Sample]) -> list[Grade]:
        """Sends a single sample once more, so that a brief fault of the service is not blamed on it."""
        try:
            values = await self._post_with_retries(batch, is_part=True)
        except Failure as failure:
            return self._all_failed(failure, batch)
        return list(map(self._reward, values, batch))

    async def _service_works(self, batch: list[Sample]) -> bool:
        """Returns whether the service still scores a sample that it scored before, or else any of a few."""
        if self.is_down:
            return False

        if self.service.scored:
            probes = [self.service.scored]
        else:
            first_last_and_middle = [batch[0], batch[-1], batch[len(batch) // 2]]
            probes = list(dict.fromkeys(first_last_and_middle))
        for sample in probes:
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
        """Posts a batch, and retries after a transient failure.

        A part of a failed batch is not retried after a failure that one of its samples may have caused.
        """
        attempts = 0
        pause = FIRST_PAUSE
        while True:
            attempts += 1
            try:
                return await self._post(batch)
            except Failure as failure:
                if not failure.transient or (is_part and failure.by_sample):
                    raise
                if attempts > self.retries:
                    problem = f"{failure}, on try {attempts} of {attempts}"
                    raise type(failure)(problem, failure.fix) from None
                seconds = max(pause, failure.retry_after)
                warn(f"{self.service.subject} {failure}; trying again in {seconds:.3g} s")
            await _wait_until(time.monotonic() + seconds)
            pause = min(2 * pause, LONGEST_PAUSE)

    async def _post(self, batch: list[Sample]) -> list[object]:
        """Posts a batch once, as soon as any Retry-After allows it."""
        while time.monotonic() < self.not_before:  # another request may move it meanwhile
            await _wait_until(self.not_before)
        progress()  # each attempt has a deadline of its own
        try:
            values = await self.service.post(self.session, batch)
        except Failure as failure:
            if failure.retry_after:
                self._obey_retry_after(failure)
            raise
        self.delayed_since = None
        self.is_down = False
        return values

    def _obey_retry_after(self, failure: Failure) -> None:
        """Holds back all requests for as long as the service asks, or gives up if that is too long."""
        now = time.monotonic()
        if self.delayed_since is None:
            self.delayed_since = now
        total = now - self.delayed_since + failure.retry_after
        if total > LONGEST_WAIT:
            raise Failure(
                f"{failure}, and its Retry-After asks for a wait of {total:.0f} s in all",
                f"the longest wait is {LONGEST_WAIT:g} s, so raise the service's quota, or resume later",
            )
        self.not_before = max(self.not_before, now + failure.retry_after)

    def _reward(self, value: object, sample: Sample) -> Grade:
        """Returns the grade for one of the values that the service returned."""
        reward = as_reward(value)
        if reward is not None or value is None:  # null is no verdict
            return Grade(reward)
        shown = self.service.shown(json.dumps(value))
        return self._failed(f"returned {shown}; a reward is one finite number\n{sample}")

    def _all_failed(self, failure: Failure, batch: list[Sample]) -> list[Grade]:
        which = f"The first of the {len(batch)} samples sent" if len(batch) > 1 else "The one sample sent"
        return [self._failed(f"{failure}; {failure.fix}. {which}:\n{batch[0]}")] * len(batch)

    def _failed(self, problem: str) -> Grade:
        """Returns the grade of a failure, or raises Error if the job has no `reward.on_error`."""
        message = f"{self.service.subject} {problem}"
        if self.on_error is None:
            raise Error(message) from None
        return Grade(self.on_error, error=message)


async def _wait_until(moment: float) -> None:
    """Sleeps until a moment of the monotonic clock, and keeps telling the runner that the run is alive."""
    while True:
        left = moment - time.monotonic()
        if left <= 0:
            return
        progress()
        await asyncio.sleep(min(left, TICK))
