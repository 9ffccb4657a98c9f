"""Reads the run folders on the head, over SSH or, where there is none, through Ray."""

import json
import secrets
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Protocol

from clusterctl.common.runfolder import protocol
from clusterctl.control.ray import job_package, temp_space
from clusterctl.control.ray.ray_api import RayApi
from clusterctl.control.ssh.host import CALL_SECONDS, Host, P, R, by_name, wire_name
from clusterctl.errors import Error
from clusterctl.node.files import file_io
from clusterctl.node.runs import accounts
from clusterctl.runner import file_request

HELPER = "clusterctl_helper"  # in the metadata of the short Ray jobs that a RayStore submits


class Store(Protocol):
    """A path is counted from the folder of runs that holds its run. The path "" stands for all runs."""

    root: str  # the folder of this account's new runs

    def folder_of(self, run_id: str) -> str:
        """Returns the folder of runs that holds this run, or will hold it."""
        return self.root

    def path(self, name: str) -> str:
        """Returns where a run, or a file such as "ID/log.txt", lies on the head."""
        return f"{self.folder_of(name.partition('/')[0])}/{name}"

    def read(self, path: str, offset: int = 0) -> Iterator[bytes]:
        """Yields a file from `offset` on, or nothing if it is missing."""

    def call(self, function: str, path: str, **args: Any) -> Any:
        """The untyped form of `remote`, which takes the function's `wire_name`."""

    def remote(self, function: Callable[P, R], wait: float = CALL_SECONDS) -> Callable[P, R]:
        """`function` of clusterctl.node, to be called on the head: `store.remote(files.tree)(run_id)`.

        Its first parameter must be `path`.
        """
        name = wire_name(function)
        return lambda *args, **named: self.call(name, wait=wait, **by_name(function, args, named))


class _HeadStore(Store):
    """`common` is the inventory's `runs_dir`, and `shared` says that it is in `storage`."""

    def __init__(self, common: str, shared: bool) -> None:
        self._common = common
        self._shared = shared
        self._known: accounts.Places | None = None

    @cached_property
    def root(self) -> str:  # type: ignore[override]
        return self._places()["own"] if self._shared else self._common

    def folder_of(self, run_id: str) -> str:
        return accounts.folder_for(self._places(), run_id)

    def _places(self) -> accounts.Places:
        raise NotImplementedError


class SshStore(_HeadStore):
    def __init__(self, host: Host, common: str, shared: bool = False) -> None:
        super().__init__(common, shared)
        self.host = host

    def host_of(self, path: str) -> Host:
        """Returns the node on which `path` lies."""
        return self.host

    def read(self, path: str, offset: int = 0) -> Iterator[bytes]:
        return self.host_of(path).remote(file_io.read)(self.path(path), offset)

    def call(self, function: str, path: str, **args: Any) -> Any:
        if not path:  # a new listing may name runs whose place is not known yet
            self._known = None
        place = self.path(path) if path else self._common
        return self.host_of(path).call(function, path=place, **args)

    def _places(self) -> accounts.Places:
        self._known = self._known or self.host.remote(accounts.places)(self._common, self._shared)
        return self._known


class RayStore(_HeadStore):
    """Calls are small jobs on the head. Files come through Ray's log API, by links in its log folder."""

    def __init__(self, api: RayApi, common: str, shared: bool = False) -> None:
        super().__init__(common, shared)
        self.api = api
        self._links: dict[str, str] = {}  # by the folder of runs

    def read(self, path: str, offset: int = 0) -> Iterator[bytes]:
        folder = self.folder_of(path.partition("/")[0])
        for piece in self.api.log_file(self._head, f"{self._links[folder]}/{path}"):
            if offset < len(piece):  # the API has no ranges
                yield piece[offset:]
            offset = max(0, offset - len(piece))

    def call(self, function: str, path: str, wait: float = 120, **args: Any) -> Any:
        request = {"common": self._common, "shared": self._shared}
        request |= {"function": function, "path": path, "args": args}
        program = f"{file_request.__name__} {protocol.encode(request)}"
        reply = self.ask(program, file_request.REPLY, f"reach the run folders in {self._common}", wait)
        self._known, self._links = reply["places"], reply["links"]
        if "error" in reply:
            raise Error(reply["error"])
        return reply["result"]

    def _places(self) -> accounts.Places:
        if not self._known:
            self.remote(file_io.tree)(".none")  # every reply has them
        assert self._known
        return self._known

    def ask(self, module: str, mark: str, purpose: str, wait: float = 120) -> Any:
        """Run a module of ours on the head, and return the JSON that it prints after `mark`."""
        submission = f"clusterctl-helper-{secrets.token_hex(6)}"
        job = {"entrypoint": f"{protocol.BOOT} -m {module}", "runtime_env": {"working_dir": self._package}}
        self.api.submit({**job, "submission_id": submission, "metadata": {HELPER: "1"}})
        deadline = time.monotonic() + wait
        while self.api.is_live(submission):
            if time.monotonic() > deadline:
                self.api.stop(submission)
                raise Error(f"Ray did not run a small job on its head in {wait:.0f} s; look at its dashboard")
            time.sleep(0.1)
        log = self.api.job_log(submission)
        self.api.forget(submission)
        if mark not in log:
            cause = "\n".join(temp_space.full_nodes(self.api)) or log[-1000:]
            raise Error(f"cannot {purpose} on the head:\n{cause}")
        return json.loads(log.partition(mark)[2].splitlines()[0])

    @cached_property
    def _package(self) -> str:
        return self.api.upload(job_package.archive(job_package.our_code()))

    @cached_property
    def _head(self) -> str:
        return next(node.id for node in self.api.nodes() if node.head and node.alive)


class DamagedFile(Error):
    """A JSON file of a run folder does not hold what clusterctl wrote there."""


def read_json(store: Store, path: str, newest: int = protocol.FORMAT) -> dict[str, Any]:
    """`newest` is the latest format of this file that is known here."""
    try:
        document = json.loads(b"".join(store.read(path)) or "{}")
    except (ValueError, RecursionError):
        raise DamagedFile(f"{store.path(path)} is damaged: it is not JSON") from None
    if not isinstance(document, dict) or not isinstance(document.get("format", 1), int):
        raise DamagedFile(f"{store.path(path)} is damaged: it is not what clusterctl wrote there")
    if document.get("format", protocol.FORMAT) > newest:
        raise Error(f"{store.path(path)} was written by a newer clusterctl; upgrade this one")
    return document
