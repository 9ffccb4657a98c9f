"""Scores by HTTP: POST {"prompts", "responses", "answers"}, and get {"rewards"} back."""

import asyncio
import json
import os
from collections.abc import Sequence
from urllib.parse import parse_qsl, unquote, urlsplit

import aiohttp

from clusterctl.errors import BadInput, Error
from clusterctl.rewards.base import Answers, Completion, Grade, Sample, Texts, as_reward, brief, samples
from clusterctl.runfolder.records import progress, warn

BATCH = 32  # samples in one request
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0  # seconds before a retry; they double
TOKEN = "CLUSTERCTL_REWARD_TOKEN"  # if set, it is sent as a bearer token


class Transient(Exception):
    """A failure of a request that a retry may mend."""


class ServiceScorer:
    def __init__(
        self, url: str, timeout: float, retries: int, workers: int, on_error: float | None = None
    ) -> None:
        self.on_error = on_error
        self.url, self.timeout, self.retries, self.workers = url, timeout, retries, workers
        try:
            parts = urlsplit(url)
            port = f":{parts.port}" if parts.port else ""
        except ValueError:
            parts = urlsplit("")
        if not parts.hostname:
            raise BadInput('reward.url has no valid host and port; write it like "http://scorer:5000/score"')
        self.subject = f"the reward service at {parts.hostname}{port}"  # the rest may hold a credential
        token = "" if parts.username else os.environ.get(TOKEN, "").strip()
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        password, values = parts.password or "", [value for _, value in parse_qsl(parts.query)]
        self.secrets = [text for text in (parts.query, password, unquote(password), token, *values) if text]

    def score(self, prompts: Texts, responses: Texts, answers: Answers) -> list[float]:
        completions = [Completion(*sample) for sample in samples(prompts, responses, answers)]
        return [grade.total for grade in self.grade(completions)]

    def grade(self, completions: Sequence[Completion]) -> list[Grade]:
        try:
            return asyncio.run(self._score([one.sample for one in completions]))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def close(self) -> None:
        """Do nothing, since connections last for only one call of `score`."""

    async def _score(self, todo: list[Sample]) -> list[Grade]:
        slots = asyncio.Semaphore(self.workers)
        deadline = aiohttp.ClientTimeout(total=self.timeout)
        async with (
            aiohttp.ClientSession(timeout=deadline, headers=self.headers) as session,
            asyncio.TaskGroup() as group,
        ):
            tasks = [
                group.create_task(self._grade_batch(session, slots, todo[start : start + BATCH]))
                for start in range(0, len(todo), BATCH)
            ]
        return [reward for task in tasks for reward in task.result()]

    async def _grade_batch(
        self, session: aiohttp.ClientSession, slots: asyncio.Semaphore, batch: list[Sample]
    ) -> list[Grade]:
        try:
            return await self._post_with_retries(session, slots, batch)
        except Error as error:
            return [self._failed(str(error))] * len(batch)

    def _failed(self, message: str) -> Grade:
        if self.on_error is None:
            raise Error(message) from None
        return Grade(self.on_error, error=message)

    async def _post_with_retries(
        self, session: aiohttp.ClientSession, slots: asyncio.Semaphore, batch: list[Sample]
    ) -> list[Grade]:
        async with slots:
            for attempt in range(self.retries + 1):
                progress()  # each try has a deadline of its own
                try:
                    return self._rewards(await self._post(session, batch), batch)
                except Transient as transient:
                    problem = f"{self.subject} {transient}"
                if attempt < self.retries:
                    warn(f"{problem}; trying again")
                    await asyncio.sleep(min(FIRST_PAUSE * 2**attempt, LONGEST_PAUSE))
        raise Error(
            f"{problem}, on try {self.retries + 1} of {self.retries + 1}; check the service, or raise "
            f"reward.timeout or reward.retries. The first of the {len(batch)} samples sent:\n{batch[0]}"
        )

    async def _post(self, session: aiohttp.ClientSession, batch: list[Sample]) -> str:
        body = dict(zip(("prompts", "responses", "answers"), zip(*batch, strict=True), strict=True))
        try:
            async with session.post(self.url, json=body, allow_redirects=False) as reply:
                text = await reply.text(errors="replace")
        except TimeoutError:
            raise Transient(f"did not answer within {self.timeout:g} s") from None
        except aiohttp.ClientConnectorError as error:
            raise Transient(f"cannot be reached ({error.os_error.strerror})") from None
        except aiohttp.ClientError as error:  # its text may quote the URL
            raise Transient(f"gave no whole reply ({type(error).__name__})") from None
        if reply.status < 300:
            return text
        problem = f"answered with status {reply.status}: {self._shown(text)}"
        if reply.status >= 500 or reply.status in (408, 429):
            raise Transient(problem)
        raise Error(f"{self.subject} {problem}; check reward.url and its credentials")

    def _rewards(self, text: str, batch: list[Sample]) -> list[Grade]:
        try:
            values = json.loads(text)["rewards"]
        except (ValueError, LookupError, TypeError, RecursionError):
            values = None
        if not isinstance(values, list) or len(values) != len(batch):
            raise Error(
                f"{self.subject} answered {self._shown(text)}; "
                f'it must answer {{"rewards": [...]}} with a number for each of the {len(batch)} samples sent'
            )
        return [*map(self._reward, values, batch)]

    def _reward(self, value: object, sample: Sample) -> Grade:
        if (reward := as_reward(value)) is not None:
            return Grade(reward)
        shown = self._shown(json.dumps(value))
        return self._failed(f"{self.subject} returned {shown}; a reward is one finite number\n{sample}")

    def _shown(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return brief(text)
