"""Runs the trainer, relays and parses its output, and ends it on a stop, a failed reward or a failed hook."""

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
# A trainer that goes on for this long and for this many steps after a request is not going to save.
PATIENCE_SECONDS = 90
PATIENCE_STEPS = 3
# Ray would fold the reward's lines from several processes into one.
EVERY_LINE = {"PYTHONUNBUFFERED": "1", "RAY_DEDUP_LOGS_ALLOW_REGEX": f"{adapters.GRADE}|{adapters.SAMPLE}"}
ENVIRONMENT = dict(os.environ)  # as it is before this process connects to Ray


def _lines(pipe: int) -> Iterator[str]:
    """Yield each line as soon as it ends, including a progress bar's, which ends in \\r."""
    rest = b""
    while piece := os.read(pipe, 1 << 16):
        lines = (rest + piece).splitlines(keepends=True)
        rest = b"" if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
        yield from (line.decode(errors="replace") for line in lines)
    if rest:
        yield rest.decode(errors="replace")


class TrainerProcess:
    def __init__(self, command: list[str], metrics: logs.MetricsWriter) -> None:
        self._metrics = metrics
        self._saved = False
        self._failure: str | None = None
        command, env = arguments.hidden(command, ENVIRONMENT)
        self._process = subprocess.Popen(
            [sys.executable if command[0] == "python" else command[0], *command[1:]],
            # Both trainers pass Ray variables of their own, which it would refuse if the job set them too.
            env=env | {"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"} | EVERY_LINE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    def finish(self, stop_asked: Callable[[], bool]) -> int:
        """Wait until the trainer ends, or has saved after a stop. Returns the bridge's exit status."""
        try:
            self._wait(stop_asked)
            step, deadline = self._metrics.step, time.monotonic() + PATIENCE_SECONDS
            if step:  # before its first step, it has nothing to lose
                late = step + PATIENCE_STEPS
                self._wait(
                    lambda: self._saved or (self._metrics.step >= late and time.monotonic() > deadline)
                )
            code = self._process.poll()
        finally:
            self._end()
        if self._failure:
            raise BadInput(self._failure)
        if code is not None:
            return code and 1
        if self._saved:
            records.note(f"saved the checkpoint of step {self._metrics.step}")
        elif step:
            records.warn("the trainer did not save on request; a resume goes on from its last checkpoint")
        return protocol.EXIT_STOPPED

    def _wait(self, enough: Callable[[], bool]) -> None:
        while self._process.poll() is None and not self._failure and not enough():
            time.sleep(0.2)

    def _end(self) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(COPY_SECONDS if self._saved else GRACE_SECONDS)
        self._process.kill()
        self._reader.join(5)

    def _relay(self) -> None:
        assert self._process.stdout
        for line in _lines(self._process.stdout.fileno()):
            try:
                self._take(line)
            except OSError as error:  # keep reading, or the trainer would block on a full pipe
                self._failure = self._failure or f"cannot write the run's records: {error}; free some disk"

    def _take(self, line: str) -> None:
        if adapters.SAMPLE in line:  # a response must not be parsed as the trainer's output
            return self._metrics.samples.take(line)
        if adapters.GRADE in line:
            return self._metrics.take_grade(line)
        print(line, end="", flush=True)
        if OPENRLHF_SAMPLE in line:
            return None
        self._metrics.take(line)
        self._saved |= line.rstrip().endswith(hooks.SAVED)
        found = re.search(f'(?:{adapters.FAILED}|{hooks.UNSUPPORTED})("(?:[^"\\\\]|\\\\.)*")', line)
        if found:
            self._failure = self._failure or json.loads(found[1])
