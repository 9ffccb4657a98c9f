"""A run's state machine. The runner, the supervisor and every verb read and change a state only through it.

    begin or resume --> PENDING --> QUEUED <--> RUNNING --end--> SUCCEEDED, FAILED or STOPPED

PENDING, QUEUED and RUNNING are the live statuses. The runner holds the run folder's lock while it lives. The
first reader that finds a live status with no runner ends the run. But if the runner went down with the head,
the run waits for the next head to resubmit ("revive") it.

The state is stored in the slot files of run_storage.py. `state.json` is a copy for people and programs, and
is the only record in a folder that an older clusterctl wrote. Such a state has no `revision`. If it is live
and its runner is gone, the run ends, and can then be resumed.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

from .. import Refusal
from ..files import file_io
from ..host import procs
from . import accounts, run_models, run_storage

FORMAT = 1

PENDING = "PENDING"
QUEUED = "QUEUED"
RUNNING = "RUNNING"
LIVE = (PENDING, QUEUED, RUNNING)
SUCCEEDED = "SUCCEEDED"
FAILED = "FAILED"
STOPPED = "STOPPED"
ENDED = (SUCCEEDED, FAILED, STOPPED)
UNKNOWN = "UNKNOWN"  # the folder's state cannot be read

# The ways in which a runner takes a run.
BEGIN = "begin"  # a new run
RESUME = "resume"  # a run that has ended
REVIVE = "revive"  # a live run whose runner went down with the head

# The ways in which a user can stop a run.
ASK = "ask"  # finish the step under way, and save
NOW = "now"  # abandon the step under way
KILL = "kill"  # end without saving

COPY = "state.json"
FILES = (*run_storage.SLOTS, COPY)
STOP = "stop"
MESSAGE_BYTES = 16 << 10
HEAD_SECONDS = 5  # a head that outlives a runner by this long was not the cause of its end

ORPHANED = "goes on when the head is back"
LOST = "the cluster went down before the run ended"
KILLED = "its runner on the head was killed, as when the head runs out of memory or the runner freezes"
UNSAVED = "it was ended without saving"


class EarlierSuccess(TypedDict):
    """A run's earlier successful attempt.

    The run goes back to it if a resume fails without changing a result.
    """

    attempt: int
    settings: list[str]
    results: str  # a digest of the attempt's result files


class RunState(TypedDict, total=False):
    """A run's state. It is empty where there is no run, and an older clusterctl wrote only some keys."""

    format: int
    revision: int  # counts the writes
    status: str
    message: str
    name: str
    owner: str  # who submitted or last resumed it
    sweep: str  # the ID of the sweep that it is part of
    sources: list[str]  # the runs whose models it reads
    cluster: str | None
    submission: str  # the ID of the latest Ray job
    settings: list[str]
    started: float
    queued: float  # when the latest attempt began
    ended: float | None
    attempt: int
    generation: int  # this key and the next rank the run's histories; see history_order.py
    inherited: list[int]
    removed_step: int  # of the latest checkpoint that `rm --checkpoints` has deleted
    first_step: int  # of the latest attempt
    failures: int  # of the engine
    restarts: int  # of the head, while the run was RUNNING
    lost_lines: int  # of output, for which the disk had no room
    runner: str | None  # the `procs.identity` of the runner
    head: str | None  # the `procs.identity` of the head's raylet
    supervised: bool  # our supervisor runs the head, and will revive the run
    stop: str | None  # ASK, NOW or KILL
    outcome: list[str] | None  # the final status and message, while the runner cleans up
    before: EarlierSuccess | None
    undone: bool  # the run went back to `before`
    orphaned: bool  # never stored: the run waits for the next head
    newer: bool  # never stored: a newer clusterctl wrote the state


# Reading


