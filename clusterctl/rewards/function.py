"""Scores with a Python function, which runs in worker processes."""

import contextlib
import itertools
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from time import monotonic
from typing import Any

from clusterctl.common.chat.messages import THINK
from clusterctl.common.config.sources import local_path
from clusterctl.common.runfolder.records import progress, warn
from clusterctl.common.user_code import LOAD_SECONDS, describe_exit, start_worker
from clusterctl.errors import BadInput, Error
from clusterctl.rewards import maths
from clusterctl.rewards.base import Completion, FunctionContext, Grade, Sample

GRACE_SECONDS = 10  # a worker keeps its own deadline; this is for one that is frozen
RULE_SHARE = 16  # responses for which the rule math starts another worker


class RewardProcessLost(Error):
    """The function hung or crashed, and its process is gone."""


class RewardProcess:
    """A worker process that runs the reward function, on one request at a time."""

    def __init__(self, file: Path, name: str, context: FunctionContext | None = None) -> None:
        self.file = file
        self.name = name
        self.context = context or FunctionContext()
        self.stack = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.pipe, worker_end = Pipe()
        descriptors = (worker_end.fileno(), self.stack.fileno())
        self.process = start_worker("clusterctl.rewards.worker", file, name, *descriptors)
        worker_end.close()
        self.send([], LOAD_SECONDS)

    def send(self, completions: list[Completion], seconds: float) -> None:
        """With no completions, it loads the file."""
        self.sample = completions[0].sample if completions else None
        self.seconds, self.deadline = (
            seconds,
            monotonic() + seconds * max(1, len(completions)) + GRACE_SECONDS,
        )
        with contextlib.suppress(ConnectionError):  # `receive` says why it has gone
            self.pipe.send((seconds, completions or self.context))

    def receive(self) -> Any:
        try:
            if not self.pipe.poll(max(0, self.deadline - monotonic())):
                raise TimeoutError
            result, problem = self.pipe.recv()
        except (EOFError, OSError):
            raise RewardProcessLost(self.message(self._how_it_ended(), self.sample)) from None
        if problem is not None:
            raise (Error if self.sample else BadInput)(self.message(problem, self.sample))
        return result

    def close(self) -> None:
        self.pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)  # an idle worker leaves by itself, and flushes the function's files
        self.process.kill()
        self.process.wait()
        self.stack.close()

    def message(self, problem: str, sample: Sample | None) -> str:
        subject = f"the reward function {self.file.name}:{self.name}"
        return f"{subject} {problem}\n{sample}" if sample else f"{subject} {problem}"

    def _how_it_ended(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE_SECONDS)
        self.stack.seek(0)
        stack = self.stack.read()
        status = self.process.returncode
        if status is None or stack.startswith("Timeout"):
            problem = f"did not return within {self.seconds:g} s; fix it, or raise reward.timeout"
            problem = problem if self.sample else f"did not load within {self.seconds:g} s"
        else:
            problem = describe_exit(status)
        frames = re.findall(r'File "(.+)", line (\d+)', stack)  # innermost first
        own = [
            (Path(file).name, line) for file, line in frames if Path(file).is_relative_to(self.file.parent)
        ]
        return "\n".join([problem, *(f"  at {file}, line {line}" for file, line in own[:1])])


