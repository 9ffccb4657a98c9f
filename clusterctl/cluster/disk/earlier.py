"""Which of a run's histories `rm` deletes. Later or finished work never goes along with another history."""

from clusterctl import console
from clusterctl.errors import BadInput
from clusterctl.node.histories import BACKUP, History
from clusterctl.node.run_order import Position
from clusterctl.runs.histories import Survey, out_of_reach


def doomed(survey: Survey, name: str, checkpoints: bool, force: bool) -> list[History]:
    """Returns the run folders that go with `name`, an ID or ID@NODE, and that the head's own `rm` misses."""
    named, found = survey.names().get(name), survey.runs.get(name, [])
    if named and named["node"] in survey.silent:
        raise out_of_reach(named, survey.silent[named["node"]])
    if named and named["run"] != name:
        return [] if checkpoints else [named]
    if checkpoints and named and named["kind"] == BACKUP:
        raise BadInput(f"the latest history of {name} is a backup; to delete it, leave out --checkpoints")
    folders = [one for one in found if one["kind"] != BACKUP]
    if checkpoints:
        return []
    if running := [one for one in folders[1:] if one["running"]]:
        other = survey.name_of(running[0])
        raise BadInput(f"{other} is still running; stop it first with `clusterctl stop {other}`")
    if not force and (mistakable := _mistakable(survey, found)):
        raise BadInput(_choices(survey, found, mistakable))
    for one in folders:
        if one["node"] in survey.silent:
            console.warn(f"{survey.name_of(one)} stays, and is listed as {name} once its node is back")
    return [one for one in folders if one["node"] in survey.hosts and (named or not survey.is_home(one))]


def _mistakable(survey: Survey, found: list[History]) -> History | None:
    """Returns an earlier folder that the user may take for the run, or that has a result of its own."""
    for one in found[1:]:
        at, latest = Position._make(one["position"]), Position._make(found[0]["position"])
        has_result = at.finished and at._replace(attempt=latest.attempt) != latest
        if one["kind"] != BACKUP and (survey.is_home(one) or has_result):
            return one
    return None


def _choices(survey: Survey, found: list[History], earlier: History) -> str:
    latest, name = found[0], survey.name_of(earlier)
    what = "a backup" if latest["kind"] == BACKUP else latest["state"]["status"]
    return (
        f"{latest['run']} has more than one history, so nothing was deleted. The latest is on "
        f"{latest['node']}, and is {what}; {name} is an earlier one, and is {earlier['state']['status']}. "
        f"Delete that alone with `clusterctl rm {name}`, or add --force to delete all"
    )
