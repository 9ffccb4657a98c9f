"""Runs a job's engine on the head, and ends all of its processes afterwards."""

import json
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.spec import RunSpec
from clusterctl.common.runfolder.steps import StepLines
from clusterctl.node.host import procs
from clusterctl.node.jobs import boot, subreaper
from clusterctl.node.runs import run_state
from clusterctl.runner.launch import cleanup, one_node
from clusterctl.runner.queue import gpu_access
from clusterctl.runner.record.folder import RunFolder
from clusterctl.runner.stalls import watchdog
from clusterctl.runner.stalls.save_watch import SaveWatch

JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # from which a driver takes the variables of its workers


def job_python(spec: RunSpec, env: Mapping[str, str]) -> str:
    """Returns the job's Python: that of the environment which Ray built for the job's `pip`, or else ours."""
    return f"{env['VIRTUAL_ENV']}/bin/python" if spec["job"].get("pip") else sys.executable


def _environment(spec: RunSpec, folder: Path, base: dict[str, str]) -> dict[str, str]:
    """Returns the engine's environment, which also carries the variables for the engine's Ray workers."""
    stacks = watchdog.stack_variables(spec)

    config = json.loads(base.get(JOB_CONFIG, '{"runtime_env": {}}'))
    for_workers = config["runtime_env"].get("env_vars", {})
    for_workers[procs.RUN_MARK] = spec["submission"]
    for_workers |= gpu_access.for_workers()
    if "sources" in spec:
        for_workers[protocol.HEAD] = base["RAY_ADDRESS"]
    config["runtime_env"]["env_vars"] = watchdog.with_startup(for_workers | stacks)

    env = watchdog.with_startup(base | stacks, str(Path(watchdog.STARTUP).absolute()))
    env[JOB_CONFIG] = json.dumps(config)
    env[procs.RUN_MARK] = spec["submission"]
    env[protocol.RUN_DIR] = str(folder)
    if spec["job"].get("pip"):
        env["PATH"] = f"{base['VIRTUAL_ENV']}/bin:{base['PATH']}"
    return env


class EngineProcess:
    """The job's engine as a child process of the runner. Each call of `run` is one try."""

    def __init__(self, spec: RunSpec, folder: RunFolder, env: dict[str, str]) -> None:
        self._spec = spec
        self._folder = folder
        self._mark = spec["submission"]
        self._env = _environment(spec, folder.path, env)
        program, *arguments = spec["command"]
        self._command = [job_python(spec, env) if program == "python" else program, *arguments]
        self._ray_logs = Path(boot.raylet_flag("log_dir"))

        self.variables: dict[str, str] = {}  # the variables that name the job's GPUs and seats
        self.stuck = ""  # the message, if the last `run` was ended for making no progress
        self.evicted: gpu_access.Eviction | None = None  # if the GPU broker had the last `run` ended
        self._drivers_before: set[Path] | None = None

    def run(self, start: str, lease_key: str) -> int:
        """Runs the engine once, and returns its exit status when its processes on the head are gone.

        Meanwhile it logs the output, and ends the engine on a stop, a stall or an eviction. `clean_up` ends
        the processes on other nodes.
        """
        folder = self._folder
        (folder.path / protocol.ERROR).unlink(missing_ok=True)
        self._drivers_before = self._drivers()
        env = self._env | self.variables | {protocol.START: start}
        env |= one_node.head_variables(self._spec, self.variables)

        saving = SaveWatch(self._spec, folder.path)
        steps = None if self._spec["job"].get("engine") == "command" else StepLines(folder.path)
        process = subreaper.Command(self._command, env, cleanup.command(self._mark), folder.lock)
        reader = threading.Thread(target=folder.keep_output, args=(process.output,), daemon=True)
        reader.start()

        watch = watchdog.StallWatch(self._spec, folder)
        code = self._supervise(process, watch, steps, lease_key)

        watch.close()
        saving.close()
        if code and not self.evicted:  # the broker itself kills the job of a runner that was frozen
            self.evicted = gpu_access.eviction(self._mark, lease_key)
        procs.end(self._mark, [None], mark=procs.RUN_MARK)
        reader.join(10)
        self._log_steps(steps)
        return code

    def _supervise(
        self, process: subreaper.Command, watch: watchdog.StallWatch, steps: StepLines | None, lease_key: str
    ) -> int:
        """Waits for the engine's exit status, and signals the engine on a stop, a stall or an eviction."""
        told = self._spec["resumes"]  # an engine that can resume watches for a stop request itself
        self.stuck = ""
        self.evicted = None

        while True:
            code = process.wait(0.3)
            if code is not None:
                return code

            if not self.evicted:
                self.evicted = gpu_access.eviction(self._mark, lease_key)
            self._log_steps(steps)
            self._folder.record_lost_lines()
            if not self.stuck:
                self.stuck = watch.announce()

            how = self._folder.stop_asked()
            if how == run_state.KILL or self.stuck or self.evicted:
                process.send(signal.SIGKILL)
            elif how and not told:
                told = True
                process.send(signal.SIGTERM)

    def _log_steps(self, steps: StepLines | None) -> None:
        """Writes a line to the run's log for each training step that has ended since the last call."""
        if not steps:
            return
        for line in steps.new():
            self._folder.log(line)

    def clean_up(self) -> None:
        """Ends the engine's processes on the other nodes. It has none there unless it connected to Ray."""
        before = self._drivers_before
        self._drivers_before = None
        if before is None or self._drivers() == before:
            return

        done = subprocess.run(cleanup.command(self._mark), capture_output=True, text=True, errors="replace")
        if done.returncode or done.stdout:
            last_error = done.stderr.strip().rpartition("\n")[2]
            cause = (done.stdout or last_error or "Ray did not answer").strip()
            self._folder.log(f"{protocol.WARNING}some of the job's processes may be left: {cause}")

    def _drivers(self) -> set[Path]:
        """Returns the log files of Ray's drivers on the head. A new file shows that a process connected to
        Ray.
        """
        return set(self._ray_logs.glob("python-core-driver-*"))
