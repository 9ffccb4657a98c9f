"""Fetches the work that a run left on other nodes, before the run's first try and after its last try.

A try fetches its own work, unless it is killed or the head's disk is full. The runner must stay disconnected
from Ray, so it runs recall.py in a separate process.
"""

import contextlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from clusterctl.common.runfolder import protocol, working_copies
from clusterctl.common.runfolder.working_copies import AHEAD, RETURNED
from clusterctl.runner import life_signs

MODULE = "clusterctl.runner.copies.recall"
# When the work is fetched.
BEFORE = "before"  # before the first try
AFTER = "after"  # after the last try
ENDED = "ended"  # after the run has ended

REPLY = "clusterctl-recalled: "  # protocol: begins the line with the message on work that is not back
TRIES = 3  # how often the process is started, if it dies or freezes

Log = Callable[[str], None]


def before_tries(folder: Path, command: list[str], log: Log) -> str:
    """Fetches the work that earlier attempts left on other nodes. Returns why that failed, or "".

    It skips a command that Ray places, which fetches that work itself once it has its nodes.
    """
    pending = any(copy["state"] != RETURNED for copy in working_copies.read(folder))
    if not pending or "clusterctl.runner.launch.place" in command:
        return ""
    return _run(folder, BEFORE, log)


def after_tries(
    folder: Path, status: str, message: str, log: Log, end_processes: Callable[[], None]
) -> tuple[str, str]:
    """Fetches the work that the tries left on other nodes, and returns the run's final status and message.

    A run whose results are still on another node counts as failed.
    """
    if not working_copies.read(folder):
        return status, message

    end_processes()
    stranded = _run(folder, AFTER, log)
    if not stranded:
        return status, message
    if status == protocol.SUCCEEDED:
        return protocol.FAILED, f"the job has finished, but {stranded}"
    if stranded in message:
        return status, message
    return status, f"{message}\n{stranded}".strip()


def _run(folder: Path, when: str, log: Log) -> str:
    """Runs recall.py, with retries. Returns a message on the work that is still on other nodes, or ""."""
    for _ in range(TRIES):
        reply = _reply([sys.executable, "-m", MODULE, str(folder), when], log)
        if reply is not None:
            return reply

    places = [
        working_copies.whereabouts(copy) for copy in working_copies.read(folder) if copy["state"] == AHEAD
    ]
    if not places:
        return ""
    return f"what the run last saved is {' and '.join(places)}; `clusterctl fetch {folder.name}` gets it"


def _reply(command: list[str], log: Log) -> str | None:
    """Runs the process once and logs its notes. Returns its reply, or None if it died or froze."""
    with Popen(command, stdout=PIPE, stderr=DEVNULL) as process, contextlib.suppress(life_signs.Frozen):
        assert process.stdout
        try:
            for line in life_signs.lines(process.stdout):
                if line.startswith(REPLY):
                    return json.loads(line.removeprefix(REPLY))
                if line.startswith((protocol.NOTE, protocol.WARNING)):
                    log(line)
        finally:
            process.kill()
    return None