class FunctionScorer:
    def __init__(
        self,
        function: str,
        timeout: float,
        workers: int,
        on_error: float | None = None,
        context: FunctionContext | None = None,
    ) -> None:
        source, _, self.name = function.rpartition(":")
        self.file = local_path(source) or Path(source).absolute()
        if not self.file.is_file():
            raise BadInput(f"reward.function: there is no file {self.file} on this node; correct the path")
        self.timeout = timeout
        self.size = workers
        self.on_error = on_error
        self.context = context
        self.workers: list[RewardProcess] = []
        self.most = 1  # completions in one request
        self._start_workers(self._wanted(0))

    def grade(self, completions: Sequence[Completion]) -> list[Grade]:
        waiting = _batches(completions, self.most)[::-1]
        grades = [Grade(0.0)] * len(completions)
        busy: dict[RewardProcess, list[int]] = {}
        try:
            while waiting or busy:
                self._start_workers(self._wanted(len(completions)))
                for worker in self.workers:
                    if waiting and worker not in busy:
                        busy[worker] = waiting.pop()
                        worker.send([completions[index] for index in busy[worker]], self.timeout)
                first = min(busy, key=lambda worker: worker.deadline)
                ready = wait([worker.pipe for worker in busy], max(0, first.deadline - monotonic()))
                for worker in [worker for worker in busy if worker.pipe in ready] or [first]:
                    batch = busy.pop(worker)
                    found = self._receive(worker, [completions[index] for index in batch])
                    progress()
                    if len(batch) > 1 and all(grade.error for grade in found):
                        waiting += [[index] for index in batch]  # one sample may have failed them all
                    for index, grade in zip(batch, found, strict=True):
                        grades[index] = grade
        except BaseException:
            self.close()
            raise
        return grades

    def close(self) -> None:
        while self.workers:
            self.workers.pop().close()

    def _wanted(self, completions: int) -> int:
        return self.size

    def _start_workers(self, count: int) -> None:
        new = [RewardProcess(self.file, self.name, self.context) for _ in range(count - len(self.workers))]
        self.workers += new
        try:
            for worker in new:
                self.most = worker.receive()
        except BaseException:
            self.close()
            raise

    def _receive(self, worker: RewardProcess, batch: list[Completion]) -> list[Grade]:
        try:
            grades: list[Grade] = worker.receive()
        except RewardProcessLost as lost:
            self.workers.remove(worker)
            worker.close()
            return [self._lost(lost, batch[0])] * len(batch)
        for index, grade in enumerate(grades):
            if grade.error:
                message = worker.message(grade.error, batch[index].sample)
                if self.on_error is None:
                    raise Error(message)
                grades[index] = replace(grade, total=self.on_error, error=message)
        return grades

    def _lost(self, error: RewardProcessLost, completion: Completion) -> Grade:
        if self.on_error is None:
            raise error
        return Grade(self.on_error, error=str(error))


class RuleScorer(FunctionScorer):
    """The rule `math`. A formula that hangs or crashes SymPy counts as wrong, and the run goes on."""

    def __init__(self, timeout: float, workers: int) -> None:
        context = FunctionContext(keeps_folder=True)
        super().__init__(f"{maths.__file__}:{maths.rule.__name__}", timeout, workers, context=context)

    def grade(self, completions: Sequence[Completion]) -> list[Grade]:
        return super().grade([*map(_with_opened_thinking, completions)])

    def _wanted(self, completions: int) -> int:
        """Each worker loads SymPy, which a small batch does not repay."""
        return max(1, min(self.size, completions // RULE_SHARE))

    def _lost(self, error: RewardProcessLost, completion: Completion) -> Grade:
        warn(f"the rule math gave up on this answer, so it is wrong\n{completion.sample}")
        return Grade(0.0)


def _with_opened_thinking(completion: Completion) -> Completion:
    """A text template may have opened the thinking, which the response must then close."""
    is_open = completion.rendered.rstrip().endswith(THINK) and not completion.turns
    if is_open and not completion.response.lstrip().startswith(THINK):
        return replace(completion, response=THINK + completion.response)
    return completion


def _batches(completions: Sequence[Completion], most: int) -> list[list[int]]:
    """Cut the indices into requests. A prompt's responses stay together, as a function may compare them."""
    batches: list[list[int]] = []
    groups = itertools.groupby(range(len(completions)), lambda i: completions[i].prompt if most > 1 else i)
    for group in (list(indices) for _, indices in groups):
        if batches and len(batches[-1]) + len(group) <= most:
            batches[-1] += group
        else:
            batches.append(group)
    return batches