def look(path: str, cluster: str | None, submission: str | None = None) -> RunState:
    """Returns the state of the run in `path`, or {}. A run of `cluster` that lost its runner is ended.

    `submission` is a job that this cluster's Ray knows. A run with that submission belongs to this cluster
    even if it stores another name, as when one Ray is reached at two addresses.
    """
    folder = Path(path).expanduser()
    state = read(folder)
    if not state:
        return state

    account = accounts.other_owner(folder)
    if account:  # that account's cluster may have the same name as ours
        return {**state, "cluster": f"{state.get('cluster')} of {account}"}

    ours = state.get("cluster") == cluster or state["submission"] == submission
    if state["status"] not in LIVE or not ours or has_runner(folder, state):
        return state

    ending = _ending(folder, state)
    if not ending:
        return {**state, "status": QUEUED, "message": ORPHANED, "orphaned": True}

    with run_storage.mutex(folder):
        if read(folder) == state and not has_runner(folder, state):
            procs.end(state["submission"], [None], mark=procs.RUN_MARK)
            state = _ended(state, *ending)
            with contextlib.suppress(OSError):  # the next reader reaches the same result
                _write(folder, state)
            return state
    return look(path, cluster, submission)


def look_all(path: str, cluster: str | None) -> dict[str, RunState]:
    """Returns the state of each run in the folder of runs `path` by ID, and ends runs that lost their runner.

    A run that cannot be ended now is returned as it is stored.
    """
    found = {}
    for folder in accounts.runs(path).values():
        try:
            found[folder.name] = look(str(folder), cluster)
        except (Refusal, OSError):
            found[folder.name] = _unknown(folder.name, "cannot be read from the disk")
            with contextlib.suppress(OSError):
                found[folder.name] = read(folder)
    return {run_id: state for run_id, state in found.items() if state}


def read(folder: Path) -> RunState:
    """Returns a run's state as it is stored, or {} if there is none.

    It does not check that the runner lives.
    """
    for _ in range(3):  # both slots can be caught half written
        state = parse(folder.name, [run_storage.read_bytes(folder / name) for name in FILES])
        if state.get("status") != UNKNOWN:
            break
    return state


def parse(run_id: str, contents: list[bytes]) -> RunState:
    """Returns a run's state, given the contents of its two slot files and its state.json, in that order.

    The result is {} if all are empty, and has the status UNKNOWN if none holds a state that can be read.
    """
    if not any(data.strip() for data in contents):
        return {}
    state = run_storage.newest_slot(contents[:-1])
    copy = file_io.json_object(contents[-1])

    # If an older clusterctl resumed the run last, it wrote only state.json, and left `revision` as it was.
    revision = state.get("revision")
    submission = str(copy.get("submission"))
    resumed = copy.get("revision", revision) == revision and submission != state.get("submission")
    if not state or (resumed and submission.startswith(run_id) and _is_state(copy)):
        state = {key: value for key, value in copy.items() if key != "revision"}

    if _is_state(state):
        return state
    if isinstance(state.get("format"), int) and state["format"] > FORMAT:
        return {**_unknown(run_id, "was written by a newer clusterctl; upgrade this one"), "newer": True}
    return _unknown(run_id, "is damaged, or was not written by clusterctl")


def _unknown(run_id: str, cause: str) -> RunState:
    """Returns the placeholder state, with the status UNKNOWN, of a run whose state cannot be read."""
    message = f"its {COPY} {cause}"
    return RunState(status=UNKNOWN, message=message, name="", started=0, ended=None, submission=run_id)


def _is_state(found: dict[str, Any]) -> bool:
    """True if a JSON object is a run state with a supported format, a known status and the required keys."""
    number = (int, float)
    kinds: dict[str, Any] = {"name": str, "message": str, "submission": str, "started": number}
    kinds.update(ended=(*number, type(None)), settings=(list, type(None)))
    if found.get("status") in LIVE:
        kinds.update(queued=number)
    return (
        found.get("format", FORMAT) == FORMAT
        and found.get("status") in LIVE + ENDED
        and all(isinstance(found.get(key), kind) for key, kind in kinds.items())
    )


def has_runner(folder: Path, state: RunState) -> bool:
    """True if the run's runner is a live process on this node, or some process holds the run's lock."""
    return bool(procs.living(state.get("runner")) or run_storage.is_locked(folder))


