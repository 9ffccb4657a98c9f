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

GRACE_SECONDS = 10  # added to a worker's own deadline, for a worker that is too frozen to keep it
RESPONSES_PER_RULE_WORKER = 16  # the rule math starts one worker for each so many responses


class RewardProcessLost(Error):
    """The function hung or crashed, and its process is gone."""


class RewardProcess:
    """A worker process that runs the reward function, on one request at a time."""

    def __init__(self, file: Path, name: str, context: FunctionContext | None = None) -> None:
        """Starts the process, and asks it to load the file. The first `receive` waits for that."""
        self.file = file
        self.name = name
        self.context = context or FunctionContext()
        # The process writes its stack here if it crashes or passes its deadline.
        self.stack = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115

        self.pipe, worker_end = Pipe()
        descriptors = (worker_end.fileno(), self.stack.fileno())
        self.process = start_worker("clusterctl.rewards.worker", file, name, *descriptors)
        worker_end.close()
        self.send([], LOAD_SECONDS)

    def send(self, completions: list[Completion], seconds: float) -> None:
        """Asks the process to grade the completions, in `seconds` each. With none, it loads the file."""
        self.sample = completions[0].sample if completions else None
        self.seconds = seconds
        self.deadline = monotonic() + seconds * max(1, len(completions)) + GRACE_SECONDS
        with contextlib.suppress(ConnectionError):  # `receive` says why the process has gone
            self.pipe.send((seconds, completions or self.context))

    def receive(self) -> Any:
        """Waits for the result of the last request: grades, or after loading the size of a batch."""
        try:
            if not self.pipe.poll(self.seconds_left()):
                raise TimeoutError
            result, problem = self.pipe.recv()
        except (EOFError, OSError):
            raise RewardProcessLost(self.message(self._how_it_ended(), self.sample)) from None

        if problem is None:
            return result
        if self.sample:
            raise Error(self.message(problem, self.sample))
        raise BadInput(self.message(problem, None))  # the file does not load

    def seconds_left(self) -> float:
        return max(0, self.deadline - monotonic())

    def close(self) -> None:
        self.pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)  # an idle worker exits by itself, and flushes the function's files
        self.process.kill()
        self.process.wait()
        self.stack.close()

    def message(self, problem: str, sample: Sample | None) -> str:
        """Returns an error message that names the function, its problem, and the sample if there is one."""
        text = f"the reward function {self.file.name}:{self.name} {problem}"
        return f"{text}\n{sample}" if sample else text

    def _how_it_ended(self) -> str:
        """Describes the hang or crash of the process, with the innermost line of the user's code."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE_SECONDS)
        self.stack.seek(0)
        stack = self.stack.read()

        status = self.process.returncode
        if status is not None and not stack.startswith("Timeout"):  # faulthandler's word for a deadline
            problem = describe_exit(status)
        elif self.sample:
            problem = f"did not return within {self.seconds:g} s; fix it, or raise reward.timeout"
        else:
            problem = f"did not load within {self.seconds:g} s"

        for file, line in re.findall(r'File "(.+)", line (\d+)', stack):  # innermost first
            if Path(file).is_relative_to(self.file.parent):
                return f"{problem}\n  at {Path(file).name}, line {line}"
        return problem


class FunctionScorer:
    """Scores with the function that `reward.function` names, in a pool of worker processes."""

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
        self.pool_size = workers
        self.on_error = on_error
        self.context = context
        self.workers: list[RewardProcess] = []
        self.batch_size = 1  # the most completions in one request; a worker reports it once it has loaded
        self._start_workers(self._workers_wanted(0))

    def grade(self, completions: Sequence[Completion]) -> list[Grade]:
        try:
            return self._grade_in_pool(completions)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        while self.workers:
            self.workers.pop().close()

    def _grade_in_pool(self, completions: Sequence[Completion]) -> list[Grade]:
        """Hands batches to idle workers until all are graded. A batch is a list of indices of completions."""
        waiting = _batches(completions, self.batch_size)
        waiting.reverse()  # the next batch is the last of the list
        busy: dict[RewardProcess, list[int]] = {}
        grades = [Grade(0.0)] * len(completions)

        while waiting or busy:
            self._start_workers(self._workers_wanted(len(completions)))  # replaces any that were lost
            for worker in self.workers:
                if waiting and worker not in busy:
                    busy[worker] = waiting.pop()
                    worker.send([completions[index] for index in busy[worker]], self.timeout)

            for worker in _wait_for_any(list(busy)):
                batch = busy.pop(worker)
                received = self._receive(worker, [completions[index] for index in batch])
                progress()
                if len(batch) > 1 and all(grade.error for grade in received):
                    waiting += [[index] for index in batch]  # one sample may have failed them all
                for index, grade in zip(batch, received, strict=True):
                    grades[index] = grade
        return grades

    def _workers_wanted(self, completions: int) -> int:
        """Returns how many workers to use for this many completions."""
        return self.pool_size

    def _start_workers(self, count: int) -> None:
        """Starts workers until there are `count`, and waits until they have loaded the file."""
        missing = count - len(self.workers)
        started = [RewardProcess(self.file, self.name, self.context) for _ in range(missing)]
        self.workers += started
        try:
            for worker in started:
                self.batch_size = worker.receive()
        except BaseException:
            self.close()
            raise

    def _receive(self, worker: RewardProcess, batch: list[Completion]) -> list[Grade]:
        """Returns a worker's grades. A failure gets the reward `on_error`, or raises if there is none."""
        try:
            grades: list[Grade] = worker.receive()
        except RewardProcessLost as lost:
            self.workers.remove(worker)
            worker.close()
            return [self._grade_after_loss(lost, batch[0])] * len(batch)

        for index, grade in enumerate(grades):
            if grade.error:
                message = worker.message(grade.error, batch[index].sample)
                if self.on_error is None:
                    raise Error(message)
                grades[index] = replace(grade, total=self.on_error, error=message)
        return grades

    def _grade_after_loss(self, error: RewardProcessLost, completion: Completion) -> Grade:
        """Returns the grade of a completion whose worker hung or crashed."""
        if self.on_error is None:
            raise error
        return Grade(self.on_error, error=str(error))


