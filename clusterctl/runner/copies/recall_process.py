"""Has the work that a run left on other nodes brought back before its first try, and after its last.

A try does that itself unless it is killed or the head's disk is full. The runner stays off Ray meanwhile, so
recall.py runs in a process of its own.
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
BEFORE, AFTER, ENDED = "before", "after", "ended"  # the tries, or the whole run
REPLY = "clusterctl-recalled: "  # protocol: begins the line with the message on work that is not back
TRIES = 3  # of a process that dies or freezes

Log = Callable[[str], None]


def before_tries(folder: Path, command: list[str], log: Log) -> str:
    """Returns the obstacle, if there is one. A placed command sees to this once it has its nodes."""
    pending = any(copy["state"] != RETURNED for copy in working_copies.read(folder))
    return _run(folder, BEFORE, log) if pending and "clusterctl.runner.launch.place" not in command else ""


def after_tries(
    folder: Path, status: str, message: str, log: Log, end_processes: Callable[[], None]
) -> tuple[str, str]:
    """Returns the run's outcome. It has not succeeded while its results are on another node."""
    if not working_copies.read(folder):
        return status, message
    end_processes()
    stranded = _run(folder, AFTER, log)
    if not stranded:
        return status, message
    if status == protocol.SUCCEEDED:
        return protocol.FAILED, f"the job has finished, but {stranded}"
    return status, message if stranded in message else f"{message}\n{stranded}".strip()


def _run(folder: Path, when: str, log: Log) -> str:
    for _ in range(TRIES):
        reply = _reply([sys.executable, "-m", MODULE, str(folder), when], log)
        if reply is not None:
            return reply
    places = [working_copies.whereabouts(one) for one in working_copies.read(folder) if one["state"] == AHEAD]
    if not places:
        return ""
    return f"what the run last saved is {' and '.join(places)}; `clusterctl fetch {folder.name}` gets it"


def _reply(command: list[str], log: Log) -> str | None:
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
