"""Starts and calls the processes that run an agent's class. Each request has a deadline and a future."""

import contextlib
import itertools
import subprocess
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Pipe
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from clusterctl.common import user_code
from clusterctl.common.chat.messages import Schema
from clusterctl.common.config.reward import Agent
from clusterctl.common.config.sources import local_path
from clusterctl.common.runfolder.records import progress
from clusterctl.errors import BadInput, Error

TICK = 0.1  # seconds between checks of the deadlines
MOST_SUSPECTS = 16  # if a process fails with more calls under way, none of them is taken for the cause
ISOLATED = 4  # episodes at a time with a process to themselves, unless agent.workers is more
LOADING = 0  # stands for the episode in a process's first request, which loads the class


class EnvironmentFailed(Error):
    """The environment failed, which says nothing about the model's answer."""


class ProcessFailed(EnvironmentFailed):
    """The process died, or did not answer in time. Any episode in it may be the cause."""

    def __init__(self, message: str, suspect: bool) -> None:
        super().__init__(message)
        self.suspect = suspect  # this episode had one of the few calls that were under way


@dataclass(frozen=True)
class Description:
    """The tools and the optional methods of the environment class that `agent.class` names."""

    tools: list[Schema]
    get_reward: bool  # the class has this method
    respond: bool  # the class has this method


class OpenRequest(NamedTuple):
    """A request that a process has not answered yet."""

    reply: Future[Any]
    subject: str  # names the call in an error
    seconds: float
    deadline: float


class EnvironmentProcess:
    """One worker process, which plays many episodes at once.

    Once a call in it has hung, the process takes no new episodes, and ends when its other episodes have.
    """

    def __init__(self, file: Path, name: str, keeps_folder: bool) -> None:
        self.name = f"the environment {file.name}:{name}"
        self.pipe, worker_end = Pipe()
        self.process = user_code.start_worker("clusterctl.agents.worker", file, name, worker_end.fileno())
        worker_end.close()

        self.episodes: set[int] = set()
        self.requests: dict[int, OpenRequest] = {}  # by episode
        self.retired = False  # it takes no new episodes
        self.ending = ""  # how the process ended, once it has
        self.ready = monotonic()  # when the file had loaded
        self.lock = threading.Lock()
        self.sender = ThreadPoolExecutor(1)  # sending can block, since a frozen worker reads nothing

        self.loaded = self.ask(LOADING, keeps_folder, self.name, user_code.LOAD_SECONDS)
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def ask(self, episode: int, message: object, subject: str, seconds: float) -> Future[Any]:
        """Sends a request. Without a good reply within `seconds`, the future raises `EnvironmentFailed`."""
        reply: Future[Any] = Future()
        with self.lock:
            if self.ending:
                reply.set_exception(ProcessFailed(f"{self.name} {self.ending}", suspect=False))
            else:
                self.episodes.add(episode)
                self.requests[episode] = OpenRequest(reply, subject, seconds, monotonic() + seconds)
                self.sender.submit(self.pipe.send, message)
        return reply

    def close(self) -> None:
        """Ends the process. An idle worker gets time to exit by itself, which flushes the class's files."""
        with self.lock:
            self.retired = True
            self.episodes.clear()
        self.reader.join()

    def _read(self) -> None:
        """Passes on replies and checks deadlines, in a thread, until the process has ended or is retired."""
        ending = "was closed"
        last_check = monotonic()
        try:
            while self.episodes or not self.retired:
                if self.pipe.poll(TICK):
                    episode, result, problem = self.pipe.recv()
                    self._settle(episode, result, problem)
                if monotonic() > last_check + TICK:
                    last_check = monotonic()
                    self._time_out(last_check)
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                ending = user_code.describe_exit(self.process.wait(10))

        with self.lock:
            self.retired = True
            self.ending = ending
            unanswered = list(self.requests)
        for episode in unanswered:
            self._give_up(episode, ending, len(unanswered))
        self._end_process()

    def _time_out(self, now: float) -> None:
        """Fails the requests whose deadlines have passed, and retires the process if there are any."""
        with self.lock:
            requests = dict(self.requests)
        if LOADING in requests:
            requests = {LOADING: requests[LOADING]}

        for episode, request in requests.items():
            deadline = request.deadline
            fix = ""
            if episode != LOADING:
                deadline = max(deadline, self.ready + request.seconds)  # loading the file does not count
                fix = "; fix it, or raise agent.timeout"
            if now > deadline:
                self.retired = True
                self._give_up(episode, f"did not return within {request.seconds:g} s{fix}", len(requests))

    def _settle(self, episode: int, result: Any, problem: str | None) -> None:
        """Passes on the worker's reply."""
        request = self._take(episode, failed=bool(problem))
        if request is None:
            return
        if problem:
            request.reply.set_exception(EnvironmentFailed(f"{request.subject} {problem}"))
        else:
            request.reply.set_result(result)

    def _give_up(self, episode: int, problem: str, calls_under_way: int) -> None:
        """Fails a request to which the worker gave no reply."""
        request = self._take(episode, failed=True)
        if request:
            suspect = calls_under_way <= MOST_SUSPECTS
            request.reply.set_exception(ProcessFailed(f"{request.subject} {problem}", suspect))

    def _take(self, episode: int, failed: bool) -> OpenRequest | None:
        """Removes the episode's open request and returns it. There is none if it has timed out."""
        with self.lock:
            request = self.requests.pop(episode, None)
            if failed or episode == LOADING:
                self.episodes.discard(episode)
        if episode == LOADING:
            self.ready = monotonic()
        return request

    def _end_process(self) -> None:
        self.sender.submit(self.pipe.close)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.process.kill()
        self.process.wait()
        self.sender.shutdown()


