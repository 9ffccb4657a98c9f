"""Scores by HTTP: POST {"prompts", "responses", "answers"}, and get {"rewards"} back."""

import asyncio
import contextlib
import ipaddress
import json
import os
import time
import urllib.request
from base64 import b64encode
from collections.abc import Mapping, Sequence
from email.utils import mktime_tz, parsedate_tz
from urllib.parse import SplitResult, parse_qsl, unquote, urljoin, urlsplit

import aiohttp

from clusterctl.errors import BadInput, Error
from clusterctl.rewards.base import Completion, Grade, Sample, as_reward, brief
from clusterctl.runfolder.records import progress, warn

BATCH = 32  # samples in one request
FIRST_PAUSE = 1.0  # seconds before a retry; they double
LONGEST_PAUSE = 60.0
LONGEST_WAIT = 600.0  # seconds for which Retry-After may put us off, with no reward in between
TICK = 1.0  # seconds between signs of life during a wait
TOKEN = "CLUSTERCTL_REWARD_TOKEN"  # if set, it is sent as a bearer token


class Failure(Exception):
    """A request gave no rewards. This kind is final, and no sample is to blame."""

    transient = False  # a retry may mend it
    by_sample = False  # one sample may be the cause

    def __init__(self, problem: str, fix: str = "", retry_after: float = 0.0) -> None:
        super().__init__(problem)
        self.fix = fix or "check the service, or raise reward.timeout or reward.retries"
        self.retry_after = retry_after  # seconds for which the service asked to be left alone


class Unavailable(Failure):
    """The service is out of reach, or busy."""

    transient = True


class Crashed(Failure):
    """The service took the request, and failed or hung."""

    transient = True
    by_sample = True


class Rejected(Failure):
    """The service answered with a refusal, or with something that is not rewards."""

    by_sample = True


class Miscounted(Rejected):
    """The service answered with too few or too many rewards."""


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


