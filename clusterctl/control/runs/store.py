"""Reads the run folders on the head, over SSH or, if there is no SSH, through Ray."""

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

HELPER = "clusterctl_helper"  # a key in the metadata of the short Ray jobs that a RayStore submits


class Store(Protocol):
    """Reads files in the run folders on the head, and calls functions on them there.

    A path starts with a run's ID, as in "ID/log.txt". The empty path stands for all runs.
    """

    root: str  # the folder in which this account's new runs are made

    def folder_of(self, run_id: str) -> str:
        """Returns the parent folder of this run's folder, even if the run has no folder yet."""
        return self.root

    def path(self, name: str) -> str:
        """Returns the full path on the head of a run's folder, or of a file such as "ID/log.txt"."""
        run_id = name.partition("/")[0]
        return f"{self.folder_of(run_id)}/{name}"

    def read(self, path: str, offset: int = 0) -> Iterator[bytes]:
        """Yields a file's bytes in pieces, starting at `offset`. Yields nothing if the file is missing."""

    def call(self, function: str, path: str, **args: Any) -> Any:
        """Calls a function of clusterctl.node on the head by its `wire_name`. `remote` is the typed form."""

    def remote(self, function: Callable[P, R], wait: float = CALL_SECONDS) -> Callable[P, R]:
        """Wraps a function of clusterctl.node so that calling it runs it on the head.

        An example is `store.remote(file_io.tree)(run_id)`. The function's first parameter must be `path`.
        """
        name = wire_name(function)
        return lambda *args, **named: self.call(name, wait=wait, **by_name(function, args, named))


class _HeadStore(Store):
    """The base of both stores. It works out which account's folder on the head holds each run.

    `common` is the inventory's `runs_dir`, and `shared` is True if that folder is in the shared `storage`.
    """

    def __init__(self, common: str, shared: bool) -> None:
        self._common = common
        self._shared = shared
        self._cached_places: accounts.Places | None = None

    @cached_property
    def root(self) -> str:  # type: ignore[override]
        return self._places()["own"] if self._shared else self._common

    def folder_of(self, run_id: str) -> str:
        return accounts.folder_for(self._places(), run_id)

    def _places(self) -> accounts.Places:
        """Returns the accounts' folders of runs on the head, and which runs are in which folder."""
        raise NotImplementedError


class SshStore(_HeadStore):
    """Reaches the run folders on the head over SSH."""

    def __init__(self, host: Host, common: str, shared: bool = False) -> None:
        super().__init__(common, shared)
        self.host = host

    def host_of(self, path: str) -> Host:
        """Returns the node that stores `path`."""
        return self.host

    def read(self, path: str, offset: int = 0) -> Iterator[bytes]:
        return self.host_of(path).remote(file_io.read)(self.path(path), offset)

    def call(self, function: str, path: str, **args: Any) -> Any:
        if not path:  # a new listing may name runs whose folder is not known yet
            self._cached_places = None
        full_path = self.path(path) if path else self._common
        return self.host_of(path).call(function, path=full_path, **args)

    def _places(self) -> accounts.Places:
        if not self._cached_places:
            self._cached_places = self.host.remote(accounts.places)(self._common, self._shared)
        return self._cached_places


class RayStore(_HeadStore):
    """Reaches the run folders on the head through Ray, for a cluster without SSH.

    Each call is a short Ray job on the head. Files are read with Ray's log API, through symbolic links that
    these jobs put in Ray's log folder.
    """

    def __init__(self, api: RayApi, common: str, shared: bool = False) -> None:
        super().__init__(common, shared)
        self.api = api
        self._links: dict[str, str] = {}  # for each folder of runs, its link in Ray's log folder

    def read(self, path: str, offset: int = 0) -> Iterator[bytes]:
        folder = self.folder_of(path.partition("/")[0])
        for piece in self.api.log_file(self._head, f"{self._links[folder]}/{path}"):
            if offset < len(piece):  # the API cannot start at an offset
                yield piece[offset:]
            offset = max(0, offset - len(piece))

    def call(self, function: str, path: str, wait: float = 120, **args: Any) -> Any:
        request = {"common": self._common, "shared": self._shared}
        request |= {"function": function, "path": path, "args": args}
        program = f"{file_request.__name__} {protocol.encode(request)}"
        reply = self.ask(program, file_request.REPLY, f"reach the run folders in {self._common}", wait)

        self._cached_places = reply["places"]
        self._links = reply["links"]
        if "error" in reply:
            raise Error(reply["error"])
        return reply["result"]

    def _places(self) -> accounts.Places:
        if not self._cached_places:
            self.remote(file_io.tree)(".none")  # any call will do, since every reply has the places
        assert self._cached_places
        return self._cached_places

    def ask(self, module: str, mark: str, purpose: str, wait: float = 120) -> Any:
        """Runs a clusterctl module as a Ray job on the head. Returns the JSON that it prints after `mark`.

        `module` may be followed by arguments. `purpose` completes the error message "cannot ... on the head".
        """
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
        """The address of clusterctl's own code, which is uploaded to Ray on first use."""
        return self.api.upload(job_package.archive(job_package.our_code()))

    @cached_property
    def _head(self) -> str:
        """Ray's node ID for the head."""
        return next(node.id for node in self.api.nodes() if node.head and node.alive)


class DamagedFile(Error):
    """A JSON file of a run folder does not hold what clusterctl wrote there."""


def read_json(store: Store, path: str, newest: int = protocol.FORMAT) -> dict[str, Any]:
    """Returns the contents of a JSON file in a run folder, or {} if the file is missing.

    Raises an error if the file is damaged, or if its format number is higher than `newest`.
    """
    try:
        document = json.loads(b"".join(store.read(path)) or "{}")
    except (ValueError, RecursionError):
        raise DamagedFile(f"{store.path(path)} is damaged: it is not JSON") from None

    if not isinstance(document, dict) or not isinstance(document.get("format", 1), int):
        raise DamagedFile(f"{store.path(path)} is damaged: it is not what clusterctl wrote there")
    if document.get("format", protocol.FORMAT) > newest:
        raise Error(f"{store.path(path)} was written by a newer clusterctl; upgrade this one")
    return document
