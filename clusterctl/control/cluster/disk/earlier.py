"""Which of a run's histories `rm` deletes. Later or finished work never goes along with another history."""

from clusterctl.control import console
from clusterctl.control.runs.histories import HistoryScan, unreachable_error
from clusterctl.errors import BadInput
from clusterctl.node.runs.histories import BACKUP, History
from clusterctl.node.runs.history_order import Position


def doomed(scan: HistoryScan, names: list[str], checkpoints: bool, force: bool) -> dict[str, list[History]]:
    """Returns the folders that go with each ID or ID@NODE, other than a latest history on the head."""
    known = scan.names()
    named = {name: known[name] for name in names if name in known}
    for name, history in named.items():
        if history["node"] in scan.unreachable:
            raise unreachable_error(history, scan.unreachable[history["node"]])
        if checkpoints and history["kind"] == BACKUP:
            raise BadInput(f"the latest history of {name} is a backup; to delete it, leave out --checkpoints")
    if checkpoints:
        return {name: [] for name in names}
    singles = {name: history for name, history in named.items() if history["run"] != name}
    return {
        name: [singles[name]] if name in singles else _of_run(scan, name, [*singles.values()], force)
        for name in names
    }


def _of_run(scan: HistoryScan, name: str, singles: list[History], force: bool) -> list[History]:
    """`singles` are the folders that the user has named too."""
    histories = scan.runs.get(name, [])
    if histories and histories[0] in singles:
        raise BadInput(f"{scan.name_of(histories[0])} is the latest history of {name}; name only one of them")
    found = [one for one in histories if one not in singles]
    folders = [one for one in found if one["kind"] != BACKUP]
    running = [one for one in folders if one["running"]]
    if running:
        other = scan.name_of(running[0])
        raise BadInput(f"{other} is still running; stop it first with `clusterctl stop {other}`")
    if not force and (mistakable := _mistakable(scan, found)):
        raise BadInput(_choices(scan, found, mistakable))
    for one in folders:
        if one["node"] in scan.unreachable:
            console.warn(f"{scan.name_of(one)} stays, and is listed as {name} once its node is back")
    reachable = (one for one in folders if one["node"] in scan.hosts)
    return [one for one in reachable if not (one is found[0] and scan.is_head_folder(one))]


def _mistakable(scan: HistoryScan, found: list[History]) -> History | None:
    """Returns an earlier folder that the user may take for the run, or that has a result of its own."""
    for one in found[1:]:
        at = Position._make(one["position"])
        latest = Position._make(found[0]["position"])
        has_result = at.finished and at._replace(attempt=latest.attempt) != latest
        if one["kind"] != BACKUP and (scan.is_head_folder(one) or has_result):
            return one
    return None


def _choices(scan: HistoryScan, found: list[History], earlier: History) -> str:
    latest = found[0]
    name = scan.name_of(earlier)
    what = "a backup" if latest["kind"] == BACKUP else latest["state"]["status"]
    return (
        f"{latest['run']} has more than one history, so nothing was deleted. The latest is on "
        f"{latest['node']}, and is {what}; {name} is an earlier one, and is {earlier['state']['status']}. "
        f"Delete that alone with `clusterctl rm {name}`, or add --force to delete all"
    )
