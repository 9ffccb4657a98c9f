"""Reads each run from its latest history, which a former head or a backup may hold."""

from typing import Any

from clusterctl.control.runs.histories import Histories, unreachable_error
from clusterctl.control.runs.store import SshStore
from clusterctl.control.ssh.host import Host, wire_name
from clusterctl.errors import Error
from clusterctl.node.files import listing
from clusterctl.node.runs import histories, run_state
from clusterctl.node.runs.histories import BACKUP, History


class LatestStore(SshStore):
    """The head's run folders, in which a run with a later history elsewhere is read from there."""

    def __init__(self, host: Host, root: str, found: Histories) -> None:
        super().__init__(host, root)
        self._histories = found

    def path(self, name: str) -> str:
        history = self._history(name)
        return "/".join([history["path"], *name.split("/")[1:]]) if history else super().path(name)

    def host_of(self, path: str) -> Host:
        history = self._history(path)
        if not history:
            return self.host
        try:
            return self._histories.host(history["node"])
        except Error as error:
            raise unreachable_error(history, error) from None

    def call(self, function: str, path: str, **args: Any) -> Any:
        history = self._history(path)
        if history and function == wire_name(run_state.look) and not history["running"]:
            return history["state"]
        if history and function == wire_name(listing.entries) and history["kind"] == BACKUP:
            entries = self.host_of(path).remote(histories.backup_entries)
            return entries(history["path"], path.partition("/")[2], args.get("only", ()))
        return super().call(function, path, **args)

    def _history(self, path: str) -> History | None:
        return self._histories.named(path.partition("/")[0]) if path else None