def _ending(folder: Path, state: RunState) -> list[str] | None:
    """Returns the final status and message of a run that lost its runner, or None if it will be revived."""
    if state.get("outcome"):
        return state["outcome"]
    if state.get("stop"):
        return [STOPPED, UNSAVED]
    if "revision" not in state and (folder / STOP).exists():  # how an older clusterctl stored a stop
        return [STOPPED, UNSAVED]
    if procs.outlives(state.get("head"), HEAD_SECONDS):
        return [FAILED, KILLED]
    if state.get("supervised"):
        return None
    return [FAILED, LOST]


# What a runner does


@contextlib.contextmanager
def acquire(
    folder: Path, how: str, after: str | None, facts: RunState
) -> Iterator[tuple[RunState, RunState, int]]:
    """Makes this process the run's only runner, provided that the run's latest submission is still `after`.

    `how` is BEGIN, RESUME or REVIVE, and `facts` are merged into the state. Yields the earlier state, the new
    state, and the descriptor of the run's lock. The new state is stored unless the `with` block raises.
    """
    accounts.require_own_run(folder)
    with run_storage.mutex(folder):
        earlier = read(folder)
        if how != BEGIN and not earlier:
            raise Refusal(f"{folder.name} has been deleted")

        status = earlier.get("status")
        allowed = {BEGIN: (None,), RESUME: ENDED, REVIVE: LIVE}[how]
        is_ending = how == REVIVE and (earlier.get("stop") or earlier.get("outcome"))
        if status not in allowed or earlier.get("submission") != after or is_ending:
            raise Refusal(
                f"{folder.name} was started or stopped by another command meanwhile, and is {status}"
            )

        lock = run_storage.lock(folder)
        try:
            state = _acquired(earlier, how, facts)
            yield earlier, state, lock
            _write(folder, {**state, "revision": _revision(folder)})
        except BaseException:
            os.close(lock)
            raise


def _acquired(earlier: RunState, how: str, facts: RunState) -> RunState:
    """Returns a run's state once this process is its runner. BEGIN and RESUME start a new attempt."""
    now = time.time()
    state: RunState = {**earlier, "format": FORMAT, "status": QUEUED, "message": "", "ended": None}
    state.update(facts)
    state.update({"started": earlier.get("started", now), "runner": procs.identity(os.getpid())})
    if how != REVIVE:
        attempt = earlier.get("attempt", 1) + 1 if earlier else 1
        state.update({"status": PENDING, "queued": now, "attempt": attempt})
        state.update({"failures": 0, "stop": None, "outcome": None, "undone": False})
    return state


def record(folder: Path, own: RunState, changes: RunState) -> None:
    """Stores a runner's changes to the state of its live run. `own` is the runner's copy of the state.

    Once an `outcome` is recorded, the run ends with that outcome, even if the runner then dies.
    """
    assert changes.get("status", RUNNING) in LIVE
    with run_storage.mutex(folder):
        _write(folder, {**_live(folder, own), **changes})


def end(folder: Path, own: RunState, lock: int, outcome: list[str]) -> None:
    """Stores a run's final status and message, which `outcome` holds, and releases the runner's lock."""
    with run_storage.mutex(folder):
        _write(folder, _ended(_live(folder, own), *outcome))
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_UN)


def _live(folder: Path, own: RunState) -> RunState:
    """Returns a run's stored state for its runner, or the runner's `own` copy if the job has emptied the
    folder.

    Raises Refusal if the run has ended, or another runner has taken it.
    """
    state = read(folder)
    if "revision" not in state:
        return {**own, "revision": 0}
    if state["status"] not in LIVE or state["submission"] != own["submission"]:
        raise Refusal(f"the run in {folder} has ended, or another runner has taken it")
    return state


def _ended(state: RunState, status: str, message: str) -> RunState:
    """Returns a run's state with its final status, its message and the time of its end."""
    ending: RunState = {"status": status, "message": clipped(message), "ended": time.time()}
    return {**state, **ending, "outcome": None, "stop": None}