class Service:
    """Sends one request, and says what went wrong with it in words that hold no secret."""

    def __init__(self, url: str, timeout: float) -> None:
        parts = _split(url)
        if not parts:
            raise BadInput('reward.url has no valid host and port; write it like "http://scorer:5000/score"')
        self.url = url
        self.timeout = timeout
        self.scored: Sample | None = None  # the latest for which it answered
        self.subject = f"the reward service at {_host(parts)}"  # the rest may hold a credential
        token = "" if parts.username else os.environ.get(TOKEN, "").strip()
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        secrets = {token, *_secrets(parts)}
        self.proxy = proxy_for(parts)
        if self.proxy:
            self.subject += f" (through the proxy {_host(self.proxy)})"
            secrets |= _secrets(self.proxy)
        self.secrets = sorted(filter(None, secrets), key=len, reverse=True)

    def connect(self) -> aiohttp.ClientSession:
        """Opens a session without `trust_env`, which would also send the logins of ~/.netrc."""
        return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=self.timeout), headers=self.headers)

    async def post(self, session: aiohttp.ClientSession, batch: list[Sample]) -> list[object]:
        """Returns the service's value for each sample, or raises a `Failure`."""
        body = dict(zip(("prompts", "responses", "answers"), zip(*batch, strict=True), strict=True))
        proxy = self.proxy.geturl() if self.proxy else None
        try:
            async with session.post(self.url, json=body, allow_redirects=False, proxy=proxy) as reply:
                text = await reply.text(errors="replace")
        except TimeoutError:
            raise Crashed(f"did not answer within {self.timeout:g} s") from None
        except aiohttp.ClientHttpProxyError as error:
            kind = Unavailable if error.status >= 500 else Failure
            problem = f"cannot be reached (the proxy answered with status {error.status})"
            raise kind(problem, self._route_fix()) from None
        except aiohttp.ClientConnectorError as error:
            raise Unavailable(f"cannot be reached ({error.os_error.strerror})", self._route_fix()) from None
        except aiohttp.ClientError as error:  # its text may quote the URL
            raise Crashed(f"gave no whole reply ({type(error).__name__})") from None
        if reply.status >= 300:
            raise self._failure(reply.status, reply.headers, text)
        values = self._values(text, len(batch))
        self.scored = batch[0]
        return values

    def shown(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return brief(text)

    def _values(self, text: str, count: int) -> list[object]:
        try:
            values = json.loads(text)["rewards"]
        except (ValueError, LookupError, TypeError, RecursionError):
            values = None
        if isinstance(values, list) and len(values) == count:
            return values
        kind = Miscounted if isinstance(values, list) else Rejected
        raise kind(
            f"answered {self.shown(text)}",
            f'it must answer {{"rewards": [...]}} with a number for each of the {count} samples sent',
        )

    def _failure(self, status: int, headers: Mapping[str, str], text: str) -> Failure:
        if status < 400:  # its text may quote the new address whole
            return Failure(
                f"answered with status {status}, a redirect to {self._target(headers.get('Location', ''))}",
                "a redirect is not followed, so set reward.url to the final address",
            )
        problem = f"answered with status {status}: {self.shown(text)}"
        if status in (429, 503):
            fix = "check the service and its quota, lower reward.workers, or raise reward.retries"
            return Unavailable(problem, fix, _retry_after(headers))
        if status >= 500 or status == 408:
            return Crashed(problem, retry_after=_retry_after(headers))
        if status == 407:
            return Failure(problem, self._route_fix())
        if status in (401, 404, 405):
            return Failure(problem, "check reward.url and its credentials")
        if status == 403:  # a filter may refuse one sample's text
            return Rejected(problem, "check reward.url and its credentials")
        return Rejected(problem, "have the service accept what is sent")

    def _target(self, location: str) -> str:
        """Describes where a redirect leads, without its login, path or query, which may hold a secret."""
        ours = urlsplit(self.url)
        target = None
        with contextlib.suppress(ValueError):
            target = _split(urljoin(self.url, location))
        if not location or not target:
            return "no valid address"
        if target.path == ours.path:
            path = "the same path"
        elif target.path == f"{ours.path}/":
            path = "a / added to the path"
        elif f"{target.path}/" == ours.path:
            path = "no / at the end of the path"
        else:
            path = "another path"
        return f"{target.scheme}://{_host(target)}, with {path}"

    def _route_fix(self) -> str:
        if self.proxy:
            return "check the proxy and its login, or add the service's host to no_proxy"
        return "check reward.url and the service, or raise reward.retries"


def proxy_for(url: SplitResult) -> SplitResult | None:
    """Returns the proxy that the environment names for this URL. This machine is always reached directly."""
    proxies = urllib.request.getproxies_environment()
    proxy = proxies.get(url.scheme)
    if not proxy or _is_direct(url, proxies.get("no", "")):
        return None
    parts = _split(proxy if "://" in proxy else f"http://{proxy}")
    if not parts or parts.scheme not in ("http", "https"):
        raise BadInput(  # its value may hold a login
            f'{url.scheme}_proxy is not the address of an HTTP proxy; write it like "http://proxy:3128", '
            f"or add {url.hostname} to no_proxy"
        )
    return parts


def _is_direct(url: SplitResult, no_proxy: str) -> bool:
    """Whether the host is this machine, or is in `no_proxy` by its name, its address or its network."""
    if url.hostname == "localhost" or urllib.request.proxy_bypass(_host(url)):
        return True
    try:
        address = ipaddress.ip_address(url.hostname or "")
    except ValueError:
        return False
    for entry in no_proxy.split(","):
        with contextlib.suppress(ValueError):  # a name
            if address in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return address.is_loopback or address.is_unspecified


def _split(url: str) -> SplitResult | None:
    """Returns a URL's parts, or None if it has no valid host and port."""
    try:
        parts = urlsplit(url)
        return parts if parts.hostname and parts.port != 0 else None
    except ValueError:
        return None


def _host(url: SplitResult) -> str:
    """Returns the host with its port, and without the login."""
    return url.netloc.rpartition("@")[2]


def _secrets(url: SplitResult) -> set[str]:
    """Returns the password and the query, in each form in which a reply may quote them."""
    password = url.password or ""
    found = {url.query, password, unquote(password)}
    found.update(value for _, value in parse_qsl(url.query))
    if url.username:
        found.add(b64encode(unquote(f"{url.username}:{password}").encode()).decode())
    return found


def _retry_after(headers: Mapping[str, str]) -> float:
    """Returns the seconds that Retry-After asks for, or 0. A date is read by the service's own clock."""
    value = headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(value))
    then = _timestamp(value)
    now = _timestamp(headers.get("Date", "")) or time.time()
    return max(0.0, then - now) if then else 0.0


def _timestamp(date: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        if fields := parsedate_tz(date):
            return mktime_tz(fields)
    return None


async def _wait_until(moment: float) -> None:
    """Sleeps, and keeps telling the runner that the run is not stuck."""
    while (left := moment - time.monotonic()) > 0:
        progress()
        await asyncio.sleep(min(left, TICK))
