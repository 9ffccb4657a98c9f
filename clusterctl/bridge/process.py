"""Runs the trainer: relays and reads its output, and ends it on a stop or a failed reward."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from clusterctl.bridge import hooks, logs
from clusterctl.errors import BadInput
from clusterctl.rewards import adapters
from clusterctl.runner import protocol
from clusterctl.trainer import records

OPENRLHF_SAMPLE = "] Sample: ["  # it logs a response of each step
GRACE_SECONDS = 20
COPY_SECONDS = 3600  # without shared storage, SFT's checkpoint comes to the head as its ranks end
# A trainer that goes on for this long and for this many steps after a request is not going to save.
PATIENCE_SECONDS, PATIENCE_STEPS = 90, 3
ENVIRONMENT = dict(os.environ)  # as it is before this process connects to Ray


class Trainer:
    def __init__(self, command: list[str], metrics: logs.Metrics) -> None:
        self._metrics, self._saved = metrics, False
        self._failure: str | None = None
        self._process = subprocess.Popen(
            [sys.executable if command[0] == "python" else command[0], *command[1:]],
            # Both pass Ray some variables of their own, which it would refuse if the job set them too.
            env=ENVIRONMENT | {"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1", "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    def finish(self, stop_asked: Callable[[], bool]) -> int:
        """Returns the bridge's exit status."""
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
        for line in self._process.stdout or ():
            try:
                self._take(line)
            except OSError as error:  # if nothing read on, the trainer would wait for ever to write
                self._failure = self._failure or f"cannot write the run's records: {error}; free some disk"

    def _take(self, line: str) -> None:
        if adapters.SAMPLE in line:  # a model's words must not pass for the trainer's
            return self._metrics.samples.take(line)
        print(line, end="", flush=True)
        if OPENRLHF_SAMPLE in line:
            return None
        self._metrics.take(line)
        self._saved |= line.rstrip().endswith(hooks.SAVED)
        if found := re.search(f'{adapters.FAILED}("(?:[^"\\\\]|\\\\.)*")', line):
            self._failure = self._failure or json.loads(found[1])
