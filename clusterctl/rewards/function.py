"""Scores with a Python function, which runs in worker processes."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from time import monotonic

from clusterctl.config.sources import local_path
from clusterctl.errors import BadInput, Error
from clusterctl.rewards import maths
from clusterctl.rewards.base import Sample, samples
from clusterctl.runner.protocol import WARNING

LOAD_SECONDS = 600  # the file may import torch and load a model
GRACE_SECONDS = 10  # a worker keeps its own deadline; this is for one that is frozen


class Lost(Error):
    """The function hung or crashed, and its process is gone."""


class Worker:
    """One process, which has at most one request at a time."""

    def __init__(self, file: Path, name: str) -> None:
        self.file, self.name = file, name
        self.stack = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.pipe, theirs = Pipe()
        descriptors = (theirs.fileno(), self.stack.fileno())
        self.process = subprocess.Popen(
            [sys.executable, "-uPm", "clusterctl.rewards.worker", file, name, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        theirs.close()
        self.ask(None, LOAD_SECONDS)

    def ask(self, sample: Sample | None, seconds: float) -> None:
        self.sample, self.seconds, self.deadline = sample, seconds, monotonic() + seconds + GRACE_SECONDS
        with contextlib.suppress(ConnectionError):  # `reply` says why it has gone
            self.pipe.send((seconds, sample))

    def reply(self) -> float:
        try:
            if not self.pipe.poll(max(0, self.deadline - monotonic())):
                raise TimeoutError
            reward, problem = self.pipe.recv()
        except (EOFError, OSError):
            raise Lost(self._message(self._how_it_ended())) from None
        if problem is not None:
            raise (Error if self.sample else BadInput)(self._message(problem))
        return reward

    def close(self) -> None:
        self.pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)  # an idle worker leaves by itself, and flushes the function's files
        self.process.kill()
        self.process.wait()
        self.stack.close()

    def _message(self, problem: str) -> str:
        subject = f"the reward function {self.file.name}:{self.name}"
        return f"{subject} {problem}\n{self.sample}" if self.sample else f"{subject} {problem}"

    def _how_it_ended(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE_SECONDS)
        self.stack.seek(0)
        stack, status = self.stack.read(), self.process.returncode
        if status is None or stack.startswith("Timeout"):
            problem = f"did not return within {self.seconds:g} s; fix it, or raise reward.timeout"
            problem = problem if self.sample else f"did not load within {self.seconds:g} s"
        elif status < 0:
            problem = f"crashed: {signal.strsignal(-status)}"
        else:
            problem = f"ended its process with status {status}"
        frames = re.findall(r'File "(.+)", line (\d+)', stack)  # innermost first
        own = [(Path(file).name, line) for file, line in frames if Path(file).parent == self.file.parent]
        return "\n".join([problem, *(f"  at {file}, line {line}" for file, line in own[:1])])


class FunctionScorer:
    def __init__(self, function: str, timeout: float, workers: int) -> None:
        source, _, self.name = function.rpartition(":")
        self.file = local_path(source) or Path(source).absolute()
        if not self.file.is_file():
            raise BadInput(f"reward.function: there is no file {self.file} on this node; correct the path")
        self.timeout, self.size = timeout, workers
        self.workers: list[Worker] = []
        self._fill()

    def score(
        self, prompts: Sequence[str], responses: Sequence[str], answers: Sequence[str | None]
    ) -> list[float]:
        waiting = list(enumerate(samples(prompts, responses, answers)))[::-1]
        rewards = [0.0] * len(waiting)
        busy: dict[Worker, int] = {}
        try:
            while waiting or busy:
                self._fill()
                for worker in self.workers:
                    if waiting and worker not in busy:
                        busy[worker], sample = waiting.pop()
                        worker.ask(sample, self.timeout)
                first = min(busy, key=lambda worker: worker.deadline)
                ready = wait([worker.pipe for worker in busy], max(0, first.deadline - monotonic()))
                for worker in [worker for worker in busy if worker.pipe in ready] or [first]:
                    rewards[busy.pop(worker)] = self._reward(worker)
        except BaseException:
            self.close()
            raise
        return rewards

    def close(self) -> None:
        while self.workers:
            self.workers.pop().close()

    def _fill(self) -> None:
        new = [Worker(self.file, self.name) for _ in range(self.size - len(self.workers))]
        self.workers += new
        try:
            for worker in new:
                worker.reply()
        except BaseException:
            self.close()
            raise

    def _reward(self, worker: Worker) -> float:
        return worker.reply()


class RuleScorer(FunctionScorer):
    """The rule `math`. A formula that SymPy chokes on is a wrong answer, and no reason to end a run."""

    def __init__(self, timeout: float, workers: int) -> None:
        super().__init__(f"{maths.__file__}:{maths.math_reward.__name__}", timeout, workers)

    def _reward(self, worker: Worker) -> float:
        try:
            return worker.reply()
        except Lost:
            print(
                f"{WARNING}the rule math gave up on this answer, so it is wrong\n{worker.sample}", flush=True
            )
            self.workers.remove(worker)
            worker.close()
            return 0.0
