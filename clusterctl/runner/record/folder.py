"""The runner's access to its run folder: it takes the folder, and writes the state and the log."""

import contextlib
import os
import platform
import shutil
import time
from importlib import metadata
from pathlib import Path
from typing import IO, Self, Unpack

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
    def __init__(self, path: Path, secret_names: list[str]) -> None:
        """Open a folder without owning it. A runner uses `take`."""
        self.path = path
        self._secrets = secret_names
        self.state = run_state.read(path)
        self.lock: int  # the file descriptor of the run's lock; `take` sets it
        self.head = procs.identity(boot.raylet())
        self._log = LogWriter(path / protocol.LOG, secret_names)
        self._lost_recorded = 0

    @classmethod
    def take(cls, order: RunSpec) -> Self:
        """Make the folder, or take it over. A Refusal or an OSError leaves the run as it was."""
        folder = cls(Path(order["runs"]).expanduser() / order["id"], order["job"]["secrets"])
        if order["after"] is not None:
            folder._acquire(order, run_state.REVIVE if "revivals" in order else run_state.RESUME)
            return folder
        folder.path.mkdir(0o700, parents=True)
        try:
            folder._acquire(order, run_state.BEGIN)
        except OSError:
            shutil.rmtree(folder.path, ignore_errors=True)
            raise
        return folder

    def _acquire(self, spec: RunSpec, how: str) -> None:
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
                state["restarts"] += earlier["status"] == protocol.RUNNING
                return
            if how == run_state.BEGIN:
                self.path.chmod(accounts.MODES[spec["readers"]] | self.path.stat().st_mode & 0o2000)
            else:
                attempts.keep(self.path, earlier)
            state |= {"restarts": 0, "first_step": attempts.first_step(self.path)}
            state |= {"before": self._success(earlier)}
            file_io.write_json(self.path / protocol.ORDER_FILE, spec)
            stored = {key: spec[key] for key in ("id", "job", "asked", "set", "command", "bundles")}
            more = {"format": protocol.FORMAT, "attempt": state["attempt"], "versions": _versions()}
            more |= {"sources": spec["sources"]} if "sources" in spec else {}
            more |= {"record": spec["record"]} if "record" in spec else {}
            attempts.install(self.path, Path.cwd(), stored | more)
            file_io.delete(self.path / protocol.STOP)

    def _success(self, earlier: RunState) -> EarlierSuccess | None:
        if earlier.get("status") != protocol.SUCCEEDED:
            return None
        restored = earlier["before"] if earlier.get("undone") else None
        number = restored["attempt"] if restored else earlier.get("attempt", 1)
        results = attempts.results_digest(self.path)
        return {"attempt": number, "settings": earlier.get("settings", []), "results": results}

    def log(self, line: str) -> None:
        self._log.append(f"{line}\n".encode(errors="replace"))

    def keep_output(self, pipe: IO[bytes]) -> None:
        """Copy the pipe to the log by whole lines, so that no secret is split and missed."""
        rest = b""
        while piece := os.read(pipe.fileno(), 1 << 16):
            rest += piece
            end = len(rest) if len(rest) > 1 << 20 else max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
            self._log.append(rest[:end])  # a progress bar's line ends in \r
            rest = rest[end:]
        self._log.append(rest and rest + b"\n")

    def record(self, **changes: Unpack[RunState]) -> None:
        """Change the state of the live run. To end the run, use `record_outcome` and `end`."""
        self.state |= changes
        try:
            run_state.record(self.path, self.state, changes)
        except (Refusal, OSError) as error:  # `end` retries
            self.log(f"{protocol.WARNING}cannot record the run's state: {error}")

    def record_lost_lines(self) -> None:
        lost = self._log.lost_lines - self._lost_recorded
        if lost:
            self._lost_recorded += lost
            self.record(lost_lines=self.state.get("lost_lines", 0) + lost)

    def stop_asked(self) -> str | None:
        """Returns ASK or KILL if a user wants the run stopped."""
        stored = run_state.read(self.path)
        if "revision" not in stored and self.path.exists():  # the job has emptied its folder
            self.record()
        how = stored.get("stop")
        if how:
            with contextlib.suppress(OSError):  # engines that can save watch for this file
                (self.path / protocol.STOP).touch()
        return how

    def record_outcome(self, status: str, message: str) -> None:
        """Record the final status, which then holds even if the head goes down before `end`."""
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
        self.record(**undo | {"outcome": [status, run_state.clipped(message)]})

    def end(self) -> list[str]:
        """End the run with the recorded outcome, and return its status and message."""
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
        """Returns the engine's description of its failure, or else the end of its log."""
        error = redact.hide(file_io.tail(self.path / protocol.ERROR, 60).encode(), self._secrets).decode()
        ending = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
        return error or f"the job {ending}. Its log ends:\n{file_io.tail(self.path / protocol.LOG)}"


def _versions() -> dict[str, str]:
    found = {"clusterctl": __version__, "python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