class RuleScorer(FunctionScorer):
    """Scores by the rule `math`. A formula that hangs or crashes SymPy is wrong, and the run goes on."""

    def __init__(self, timeout: float, workers: int) -> None:
        context = FunctionContext(keeps_folder=True)
        super().__init__(f"{maths.__file__}:{maths.rule.__name__}", timeout, workers, context=context)

    def grade(self, completions: Sequence[Completion]) -> list[Grade]:
        return super().grade([_with_opened_thinking(completion) for completion in completions])

    def _workers_wanted(self, completions: int) -> int:
        """Returns fewer workers for a small batch, since each takes time to load SymPy."""
        worthwhile = completions // RESPONSES_PER_RULE_WORKER
        return max(1, min(self.pool_size, worthwhile))

    def _grade_after_loss(self, error: RewardProcessLost, completion: Completion) -> Grade:
        warn(f"the rule math gave up on this answer, so it is wrong\n{completion.sample}")
        return Grade(0.0)


def _wait_for_any(busy: list[RewardProcess]) -> list[RewardProcess]:
    """Returns the workers that have answered, or else the first to pass its deadline."""
    most_urgent = min(busy, key=lambda worker: worker.deadline)
    ready = wait([worker.pipe for worker in busy], most_urgent.seconds_left())
    answered = [worker for worker in busy if worker.pipe in ready]
    return answered or [most_urgent]


def _with_opened_thinking(completion: Completion) -> Completion:
    """Puts the tag that opens the thinking before the response, if a text template ended with that tag.

    The response must then close the thinking before it can have an answer.
    """
    is_open = completion.rendered.rstrip().endswith(THINK) and not completion.turns
    if is_open and not completion.response.lstrip().startswith(THINK):
        return replace(completion, response=THINK + completion.response)
    return completion


def _batches(completions: Sequence[Completion], batch_size: int) -> list[list[int]]:
    """Divides the completions' indices into requests.

    A function that takes batches gets a prompt's responses together, since it may compare them.
    """
    indices = range(len(completions))
    if batch_size <= 1:
        return [[index] for index in indices]

    batches: list[list[int]] = []
    for _, of_prompt in itertools.groupby(indices, lambda index: completions[index].prompt):
        group = list(of_prompt)
        if batches and len(batches[-1]) + len(group) <= batch_size:
            batches[-1] += group
        else:
            batches.append(group)
    return batches
