"""A client for Ray's REST APIs for jobs and for the state of the cluster."""

import contextlib
import hashlib
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypedDict
from urllib.parse import quote, urlencode

from clusterctl.common.config.inventory import NODE_LABEL
from clusterctl.control.ssh.http import Address
from clusterctl.errors import Error

# The filters that leave out what has ended. Ray applies only a "=" filter before it truncates a list.
_LIVE = {"actors": ("=", "ALIVE"), "placement_groups": ("!=", "REMOVED")}


class Denied(Error):
    """The error for a request whose authentication token Ray has refused."""


@dataclass(frozen=True)
class RayNode:
    """One entry in Ray's list of nodes. A machine gets a new entry each time that Ray starts there."""

    id: str
    name: str
    ip: str
    alive: bool
    head: bool
    started: int
    resources: dict[str, float]
    labels: dict[str, str]


class RayJob(TypedDict):
    """The keys that we read of a job in Ray's Jobs API. Times are in milliseconds."""

    submission_id: str  # None for a driver that connected without the Jobs API
    status: str
    message: str
    start_time: int
    end_time: int | None
    metadata: dict[str, str]


@dataclass
class RayApi:
    """A client for the REST API of one Ray cluster's head."""

    address: Address
    token: str | None = field(default=None, repr=False)

    def wants_token(self) -> bool:
        """True if the Ray cluster requires an authentication token.

        The question is sent without a token, since a cluster without authentication refuses requests that
        carry a token.
        """
        status, body = self.address.request("GET", "/api/authentication_mode", {}, seconds=10)
        text = b"".join(body)
        return status == 200 and b'"authentication_mode"' in text and b"disabled" not in text

    def nodes(self) -> list[RayNode]:
        """Returns Ray's list of nodes, oldest first.

        A restarted node's old entry stays in the list, and is shown as alive for some seconds.
        """
        found = [
            RayNode(
                id=row["node_id"],
                name=(row.get("labels") or {}).get(NODE_LABEL, row["node_ip"]),
                ip=row["node_ip"],
                alive=row["state"] == "ALIVE",
                head=row["is_head_node"],
                started=row.get("start_time_ms") or 0,
                resources=row["resources_total"],
                labels=row.get("labels") or {},
            )
            for row in self.state("nodes")
        ]
        return sorted(found, key=lambda node: node.started)

    def state(self, kind: str) -> list[dict[str, Any]]:
        """Lists Ray's objects of one kind, such as "nodes" or "actors".

        Ended actors and placement groups, which Ray keeps too, are left out. Ray truncates each list at
        10,000 entries.
        """
        query = {"detail": "1", "limit": "10000"}
        if kind in _LIVE:
            predicate, value = _LIVE[kind]
            query |= {"filter_keys": "state", "filter_predicates": predicate, "filter_values": value}
        return self._json("GET", f"/api/v0/{kind}?{urlencode(query)}")["data"]["result"]["result"]

    def node_summaries(self) -> list[dict[str, Any]]:
        """Returns the dashboard's measurements of each node, such as its CPU, memory and disk usage."""
        return self._json("GET", "/nodes?view=summary")["data"]["summary"]

    def jobs(self) -> list[RayJob]:
        return [job for job in map(_unless_deleted, self._json("GET", "/api/jobs/")) if job]

    def job(self, submission: str) -> RayJob | None:
        return _unless_deleted(self._json("GET", f"/api/jobs/{quote(submission)}", missing_ok=True))

    def is_live(self, submission: str) -> bool:
        """True if Ray lists the job with this submission ID as pending or running."""
        job = self.job(submission)
        return job is not None and job["status"] in ("PENDING", "RUNNING")

    def job_log(self, submission: str) -> str:
        return self._json("GET", f"/api/jobs/{quote(submission)}/logs")["logs"]

    def stop(self, submission: str) -> None:
        self._json("POST", f"/api/jobs/{quote(submission)}/stop")

    def forget(self, submission: str) -> None:
        """Deletes an ended job from Ray's list of jobs."""
        self._json("DELETE", f"/api/jobs/{quote(submission)}")

    def upload(self, package: bytes, name: str | None = None) -> str:
        """Uploads a zip archive unless Ray already has it, and returns the archive's URI.

        Asking for an existing archive also pins it in Ray's store.
        """
        name = name or f"_ray_pkg_{hashlib.sha256(package).hexdigest()[:24]}.zip"
        if self._request("GET", f"/api/packages/gcs/{name}", missing_ok=True) is None:
            self._request("PUT", f"/api/packages/gcs/{name}", package)
        return f"gcs://{name}"

    def submit(self, request: dict[str, Any]) -> None:
        """Submits a job. Ray refuses a known ID, so a retry after a lost reply cannot make two jobs."""
        data = json.dumps(request).encode()
        for tries_left in (2, 1, 0):
            try:
                self._request("POST", "/api/jobs/", data)
                return
            except Error:
                time.sleep(1)
                with contextlib.suppress(Error):
                    if self.job(request["submission_id"]):
                        return
                if not tries_left:
                    raise

    def log_file(self, node: str, name: str) -> Iterator[bytes]:
        """Yields the content of a file below a node's Ray log folder, or nothing if the file is missing."""
        query = urlencode({"node_id": node, "filename": name, "lines": -1, "timeout": 86400})
        status, body = self.address.request("GET", f"/api/v0/logs/file?{query}", self._headers)
        if status == 200:
            yield from body
            return

        text = b"".join(body)
        is_missing = b"not found" in text.lower() or b"not find" in text
        if not is_missing:
            raise self._http_error(status, text)

    @property
    def _headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}

    def _request(self, method: str, path: str, data: bytes = b"", missing_ok: bool = False) -> bytes | None:
        """Sends a request to Ray, and returns the reply's body. With `missing_ok`, a 404 gives None."""
        status, pieces = self.address.request(method, path, self._headers, data)
        body = b"".join(pieces)
        if status == 404 and missing_ok:
            return None
        if status != 200:
            raise self._http_error(status, body)
        return body

    def _json(self, method: str, path: str, missing_ok: bool = False) -> Any:
        body = self._request(method, path, missing_ok=missing_ok)
        with contextlib.suppress(ValueError):
            return None if body is None else json.loads(body)
        raise Error(f"{self.address.url} is not Ray's dashboard; check the address and its port")

    def _http_error(self, status: int, body: bytes) -> Error:
        if status in (401, 403):
            return Denied(f"Ray at {self.address.url} refused the token; check cluster.token_file")
        last = body.decode(errors="replace").strip().splitlines()[-1:]
        return Error(f"{self.address.url} answered {status}: {''.join(last)[:400]}")


def _unless_deleted(job: RayJob | None) -> RayJob | None:
    """Returns the job with its metadata as a dict, or None if the job is missing or was deleted.

    For a job that was deleted just after it ended, Ray goes on listing a stub with no start time.
    """
    if not job or not job["start_time"]:
        return None
    return job | {"metadata": job["metadata"] or {}}
