"""Sends one request to a reward service, and classifies the ways in which that can fail."""

import contextlib
import json
import os
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from urllib.parse import urljoin, urlsplit

import aiohttp

from clusterctl.errors import BadInput
from clusterctl.rewards.base import Sample, brief
from clusterctl.rewards.service_urls import host_of, parts_of, proxy_for, secrets_of

TOKEN = "CLUSTERCTL_REWARD_TOKEN"  # if set, it is sent as a bearer token


class Failure(Exception):
    """A request gave no rewards. In this base class, no retry helps and no sample is at fault."""

    transient = False  # a retry may succeed
    by_sample = False  # one sample may be the cause

    def __init__(self, problem: str, fix: str = "", retry_after: float = 0.0) -> None:
        super().__init__(problem)
        self.fix = fix or "check the service, or raise reward.timeout or reward.retries"
        self.retry_after = retry_after  # the seconds that the service's Retry-After asks us to wait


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


class WrongRewardCount(Rejected):
    """The service answered with too few or too many rewards."""


class Service:
    """The client of a reward service. Its error messages hold none of the service's secrets."""

    def __init__(self, url: str, timeout: float) -> None:
        parts = parts_of(url)
        if not parts:
            raise BadInput('reward.url has no valid host and port; write it like "http://scorer:5000/score"')
        self.url = url
        self.timeout = timeout
        self.scored: Sample | None = None  # the latest sample that the service has scored
        # Messages name only the host, since the rest of the URL may hold a credential.
        self.subject = f"the reward service at {host_of(parts)}"

        token = "" if parts.username else os.environ.get(TOKEN, "").strip()  # a login in the URL wins
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

        secrets = {token, *secrets_of(parts)}
        self.proxy = proxy_for(parts)
        if self.proxy:
            self.subject += f" (through the proxy {host_of(self.proxy)})"
            secrets |= secrets_of(self.proxy)
        self.secrets = sorted(filter(None, secrets), key=len, reverse=True)  # one may contain another

    def connect(self) -> aiohttp.ClientSession:
        """Opens a session without `trust_env`, which would also send the logins of ~/.netrc."""
        return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=self.timeout), headers=self.headers)

    async def post(self, session: aiohttp.ClientSession, batch: list[Sample]) -> list[object]:
        """Returns the service's value for each sample, or raises a `Failure`."""
        body = {
            "prompts": [sample.prompt for sample in batch],
            "responses": [sample.response for sample in batch],
            "answers": [sample.answer for sample in batch],
        }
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
        """Returns a text from the service for a message: shortened, and with the secrets hidden."""
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return brief(text)

    def _values(self, text: str, count: int) -> list[object]:
        """Returns the `count` values in the body of a reply, or raises a `Failure`."""
        try:
            values = json.loads(text)["rewards"]
        except (ValueError, LookupError, TypeError, RecursionError):
            values = None
        if isinstance(values, list) and len(values) == count:
            return values
        kind = WrongRewardCount if isinstance(values, list) else Rejected
        raise kind(
            f"answered {self.shown(text)}",
            f'it must answer {{"rewards": [...]}} with a number for each of the {count} samples sent',
        )

    def _failure(self, status: int, headers: Mapping[str, str], text: str) -> Failure:
        """Returns the failure for an HTTP status of 300 or more."""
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
            target = parts_of(urljoin(self.url, location))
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
        return f"{target.scheme}://{host_of(target)}, with {path}"

    def _route_fix(self) -> str:
        """Returns the advice for a service that cannot be reached."""
        if self.proxy:
            return "check the proxy and its login, or add the service's host to no_proxy"
        return "check reward.url and the service, or raise reward.retries"


def _retry_after(headers: Mapping[str, str]) -> float:
    """Returns the seconds that Retry-After asks for, or 0. A date is read by the service's own clock."""
    value = headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(value))
    then = _timestamp(value)
    now = _timestamp(headers.get("Date", "")) or time.time()
    return max(0.0, then - now) if then else 0.0


def _timestamp(date: str) -> float | None:
    """Returns an HTTP date in seconds since the epoch, or None if it is no date."""
    with contextlib.suppress(ValueError, OverflowError):
        fields = parsedate_tz(date)
        if fields:
            return mktime_tz(fields)
    return None
