"""Run folders, reached over SSH or, where there is none, through Ray."""

import json
import secrets
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Protocol

from clusterctl.errors import Error
from clusterctl.jobs import pack
from clusterctl.jobs.api import RayApi
from clusterctl.remote.host import Host
from clusterctl.runner import errand, protocol

HELPER = "clusterctl_helper"  # in the metadata of the Ray jobs that run errands


class Store(Protocol):
    root: str

    def read(self, path: str, offset: int = 0) -> Iterator[bytes]:
        """A file below the root, from `offset` on; nothing if it is not there."""

    def call(self, function: str, path: str, **args: Any) -> Any:
        """A function of node/files.py, such as `tree` or `delete`, on a path below the root."""


class SshStore:
    def __init__(self, host: Host, root: str) -> None:
        self.host, self.root = host, root

    def read(self, path: str, offset: int = 0) -> Iterator[bytes]:
        return self.host.stream("files.read", path=f"{self.root}/{path}", offset=offset)

    def call(self, function: str, path: str, **args: Any) -> Any:
        return self.host.call(f"files.{function}", path=f"{self.root}/{path}", **args)


class RayStore:
    """Calls are small jobs on the head. Files come through Ray's log API, by a link in its log folder."""

    def __init__(self, api: RayApi, root: str) -> None:
        self.api, self.root = api, root
        self._link = ""

    def read(self, path: str, offset: int = 0) -> Iterator[bytes]:
        if not self._link:
            self.call("tree", ".none")
        for piece in self.api.log_file(self._head, f"{self._link}/{path}"):
            if offset < len(piece):  # the API has no ranges
                yield piece[offset:]
            offset = max(0, offset - len(piece))

    def call(self, function: str, path: str, wait: float = 120, **args: Any) -> Any:
        request = protocol.encode({"root": self.root, "function": function, "path": path, "args": args})
        purpose = f"reach the run folders in {self.root}"
        reply = self.ask(f"{errand.__name__} {request}", errand.REPLY, purpose, wait)
        self._link = reply["link"]
        return reply["result"]

    def ask(self, module: str, mark: str, purpose: str, wait: float = 120) -> Any:
        """Run a module of ours on the head, and return the JSON that it prints after `mark`."""
        submission = f"clusterctl-helper-{secrets.token_hex(6)}"
        self.api.submit(
            {
                "entrypoint": f"{protocol.BOOT} -m {module}",
                "submission_id": submission,
                "runtime_env": {"working_dir": self._package},
                "metadata": {HELPER: "1"},
            }
        )
        deadline = time.monotonic() + wait
        while (self.api.job(submission) or {}).get("status") in protocol.LIVE:
            if time.monotonic() > deadline:
                self.api.stop(submission)
                raise Error(f"Ray did not run a small job on its head in {wait:.0f} s; look at its dashboard")
            time.sleep(0.1)
        log = self.api.job_log(submission)
        self.api.forget(submission)
        if mark not in log:
            raise Error(f"cannot {purpose} on the head:\n{log[-1000:]}")
        return json.loads(log.partition(mark)[2].splitlines()[0])

    @cached_property
    def _package(self) -> str:
        return self.api.upload(pack.archive(pack.our_code()))

    @cached_property
    def _head(self) -> str:
        return next(node.id for node in self.api.nodes() if node.head and node.alive)


def read_json(store: Store, path: str) -> dict[str, Any]:
    try:
        document = json.loads(b"".join(store.read(path)) or "{}")
    except ValueError:
        raise Error(f"{store.root}/{path} is damaged: it is not JSON") from None
    if document.get("format", protocol.FORMAT) > protocol.FORMAT:
        raise Error(f"{store.root}/{path} was written by a newer clusterctl; upgrade this one")
    return document


class Lines:
    """The whole lines that a growing file has gained since the last look."""

    def __init__(self, store: Store, path: str, offset: int = 0) -> None:
        self.store, self.path, self.offset = store, path, offset

    def new(self, to_end: bool = False) -> Iterator[str]:
        rest = b""
        for piece in self.store.read(self.path, self.offset):
            *lines, rest = (rest + piece).split(b"\n")
            for line in lines:
                self.offset += len(line) + 1
                yield line.decode(errors="replace")
        if to_end and rest:
            self.offset += len(rest)
            yield rest.decode(errors="replace")
