"""Finds the run that the user means by an ID, the start of an ID, a job's name or `last`."""

from clusterctl.common.config.owner import current_owner
from clusterctl.control.runs import runs
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.target import Target
from clusterctl.errors import BadInput

IDS_SHOWN = 8  # in the error for a text that matches several runs


class NoSuchRun(BadInput):
    """No run has the ID or the name that the user gave."""


def find(target: Target, text: str) -> Run:
    """Returns the one run that `text` names.

    `text` is a run's ID, the start of an ID, or ID@NODE. It can also be a job's name or `last`, which mean
    the latest such run of the current user.
    """
    if target.histories and "@" in text:
        history = target.histories.named(text)
        if history:
            return runs.from_state(text, history["state"])

    try:
        return _match(target, runs.list_runs(target), text)
    except NoSuchRun:
        if not target.histories:
            raise

    # The head may have lost the run's folder since the nodes were last asked for their backups.
    target.histories.scan()
    return _match(target, runs.list_runs(target), text)


def find_all(target: Target, text: str) -> list[Run]:
    """Returns the run that `text` names, or all runs of the sweep that it names.

    A sweep is named by its ID, or by the name of a job whose latest run is part of that sweep.
    """
    if "@" in text:
        return [find(target, text)]

    listed = runs.list_runs(target)
    members = [run for run in listed if run.sweep == text]
    if members:
        return members

    run = _match(target, listed, text)
    if run.sweep and text == run.name:
        return [other for other in listed if other.sweep == run.sweep and other.name == text and other.mine]
    return [run]


def _match(target: Target, listed: list[Run], text: str) -> Run:
    """Picks the run that `text` names from a list, and raises an error unless there is exactly one."""
    members = [run.id for run in listed if run.sweep == text]
    if members:
        raise BadInput(f"{text} is a sweep; name one of its runs: {', '.join(members)}")

    in_this_cluster = [run for run in listed if run.name and run.cluster in (None, target.cluster)]
    by_name = [run for run in in_this_cluster if text == run.name or (text == "last" and not run.is_shell)]

    exact = [run for run in listed if run.id == text]
    if not exact:
        exact = [run for run in by_name if run.mine]
    if exact:
        return exact[-1]

    by_prefix = []
    if text and not by_name:
        by_prefix = [run for run in listed if run.id.startswith(text)]

    # An ID starts with the job's name. A prefix that ends within the name matches only the user's own runs.
    matches = [run for run in by_prefix if run.mine or not f"{run.name}-".startswith(text)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        ids = ", ".join(run.id for run in matches[-IDS_SHOWN:])
        raise BadInput(f"{text!r} could be any of {ids}; give more of the ID")

    of_other_users = by_name or by_prefix
    if of_other_users:
        latest = of_other_users[-1]
        raise BadInput(
            f"{text!r} matches only your own runs, and {current_owner()} has no such run; "
            f"to use {latest.owner}'s run, give its ID: {latest.id}"
        )
    raise NoSuchRun(f"there is no run {text!r}; `clusterctl jobs` lists them")


def check_owner(chosen: list[Run], action: str, force: bool) -> None:
    """Raises an error if any of the runs belongs to another user, unless `force` is set."""
    for run in chosen:
        if not (run.mine or force):
            raise BadInput(
                f"{run.id} belongs to {run.owner}, and you are {current_owner()}; to {action} it, add --force"
            )