@dataclass(frozen=True)
class Environment:
    """A handle on one episode's instance of the class."""

    process: EnvironmentProcess
    key: int
    seconds: float

    def ask(self, method: str, *arguments: Any) -> Future[Any]:
        """Calls a method of `worker.Instance` in the worker process."""
        called = arguments[0] if method == "call" else method  # a tool is named by its own name
        subject = f"{self.process.name}.{called}"
        reply = self.process.ask(self.key, (self.key, method, arguments), subject, self.seconds)
        if method == "get_reward":
            reply.add_done_callback(lambda _: self.process.episodes.discard(self.key))
        return reply


class Environments:
    """The `agent.workers` processes of a job. A process that has failed is replaced."""

    def __init__(self, agent: Agent, keeps_folder: bool) -> None:
        source, _, name = agent.source.rpartition(":")
        file = local_path(source) or Path(source).absolute()
        if not file.is_file():
            raise BadInput(f"agent.class: there is no file {file} on this node; correct the path")

        self.agent = agent
        self.arguments = (file, name, keeps_folder)
        self.keys = itertools.count(1)
        self.processes = [EnvironmentProcess(*self.arguments) for _ in range(agent.workers)]
        self.name = self.processes[0].name
        try:
            descriptions = [process.loaded.result() for process in self.processes]
            self.description = Description(**descriptions[-1])
        except BaseException as error:
            self.close()
            if isinstance(error, EnvironmentFailed):
                raise BadInput(str(error)) from None
            raise

    def open(self) -> Environment:
        """Opens an environment in the shared process that has the fewest episodes."""
        self.processes = [process for process in self.processes if process.reader.is_alive()]
        usable = self._usable()
        while len(usable) < self.agent.workers:
            self.processes.append(EnvironmentProcess(*self.arguments))
            usable = self._usable()

        least_busy = min(usable, key=lambda process: len(process.episodes))
        return Environment(least_busy, next(self.keys), self.agent.timeout)

    def _usable(self) -> list[EnvironmentProcess]:
        return [process for process in self.processes if not process.retired]

    def open_alone(self) -> Environment:
        """Opens an environment in a new process, which takes no other episode."""
        process = EnvironmentProcess(*self.arguments)
        key = next(self.keys)
        with process.lock:
            process.episodes.add(key)
            process.retired = True
        self.processes.append(process)
        return Environment(process, key, self.agent.timeout)

    def close(self) -> None:
        while self.processes:
            self.processes.pop().close()


class Isolation:
    """A queue that bounds how many episodes have a process to themselves. One thread at a time uses it.

    Every wait in it ends, since the episodes ahead have a deadline for each call and a limit on their tries.
    """

    def __init__(self, workers: int) -> None:
        self.free = max(workers, ISOLATED)
        self.waiting: deque[Future[None]] = deque()

    def enter(self) -> Future[None]:
        """Returns a future that is done once the episode has a place."""
        place: Future[None] = Future()
        self.waiting.append(place)
        self._admit()
        return place

    def leave(self) -> None:
        """Gives an episode's place to the next in the queue."""
        progress()  # tells the runner that the job is not stuck while a long queue moves
        self.free += 1
        self._admit()

    def _admit(self) -> None:
        if self.free and self.waiting:
            self.free -= 1
            self.waiting.popleft().set_result(None)
