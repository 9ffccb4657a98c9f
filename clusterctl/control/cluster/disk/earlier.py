"""Decides which of a run's histories `rm` deletes.

A history is one folder or backup of a run. A run has several histories if it was resumed on another head.
Later or finished work is never deleted as a side effect of deleting another history.
"""

from clusterctl.control import console
from clusterctl.control.runs.histories import HistoryScan, unreachable_error
from clusterctl.errors import BadInput
from clusterctl.node.runs.histories import BACKUP, History
from clusterctl.node.runs.history_order import Position


def folders_to_delete(
    scan: HistoryScan, names: list[str], checkpoints: bool, force: bool
) -> dict[str, list[History]]:
    """Returns the run folders that `rm` must delete for each name, which is a run's ID or ID@NODE.

    The latest history of a run is left out if it is on the head, since the caller deletes that folder
    separately.
    """
    known = scan.names()
    named = {name: known[name] for name in names if name in known}
    for name, history in named.items():
        if history["node"] in scan.unreachable:
            raise unreachable_error(history, scan.unreachable[history["node"]])
        if checkpoints and history["kind"] == BACKUP:
            raise BadInput(f"the latest history of {name} is a backup; to delete it, leave out --checkpoints")
    if checkpoints:
        return {name: [] for name in names}

    # A name of the form ID@NODE stands for a single history, and a plain ID for the whole run.
    singles = {name: history for name, history in named.items() if history["run"] != name}
    folders = {}
    for name in names:
        if name in singles:
            folders[name] = [singles[name]]
        else:
            folders[name] = _of_run(scan, name, list(singles.values()), force)
    return folders


def _of_run(scan: HistoryScan, name: str, singles: list[History], force: bool) -> list[History]:
    """Returns the folders to delete for a whole run, or raises an error if deleting them is not safe.

    `singles` are the histories that the user has also named individually, as ID@NODE.
    """
    histories = scan.runs.get(name, [])
    if histories and histories[0] in singles:
        raise BadInput(f"{scan.name_of(histories[0])} is the latest history of {name}; name only one of them")

    found = [history for history in histories if history not in singles]
    folders = [history for history in found if history["kind"] != BACKUP]
    running = [history for history in folders if history["running"]]
    if running:
        other = scan.name_of(running[0])
        raise BadInput(f"{other} is still running; stop it first with `clusterctl stop {other}`")
    if not force:
        mistakable = _mistakable(scan, found)
        if mistakable:
            raise BadInput(_choices(scan, found, mistakable))

    to_delete = []
    for history in folders:
        if history["node"] in scan.unreachable:
            console.warn(
                f"{scan.name_of(history)} is not deleted, since its node cannot be reached. "
                f"It will be listed as {name} once the node is back"
            )
        is_latest_on_head = history is found[0] and scan.is_head_folder(history)
        if history["node"] in scan.hosts and not is_latest_on_head:
            to_delete.append(history)
    return to_delete


def _mistakable(scan: HistoryScan, found: list[History]) -> History | None:
    """Returns an earlier history of a run that makes deleting the whole run ambiguous, or None.

    That is a folder on the head, which the user may mistake for the latest, or a folder with a finished
    result of its own.
    """
    for history in found[1:]:
        position = Position._make(history["position"])
        latest = Position._make(found[0]["position"])
        has_result = position.finished and position._replace(attempt=latest.attempt) != latest
        if history["kind"] != BACKUP and (scan.is_head_folder(history) or has_result):
            return history
    return None


def _choices(scan: HistoryScan, found: list[History], earlier: History) -> str:
    """Returns the message which explains that a run has several histories, and how to delete one or all."""
    latest = found[0]
    name = scan.name_of(earlier)
    what = "a backup" if latest["kind"] == BACKUP else latest["state"]["status"]
    return (
        f"{latest['run']} has more than one history, so nothing was deleted. The latest is on "
        f"{latest['node']}, and is {what}; {name} is an earlier one, and is {earlier['state']['status']}. "
        f"Delete that alone with `clusterctl rm {name}`, or add --force to delete all"
    )
