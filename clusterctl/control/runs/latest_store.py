"""Reads each run from its latest version, which may be a backup or a run folder on a former head."""

from typing import Any

from clusterctl.control.runs.histories import Histories, unreachable_error
from clusterctl.control.runs.store import SshStore
from clusterctl.control.ssh.host import Host, wire_name
from clusterctl.errors import Error
from clusterctl.node.files import listing
from clusterctl.node.runs import histories, run_state
from clusterctl.node.runs.histories import BACKUP, History


class LatestStore(SshStore):
    """An SSH store that reads a run from another node if that node has a later version than the head."""

    def __init__(self, host: Host, root: str, all_histories: Histories) -> None:
        super().__init__(host, root)
        self._histories = all_histories

    def path(self, name: str) -> str:
        history = self._history(name)
        if not history:
            return super().path(name)
        _, slash, within_run = name.partition("/")
        return f"{history['path']}{slash}{within_run}"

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
            list_backup = self.host_of(path).remote(histories.backup_entries)
            within_run = path.partition("/")[2]
            return list_backup(history["path"], within_run, args.get("only", ()))
        return super().call(function, path, **args)

    def _history(self, path: str) -> History | None:
        """Returns the history in which to read `path`, or None to read it in the head's run folders."""
        if not path:
            return None
        run_id = path.partition("/")[0]
        return self._histories.named(run_id)
