"""Ray's Jobs and state REST APIs."""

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

_LIVE = {"actors": ("=", "ALIVE"), "placement_groups": ("!=", "REMOVED")}  # only "=" acts before the cut


class Denied(Error):
    """Ray has refused the token."""


@dataclass(frozen=True)
class RayNode:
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
    address: Address
    token: str | None = field(default=None, repr=False)

    def wants_token(self) -> bool:
        """Asks without a token, since a cluster without authentication refuses requests that carry one."""
        status, body = self.address.request("GET", "/api/authentication_mode", {}, seconds=10)
        text = b"".join(body)
        return status == 200 and b'"authentication_mode"' in text and b"disabled" not in text

    def nodes(self) -> list[RayNode]:
        """Returns the nodes, oldest first. A restarted node's old entry stays, for some seconds as alive."""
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
        """Lists what exists now. Ray keeps ended actors and groups too, and cuts each list at 10,000."""
        query = {"detail": "1", "limit": "10000"}
        if kind in _LIVE:
            query |= {
                "filter_keys": "state",
                "filter_predicates": _LIVE[kind][0],
                "filter_values": _LIVE[kind][1],
            }
        return self._json("GET", f"/api/v0/{kind}?{urlencode(query)}")["data"]["result"]["result"]

    def node_summaries(self) -> list[dict[str, Any]]:
        return self._json("GET", "/nodes?view=summary")["data"]["summary"]

    def jobs(self) -> list[RayJob]:
        return [job for job in map(_unless_deleted, self._json("GET", "/api/jobs/")) if job]

    def job(self, submission: str) -> RayJob | None:
        return _unless_deleted(self._json("GET", f"/api/jobs/{quote(submission)}", missing_ok=True))

    def is_live(self, submission: str) -> bool:
        job = self.job(submission)
        return job is not None and job["status"] in ("PENDING", "RUNNING")

    def job_log(self, submission: str) -> str:
        return self._json("GET", f"/api/jobs/{quote(submission)}/logs")["logs"]

    def stop(self, submission: str) -> None:
        self._json("POST", f"/api/jobs/{quote(submission)}/stop")

    def forget(self, submission: str) -> None:
        self._json("DELETE", f"/api/jobs/{quote(submission)}")

    def upload(self, package: bytes, name: str | None = None) -> str:
        """Sends a zip unless Ray has it, and returns its URI. The check also pins it in Ray's store."""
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
        """Yields a file below a node's log folder, or nothing if it is missing."""
        query = urlencode({"node_id": node, "filename": name, "lines": -1, "timeout": 86400})
        status, body = self.address.request("GET", f"/api/v0/logs/file?{query}", self._headers)
        if status == 200:
            yield from body
        elif b"not found" not in (text := b"".join(body)).lower() and b"not find" not in text:
            raise self._refusal(status, text)

    @property
    def _headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}

    def _request(self, method: str, path: str, data: bytes = b"", missing_ok: bool = False) -> bytes | None:
        status, pieces = self.address.request(method, path, self._headers, data)
        body = b"".join(pieces)
        if status == 404 and missing_ok:
            return None
        if status != 200:
            raise self._refusal(status, body)
        return body

    def _json(self, method: str, path: str, missing_ok: bool = False) -> Any:
        body = self._request(method, path, missing_ok=missing_ok)
        with contextlib.suppress(ValueError):
            return None if body is None else json.loads(body)
        raise Error(f"{self.address.url} is not Ray's dashboard; check the address and its port")

    def _refusal(self, status: int, body: bytes) -> Error:
        if status in (401, 403):
            return Denied(f"Ray at {self.address.url} refused the token; check cluster.token_file")
        last = body.decode(errors="replace").strip().splitlines()[-1:]
        return Error(f"{self.address.url} answered {status}: {''.join(last)[:400]}")


def _unless_deleted(job: RayJob | None) -> RayJob | None:
    """Drops the stub, with no start time, that Ray lists for a job deleted just after it ended."""
    return job | {"metadata": job["metadata"] or {}} if job and job["start_time"] else None
