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
    """For a job's `pip`, Ray has built an environment and activated it."""
    return f"{env['VIRTUAL_ENV']}/bin/python" if spec["job"].get("pip") else sys.executable


class EngineProcess:
    def __init__(self, spec: RunSpec, folder: RunFolder, env: dict[str, str]) -> None:
        self._spec = spec
        self._folder = folder
        self._mark = spec["submission"]
        config = json.loads(env.get(JOB_CONFIG, '{"runtime_env": {}}'))
        config["runtime_env"].setdefault("env_vars", {})[procs.RUN_MARK] = self._mark
        config["runtime_env"]["env_vars"] |= gpu_access.for_workers()
        if "sources" in spec:
            config["runtime_env"]["env_vars"][protocol.HEAD] = env["RAY_ADDRESS"]
        stacks = watchdog.stack_variables(spec)
        config["runtime_env"]["env_vars"] = watchdog.with_startup(config["runtime_env"]["env_vars"] | stacks)
        env = watchdog.with_startup(env | stacks, str(Path(watchdog.STARTUP).absolute()))
        self._env = env | {JOB_CONFIG: json.dumps(config), procs.RUN_MARK: self._mark}
        self._env[protocol.RUN_DIR] = str(folder.path)
        if spec["job"].get("pip"):
            self._env["PATH"] = f"{env['VIRTUAL_ENV']}/bin:{env['PATH']}"
        program, *arguments = spec["command"]
        self._command = [job_python(spec, env) if program == "python" else program, *arguments]
        self._ray_logs = Path(boot.raylet_flag("log_dir"))
        self.variables: dict[str, str] = {}  # that name the GPUs which the job was given
        self.stuck = ""  # the message, if the last `run` was ended for making no progress
        self.evicted: gpu_access.Eviction | None = None  # if the GPU broker had the last `run` ended
        self._drivers_before: set[Path] | None = None

    def run(self, start: str, lease_key: str) -> int:
        """Returns the engine's exit status, once its processes on the head are gone. See `clean_up`."""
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
        told = self._spec["resumes"]  # such an engine watches for the request itself
        watch = watchdog.StallWatch(self._spec, folder)
        self.stuck = ""
        self.evicted = None
        while (code := process.wait(0.3)) is None:
            self.evicted = self.evicted or gpu_access.eviction(self._mark, lease_key)
            self._log_steps(steps)
            folder.record_lost_lines()
            self.stuck = self.stuck or watch.announce()
            how = folder.stop_asked()
            if how == run_state.KILL or self.stuck or self.evicted:
                process.send(signal.SIGKILL)
            elif how and not told:
                told = True
                process.send(signal.SIGTERM)
        watch.close()
        saving.close()
        if code and not self.evicted:  # the broker itself kills the job of a runner that was frozen
            self.evicted = gpu_access.eviction(self._mark, lease_key)
        procs.end(self._mark, [None], mark=procs.RUN_MARK)
        reader.join(10)
        self._log_steps(steps)
        return code

    def _log_steps(self, steps: StepLines | None) -> None:
        for line in steps.new() if steps else ():
            self._folder.log(line)

    def clean_up(self) -> None:
        """End the engine's processes on the other nodes. It has none there unless it connected to Ray."""
        before = self._drivers_before
        self._drivers_before = None
        if before is None or self._drivers() == before:
            return
        done = subprocess.run(cleanup.command(self._mark), capture_output=True, text=True, errors="replace")
        if done.returncode or done.stdout:
            cause = (done.stdout or done.stderr.strip().rpartition("\n")[2] or "Ray did not answer").strip()
            self._folder.log(f"{protocol.WARNING}some of the job's processes may be left: {cause}")

    def _drivers(self) -> set[Path]:
        return set(self._ray_logs.glob("python-core-driver-*"))
