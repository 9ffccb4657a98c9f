"""Watches a running engine, and reports it as stuck after `recovery.stall` seconds without progress."""

import contextlib
import json
import subprocess
import sys
import threading
import time

from clusterctl.common.runfolder import protocol, redact
from clusterctl.common.runfolder.spec import NODE_LABEL, STACKS, RunSpec
from clusterctl.node.jobs import boot, stacks
from clusterctl.runner.record.folder import RunFolder
from clusterctl.runner.stalls import stack_report
from clusterctl.runner.stalls.progress import Samples, Signs

DEFAULT_SECONDS = 1800
PROBE_SECONDS = 120
STARTUP = "clusterctl/runner/startup"  # in the job's working folder
TRAINERS = ("builtin", "openrlhf", "verl")
_PROBING = threading.Lock()  # two samples at once would take each other's answers


def limit_of(spec: RunSpec) -> float:
    """Returns after how many seconds without progress the job counts as stuck, or 0 if it never does."""
    job = spec["job"]
    if job.get("engine") not in (*TRAINERS, "command"):
        return 0

    seconds = job["recovery"].get("stall")
    if seconds is not None:
        return seconds
    reward_timeout = (job.get("reward") or {}).get("timeout") or 0
    return max(DEFAULT_SECONDS, 2 * reward_timeout)


class StallWatch:
    """Watches one try of the engine for a stall, in a background thread.

    It polls the run folder all the time. It samples the job's processes only after half of the stall limit
    has passed without progress.
    """

    def __init__(self, spec: RunSpec, folder: RunFolder) -> None:
        self._spec = spec
        self._folder = folder
        self._limit = limit_of(spec)
        is_command = spec["job"].get("engine") == "command"
        self._ends_the_job = not is_command or spec["job"]["recovery"].get("stall") is not None
        self._stuck = ""  # the stall message, for as long as the run is stuck
        self._announced = ""  # the message that `announce` last recorded
        self._ended = threading.Event()
        if self._limit:
            self._signs = Signs(folder.path, any_output=is_command)
            threading.Thread(target=self._watch, daemon=True).start()

    def announce(self) -> str:
        """Records the start or the end of a stall in the run's log and state.

        Returns the stall message if the engine must be killed, and otherwise "".
        """
        stuck = self._stuck
        if stuck != self._announced:
            self._announced = stuck
            if stuck:
                self._folder.log(protocol.WARNING + stuck)
            else:
                self._folder.log(protocol.NOTE + protocol.UNSTUCK_MARKER)
            self._folder.record(message=stuck)
        return stuck if self._ends_the_job else ""

    def close(self) -> None:
        self._ended.set()

    def _watch(self) -> None:
        """Polls for progress until `close`, and sets or clears the stall message."""
        limit = self._limit
        progressed = time.monotonic()
        due = progressed + limit / 2
        probed = False
        poll_seconds = min(max(limit / 20, 0.2), 15)

        while not self._ended.wait(poll_seconds):
            with contextlib.suppress(OSError):  # the job may be emptying its folder
                found = self._signs.in_folder()
                now = time.monotonic()
                if not found and now >= due:
                    final = probed and not self._stuck and now - progressed >= limit
                    samples, silent = probe(self._spec["submission"], insist=final)
                    found = self._signs.in_processes(samples) or self._signs.in_folder()
                    if final and not found and not self._ended.is_set():
                        self._stuck = self._report(now - progressed, samples, silent)
                    due = now + limit / (2 if self._stuck else 10)
                    probed = True
                if found:
                    self._stuck = ""
                    progressed = time.monotonic()
                    due = progressed + limit / 2
                    probed = False

    def _report(self, seconds: float, samples: Samples, silent: dict[str, str]) -> str:
        """Writes the stacks of a stuck run to a file in the run folder, and returns the stall message."""
        facts = [f"{protocol.STUCK_MARKER}no progress for {seconds:.0f} s", stack_report.blame(samples)]
        facts += [f"{node} does not answer" for node in silent]
        summary = "; ".join(filter(None, facts))

        folder = self._folder.path / STACKS
        name = f"{STACKS}/{len([*folder.glob('*.txt')]) + 1}.txt"
        text = stack_report.text(summary, samples, silent).encode(errors="replace")
        try:
            folder.mkdir(exist_ok=True)
            (self._folder.path / name).write_bytes(redact.hide(text, self._spec["job"]["secrets"]))
        except OSError as error:
            return f"{summary}. The stacks could not be written: {error.strerror}"
        return f"{summary}. Each process's stack is in {name} of the run folder"


def probe(submission: str, insist: bool = False) -> tuple[Samples, dict[str, str]]:
    """Samples a run's processes on all nodes.

    Returns the samples of the nodes that answered, and for each other node the reason why it did not.
    """
    mode = "insist" if insist else ""
    command = [sys.executable, "-m", "clusterctl.runner.stalls.probe", submission, mode]
    with _PROBING, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as others:
        found: dict[str, list[stacks.ProcessSample] | str] = {}
        found[_head_name()] = stacks.sample(submission, insist)
        try:
            output = others.communicate(timeout=PROBE_SECONDS)[0]
        except subprocess.TimeoutExpired as error:
            others.kill()
            output = error.output or b""

    found |= dict(json.loads(line) for line in output.splitlines() if line.startswith(b'["'))
    if others.returncode:
        found["Ray"] = "the other nodes could not be asked"

    silent = {node: cause for node, cause in found.items() if isinstance(cause, str)}
    answered = {node: samples for node, samples in found.items() if isinstance(samples, list)}
    return answered, silent


def with_startup(variables: dict[str, str], path: str = STARTUP) -> dict[str, str]:
    """Returns `variables` with our startup folder first on PYTHONPATH, so that Python runs our hooks."""
    return variables | {"PYTHONPATH": ":".join(filter(None, [path, variables.get("PYTHONPATH")]))}


def stack_variables(spec: RunSpec) -> dict[str, str]:
    """Returns the variable that turns off the stack-reporting thread, if the job has no stall limit."""
    return {} if limit_of(spec) else {"CLUSTERCTL_NO_STACKS": "1"}


def _head_name() -> str:
    """Returns the head's name in the inventory, or "the head" if Ray has no label for that name."""
    with contextlib.suppress(ValueError, KeyError):
        return json.loads(boot.raylet_flag("labels"))[NODE_LABEL]
    return "the head"