def clipped(message: str) -> str:
    """Cuts the middle out of a long message, so that it fits in a run's state file."""
    while len(json.dumps(message)) > MESSAGE_BYTES:
        third = len(message) // 3
        message = f"{message[:third]}\n...\n{message[-third:]}"
    return message


# What the verbs and the supervisor do


def stop(path: str, attempt: int, how: str = ASK) -> bool:
    """Records a user's request to stop a run, unless the run has ended or been resumed since `attempt`.

    Returns whether the run is still in that attempt, so that its runner will act on the request.
    """
    folder = Path(path).expanduser()
    with run_storage.mutex(folder):
        state = read(folder)
        if state.get("status") not in LIVE or state.get("attempt", 1) != attempt:
            return False
        if state.get("stop") != KILL:
            _write(folder, {**state, "stop": how})
            with contextlib.suppress(OSError):  # the runner tries again
                (folder / STOP).touch()
        return True


def abandon(path: str, submission: str, status: str, message: str) -> bool:
    """Ends a live run that has no runner, so that no head resubmits it. Returns whether it ended the run."""
    folder = Path(path).expanduser()
    with run_storage.mutex(folder):
        state = read(folder)
        live = state.get("status") in LIVE and state["submission"] == submission
        if not live or has_runner(folder, state):
            return False
        _write(folder, _ended(state, *(state.get("outcome") or (status, message))))
        return True


def amend(path: str, submission: str, changes: RunState) -> None:
    """Changes state keys that the runner does not own, unless the run was resubmitted after `submission`."""
    folder = Path(path).expanduser()
    with run_storage.mutex(folder):
        state = read(folder)
        if state.get("status") in LIVE + ENDED and state["submission"] == submission:
            _write(folder, {**state, **changes})


def remove(path: str) -> int:
    """Deletes a run that has ended, with the snapshots of its models, and returns the bytes freed.

    The folder is first renamed to a hidden name, so that readers never see it half deleted.
    """
    folder = Path(path).expanduser()
    accounts.require_own_run(folder)
    with run_storage.mutex(folder):
        state = read(folder)
        if state.get("newer"):
            raise Refusal(f"{folder.name}: {state['message']}")
        if state.get("status") in LIVE or (state.get("status") == UNKNOWN and run_storage.is_locked(folder)):
            raise Refusal(f"{folder.name} is running; stop it first with `clusterctl stop {folder.name}`")
        hidden = folder.rename(folder.with_name(f".deleted-{folder.name}-{os.urandom(4).hex()}"))

    size = sum(facts[0] for facts in file_io.tree(str(hidden)).values())
    for below, _, _ in os.walk(hidden):  # a job may have made some folders read-only
        with contextlib.suppress(OSError):
            Path(below).chmod(0o700)
    with contextlib.suppress(FileNotFoundError):  # another `rm` is deleting it too
        file_io.delete(hidden)

    for place in accounts.beside(folder):
        shutil.rmtree(place / run_models.SNAPSHOTS / folder.name, ignore_errors=True)
    for interrupted in folder.parent.glob(".deleted-*"):
        with contextlib.suppress(OSError):
            file_io.delete(interrupted)
    return size


def _write(folder: Path, state: RunState) -> None:
    """Stores a run's state as its next revision, and updates the readable copy in state.json.

    The state of an older clusterctl has no revision, and is written to state.json alone.
    """
    copy = folder / COPY
    if "revision" not in state:
        file_io.write_json(copy, state)
        return

    state = {**state, "revision": state["revision"] + 1}
    run_storage.write_slot(folder, state["revision"], state)
    with contextlib.suppress(OSError):  # a file of that name that holds no state is the job's own
        if not os.path.lexists(copy) or _is_state(file_io.json_object(run_storage.read_bytes(copy))):
            run_storage.write_shared(folder, copy, state)


def _revision(folder: Path) -> int:
    """Returns the revision of the newest state in a run's slot files, or 0 if they hold none."""
    slots = [run_storage.read_bytes(folder / name) for name in run_storage.SLOTS]
    return parse(folder.name, [*slots, b""]).get("revision", 0)
