"""Runs OpenRLHF or verl as a subprocess, and prints and parses its output.

The subprocess is ended when the run is stopped, or when the reward or one of our hooks fails.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

from clusterctl.bridge import hooks, logs
from clusterctl.common.runfolder import protocol, records
from clusterctl.errors import BadInput
from clusterctl.node.jobs import arguments
from clusterctl.rewards import adapters

OPENRLHF_SAMPLE = "] Sample: ["  # marks the response that OpenRLHF logs at each step
GRACE_SECONDS = 20
COPY_SECONDS = 3600  # without shared storage, SFT's checkpoint comes to the head as its ranks end
# A trainer that goes on for this long and for this many steps after a stop request will not save.
PATIENCE_SECONDS = 90
PATIENCE_STEPS = 3
# Without these variables, Ray would deduplicate the lines that the reward prints from several processes.
EVERY_LINE = {"PYTHONUNBUFFERED": "1", "RAY_DEDUP_LOGS_ALLOW_REGEX": f"{adapters.GRADE}|{adapters.SAMPLE}"}
ENVIRONMENT = dict(os.environ)  # as it is before this process connects to Ray


# A failed reward or hook prints its marker, followed by the message as a JSON string.
_FAILURE = re.compile(f'(?:{adapters.FAILED}|{hooks.UNSUPPORTED})("(?:[^"\\\\]|\\\\.)*")')


def _lines(pipe: int) -> Iterator[str]:
    """Yields each line from a pipe as soon as it ends, including a progress bar's, which ends in \\r."""
    rest = b""
    while piece := os.read(pipe, 1 << 16):
        lines = (rest + piece).splitlines(keepends=True)
        rest = b"" if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
        yield from (line.decode(errors="replace") for line in lines)
    if rest:
        yield rest.decode(errors="replace")


class TrainerProcess:
    """A running OpenRLHF or verl process, whose output a thread prints and turns into metrics."""

    def __init__(self, command: list[str], metrics: logs.MetricsWriter) -> None:
        self._metrics = metrics
        self._saved = False
        self._failure: str | None = None
        command, env = arguments.hidden(command, ENVIRONMENT)
        program = sys.executable if command[0] == "python" else command[0]
        self._process = subprocess.Popen(
            [program, *command[1:]],
            # Both trainers give Ray their own variables, which Ray would refuse if the job set them too.
            env=env | {"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"} | EVERY_LINE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    def finish(self, stop_asked: Callable[[], bool]) -> int:
        """Waits until the trainer exits, or has saved after a stop. Returns the bridge's exit status."""
        try:
            self._wait(stop_asked)
            step = self._metrics.step
            if step:  # before the first step there is nothing to save
                self._wait_for_save(step)
            code = self._process.poll()
        finally:
            self._end()

        if self._failure:
            raise BadInput(self._failure)
        if code is not None:
            return 1 if code else 0

        if self._saved:
            records.note(f"saved the checkpoint of step {self._metrics.step}")
        elif step:
            records.warn("the trainer did not save on request; a resume goes on from its last checkpoint")
        return protocol.EXIT_STOPPED

    def _wait_for_save(self, requested_at_step: int) -> None:
        """Waits for the checkpoint that a stop requested, giving up after enough time and enough steps."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        last_step = requested_at_step + PATIENCE_STEPS

        def is_overdue() -> bool:
            return self._metrics.step >= last_step and time.monotonic() > deadline

        self._wait(lambda: self._saved or is_overdue())

    def _wait(self, condition: Callable[[], bool]) -> None:
        """Waits until the trainer exits, a failure is reported, or `condition` returns True."""
        while self._process.poll() is None and not self._failure and not condition():
            time.sleep(0.2)

    def _end(self) -> None:
        """Ends the trainer with SIGTERM, and with SIGKILL if it has not exited in time."""
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(COPY_SECONDS if self._saved else GRACE_SECONDS)
        self._process.kill()
        self._reader.join(5)

    def _relay(self) -> None:
        """Reads and handles the trainer's output until it ends. This runs in its own thread."""
        assert self._process.stdout
        for line in _lines(self._process.stdout.fileno()):
            try:
                self._take(line)
            except OSError as error:  # keep reading, or the trainer would block on a full pipe
                self._failure = self._failure or f"cannot write the run's records: {error}; free some disk"

    def _take(self, line: str) -> None:
        """Handles a line of the trainer's output, which may hold a sample, metrics, a save or a failure."""
        # A model's response could contain anything, so it must not be parsed as the trainer's own output.
        if adapters.SAMPLE in line:
            self._metrics.samples.take(line)
            return
        if adapters.GRADE in line:
            self._metrics.take_grade(line)
            return
        print(line, end="", flush=True)
        if OPENRLHF_SAMPLE in line:
            return

        self._metrics.take(line)
        if line.rstrip().endswith(hooks.SAVED):
            self._saved = True
        found = _FAILURE.search(line)
        if found and not self._failure:
            self._failure = json.loads(found[1])
