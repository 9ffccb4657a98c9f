"""The runner's access to its run folder: it takes the folder, and writes the state and the log."""

import contextlib
import os
import platform
import shutil
import stat
import time
from importlib import metadata
from pathlib import Path
from typing import IO, Any, Self, Unpack

from clusterctl import __version__
from clusterctl.common.runfolder import protocol, redact
from clusterctl.common.runfolder.spec import RunSpec
from clusterctl.node import Refusal
from clusterctl.node.files import file_io
from clusterctl.node.host import procs
from clusterctl.node.host.runtime import PACKAGES
from clusterctl.node.jobs import boot
from clusterctl.node.runs import accounts, run_state
from clusterctl.node.runs.run_state import EarlierSuccess, RunState
from clusterctl.runner.record import attempts
from clusterctl.runner.record.log import LogWriter

END_SECONDS = 3600  # to wait for room on a file system that needs some even to overwrite a file


class RunFolder:
    """A run's folder on the head, through which the runner writes the run's state and log."""

    def __init__(self, path: Path, secret_names: list[str]) -> None:
        """Opens a run folder without locking it. A runner uses `take` instead."""
        self.path = path
        self._secrets = secret_names
        self.state = run_state.read(path)
        self.lock: int  # the file descriptor of the run's lock; `take` sets it
        self.head = procs.identity(boot.raylet())
        self._log = LogWriter(path / protocol.LOG, secret_names)
        self._lost_recorded = 0

    @classmethod
    def take(cls, spec: RunSpec) -> Self:
        """Creates the run folder, or takes over an existing one, and locks it for this runner.

        After a Refusal or an OSError, the run is as it was before.
        """
        folder = cls(Path(spec["runs"]).expanduser() / spec["id"], spec["job"]["secrets"])
        if spec["after"] is not None:
            how = run_state.REVIVE if "revivals" in spec else run_state.RESUME
            folder._acquire(spec, how)
            return folder

        folder.path.mkdir(0o700, parents=True)
        try:
            folder._acquire(spec, run_state.BEGIN)
        except OSError:
            shutil.rmtree(folder.path, ignore_errors=True)
            raise
        return folder

    def _acquire(self, spec: RunSpec, how: str) -> None:
        """Locks the run and records this submission in its state. `how` is BEGIN, RESUME or REVIVE.

        Unless the run is revived, it also stores the new attempt's spec, job and code.
        """
        facts = RunState(submission=spec["submission"], cluster=spec["cluster"], settings=spec["settings"])
        supervised = os.environ.get(procs.MARK) == spec["cluster"]
        facts |= {"name": spec["job"]["name"], "head": self.head, "supervised": supervised}
        facts["sources"] = protocol.source_runs(spec)
        if "owner" in spec:
            facts["owner"] = spec["owner"]
        if "sweep" in spec:
            facts["sweep"] = spec["sweep"]

        with run_state.acquire(self.path, how, spec["after"], facts) as (earlier, state, self.lock):
            self.state = state
            if how == run_state.REVIVE:
                if earlier["status"] == protocol.RUNNING:
                    state["restarts"] += 1
                return

            if how == run_state.BEGIN:
                setgid = self.path.stat().st_mode & stat.S_ISGID
                self.path.chmod(accounts.MODES[spec["readers"]] | setgid)
            else:
                attempts.keep(self.path, earlier)

            state |= {"restarts": 0, "first_step": attempts.first_step(self.path)}
            state |= {"before": self._success(earlier)}
            file_io.write_json(self.path / protocol.SPEC_FILE, spec)
            attempts.install(self.path, Path.cwd(), _stored_job(spec, state["attempt"]))
            file_io.delete(self.path / protocol.STOP)

    def _success(self, earlier: RunState) -> EarlierSuccess | None:
        """Describes the run's earlier success, so that a failed resume can be undone. None if it had no
        success.
        """
        if earlier.get("status") != protocol.SUCCEEDED:
            return None
        restored = earlier["before"] if earlier.get("undone") else None
        number = restored["attempt"] if restored else earlier.get("attempt", 1)
        results = attempts.results_digest(self.path)
        return {"attempt": number, "settings": earlier.get("settings", []), "results": results}

    def log(self, line: str) -> None:
        """Appends a line to the run's log, with secrets hidden."""
        self._log.append(f"{line}\n".encode(errors="replace"))

    def keep_output(self, pipe: IO[bytes]) -> None:
        """Copies a pipe to the run's log until the pipe closes.

        It writes whole lines, so that no secret is split between two writes and escapes being hidden.
        """
        rest = b""
        while piece := os.read(pipe.fileno(), 1 << 16):
            rest += piece
            end = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1  # a progress bar's line ends in \r
            if len(rest) > 1 << 20:  # a very long line is written in pieces
                end = len(rest)
            self._log.append(rest[:end])
            rest = rest[end:]
        self._log.append(rest + b"\n" if rest else b"")

    def record(self, **changes: Unpack[RunState]) -> None:
        """Changes the stored state of the live run. To end the run, use `record_outcome` and `end`."""
        self.state |= changes
        try:
            run_state.record(self.path, self.state, changes)
        except (Refusal, OSError) as error:  # `end` retries
            self.log(f"{protocol.WARNING}cannot record the run's state: {error}")

    def record_lost_lines(self) -> None:
        """Adds to the run's state the number of log lines that could not be written since the last call."""
        lost = self._log.lost_lines - self._lost_recorded
        if lost:
            self._lost_recorded += lost
            self.record(lost_lines=self.state.get("lost_lines", 0) + lost)

    def stop_asked(self) -> str | None:
        """Returns ASK or KILL if a user wants the run stopped, and then also creates the run's stop file."""
        stored = run_state.read(self.path)
        if "revision" not in stored and self.path.exists():  # the job has emptied its folder
            self.record()
        how = stored.get("stop")
        if how:
            with contextlib.suppress(OSError):  # engines that can save watch for this file
                (self.path / protocol.STOP).touch()
        return how

    def record_outcome(self, status: str, message: str) -> None:
        """Records the run's final status, which then holds even if the head goes down before `end`.

        If a resume of a successful run fails without changing any result, the resume is undone and the run
        stays SUCCEEDED.
        """
        before = self.state.get("before")
        undo = RunState()
        if status == protocol.FAILED and before and before["results"] == attempts.results_digest(self.path):
            with contextlib.suppress(OSError):
                ending = RunState(status=status, message=message, ended=time.time())
                attempts.keep(self.path, self.state | ending)
                attempts.restore(self.path, before["attempt"])
            undo = {"undone": True, "settings": before["settings"]}
            status = protocol.SUCCEEDED
            message = f"a resume failed, and changed no result: {message}"
        changes = undo | {"outcome": [status, run_state.clipped(message)]}
        self.record(**changes)

    def end(self) -> list[str]:
        """Ends the run with the recorded outcome, and returns its status and message.

        If the disk is full, it retries for up to END_SECONDS.
        """
        self._log.append(b"")  # marks a gap in the log, if there is room by now
        self.record_lost_lines()
        outcome = self.state["outcome"]
        deadline = time.monotonic() + END_SECONDS
        assert outcome
        while True:
            try:
                run_state.end(self.path, self.state, self.lock, outcome)
                return outcome
            except OSError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(1)

    def explain(self, code: int) -> str:
        """Returns a message for a failed engine: the text of its error file, or else the end of the log."""
        written = file_io.tail(self.path / protocol.ERROR, 60)
        error = redact.hide(written.encode(), self._secrets).decode()
        if error:
            return error

        ending = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
        return f"the job {ending}. Its log ends:\n{file_io.tail(self.path / protocol.LOG)}"


def _stored_job(spec: RunSpec, attempt: int) -> dict[str, Any]:
    """Returns the contents of job.json for an attempt."""
    stored: dict[str, Any] = {key: spec[key] for key in ("id", "job", "asked", "set", "command", "bundles")}
    stored |= {"format": protocol.FORMAT, "attempt": attempt, "versions": _versions()}
    if "sources" in spec:
        stored["sources"] = spec["sources"]
    if "record" in spec:
        stored["record"] = spec["record"]
    return stored


def _versions() -> dict[str, str]:
    """Returns the versions of clusterctl, of Python and of the main packages in the runtime."""
    found = {"clusterctl": __version__, "python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
