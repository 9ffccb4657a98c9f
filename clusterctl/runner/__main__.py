"""The entry point of every job. The runner runs on the head, holds no resources, and owns the run folder."""

import json
import os
import signal
import sys
import threading
import traceback
from functools import partial
from pathlib import Path

from clusterctl.common.runfolder import protocol, redact
from clusterctl.common.runfolder.spec import RunSpec
from clusterctl.node import Refusal
from clusterctl.node.host import procs
from clusterctl.node.jobs import job_variables
from clusterctl.node.runs import run_state
from clusterctl.runner import secrets
from clusterctl.runner.copies import recall_process
from clusterctl.runner.copies.backups import BackupKeeper
from clusterctl.runner.launch import trial
from clusterctl.runner.launch.engine_process import EngineProcess, job_python
from clusterctl.runner.queue import admission, gpu_access, recovery
from clusterctl.runner.queue.turn import QueuePlace
from clusterctl.runner.record import inputs, trackers
from clusterctl.runner.record.folder import RunFolder

# The engine's environment. It is copied from this process before connecting to Ray changes it.
ENVIRONMENT: dict[str, str] = {}


def try_job(spec: RunSpec) -> tuple[str | None, list[str]]:
    """Tests the job's data and reward before the run is touched. Returns the fault, if any, and warnings."""
    names = spec["job"]["secrets"]
    has_secrets = all(name in os.environ for name in names)
    if not spec.get("trial") or "revivals" in spec or not has_secrets:
        return None, []

    def stopped() -> bool:  # by `ray job stop`; the signal stays pending, for `await_sigterm`
        return signal.SIGTERM in signal.sigpending()

    env = ENVIRONMENT | {procs.RUN_MARK: spec["submission"]}
    request = {"job": spec["job"], "record": spec.get("record")}
    meanwhile = partial(admission.prepare, spec["bundles"])
    result, lines = trial.run(job_python(spec, env), request, env, Path.cwd(), stopped, meanwhile)
    if stopped():
        sys.exit(1)

    warnings = [line for line in lines if line.startswith(protocol.WARNING)]
    fault = redact.hide(result.get("error", "").encode(errors="replace"), names).decode()
    if fault and "exit_code" not in result:  # the trial itself broke, which says nothing of the job
        return None, [f"{protocol.WARNING}{' '.join(fault.split())}; the job goes on without it"]
    if fault:
        fault += "\nThe trial before the queue found this; --force skips it"
    return fault, warnings


def run(spec: RunSpec, folder: RunFolder, engine: EngineProcess, turn: QueuePlace) -> tuple[str, str]:
    """Runs the engine, and retries after each failure that the job allows. Returns a status and a message."""
    missing = [name for name in spec["job"]["secrets"] if name not in os.environ]
    if missing:
        message = f"the secret {missing[0]} is not set on the head; export it where Ray is started"
        return protocol.FAILED, message

    start = _first_start(spec)
    allowed = spec["job"]["recovery"]["max_failures"]
    failures = 0
    while not folder.stop_asked():
        folder.record(status=protocol.RUNNING, message="", failures=failures)
        obstacle = inputs.obstacle(spec, folder)
        if obstacle:
            return protocol.FAILED, obstacle

        code = engine.run(start, turn.key)
        outcome = _outcome(code, spec["resumes"], folder, engine.stuck)
        if outcome:
            return outcome

        evicted = engine.evicted
        # An unexplained signal may mean that the head is going down, which is no failure of the job.
        signalled = (code < 0 or code > 128) and not engine.stuck and not evicted
        leave_if_head_went_down(folder.head, run_state.HEAD_SECONDS if signalled else 0)
        engine.clean_up()
        leave_if_head_went_down(folder.head)

        start = protocol.RETRY
        failures += 1
        if evicted and (failures > allowed or not evicted.may_retry):
            return protocol.FAILED, evicted.message
        if failures > allowed or (spec["resumes"] and code == protocol.EXIT_FATAL):
            return protocol.FAILED, engine.stuck or folder.explain(code)

        ending = _how_it_ended(engine, code)
        folder.log(f"{protocol.WARNING}the job {ending}; {protocol.RETRY_MARKER} ({failures} of {allowed})")
        obstacle = recovery.next_turn(spec, folder, turn, failures)
        if obstacle:
            return protocol.FAILED, obstacle
    return protocol.STOPPED, ""


def _how_it_ended(engine: EngineProcess, code: int) -> str:
    """Returns a phrase on the engine's failed try, to follow "the job" in the log."""
    if engine.evicted:
        return engine.evicted.ending
    if engine.stuck:
        return "was stuck"
    return f"ended with status {code}"


def _first_start(spec: RunSpec) -> str:
    """Returns how the engine's first try starts: as a resume, as a retry after a revival, or afresh."""
    if spec["resume"]:
        return protocol.RESUME
    if "revivals" in spec:
        return protocol.RETRY
    return protocol.FRESH


def run_and_gather(
    spec: RunSpec, folder: RunFolder, engine: EngineProcess, turn: QueuePlace
) -> tuple[str, str]:
    """Calls `run`, and brings the run's files from other nodes to the run folder before and afterwards."""
    obstacle = recall_process.before_tries(folder.path, spec["command"], folder.log)
    if obstacle:
        return protocol.FAILED, obstacle
    status, message = run(spec, folder, engine, turn)
    return recall_process.after_tries(folder.path, status, message, folder.log, engine.clean_up)


def _outcome(code: int, saves: bool, folder: RunFolder, stuck: str) -> tuple[str, str] | None:
    """Returns the run's final status and message after the engine exits, or None if the exit was a failure.

    `saves` says whether the engine saves a checkpoint when asked to stop. `stuck` is the stall message.
    """
    stop = folder.stop_asked()
    if code == 0 and (saves or not stop):
        return protocol.SUCCEEDED, ""
    if stop == run_state.KILL and code == -signal.SIGKILL:
        return protocol.STOPPED, run_state.UNSAVED

    stopped_on_request = saves and code == protocol.EXIT_STOPPED and (folder.path / protocol.STOP).exists()
    if not stop and not stopped_on_request:
        return None
    if stuck:
        return protocol.STOPPED, stuck
    if saves and code != protocol.EXIT_STOPPED:
        return protocol.STOPPED, folder.explain(code)
    return protocol.STOPPED, ""


def leave_if_head_went_down(head: str | None, seconds: float = 0) -> None:
    """Exits this process if the head's raylet ends within `seconds`.

    The run is not marked as ended, so that the next head submits it again.
    """
    if not procs.outlives(head, seconds):
        os._exit(1)


def await_sigterm(folder: RunFolder) -> None:
    """Handles SIGTERM, in a thread of its own.

    A SIGTERM from Ray's job supervisor means `ray job stop`, so the run is asked to stop. A SIGTERM from any
    other sender ends the runner at once, like SIGKILL.
    """
    parent = os.getppid()
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid == parent:
        run_state.stop(str(folder.path), folder.state.get("attempt", 1))
    os._exit(1)


def _load_spec() -> RunSpec:
    """Reads the spec from the job's package. Exits if the job's variables have not reached this process."""
    spec: RunSpec = json.loads(Path(protocol.PACKAGED_SPEC).read_bytes())
    missing = job_variables.missing(spec["job"]["env"], os.environ)
    if missing:
        sys.exit(
            f"{protocol.REFUSED}env.{missing[0]} did not reach the job, since bash did not read BASH_ENV; "
            "start Ray without POSIXLY_CORRECT, or set the variable in the inventory's [env]"
        )

    return spec


def _take_folder(spec: RunSpec) -> RunFolder:
    """Takes the run folder for this runner, or exits with the reason why that is impossible."""
    try:
        return RunFolder.take(spec)
    except Refusal as error:
        sys.exit(f"{protocol.REFUSED}{error}")
    except OSError as error:
        sys.exit(f"cannot write the run folder: {error}. Check `storage` or `data_dir` in the inventory")


def main() -> int:
    """Takes the run folder, runs the job to its end, and returns the runner's exit status."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    spec = _load_spec()
    secrets.load()
    ENVIRONMENT.update(os.environ | gpu_access.for_driver(spec))
    inputs.fix(spec)
    fault, warnings = try_job(spec)
    if fault and spec["resume"]:  # Ray keeps only the last lines of a job's output
        sys.exit(f"{protocol.REFUSED}{' '.join(fault.split())}")

    folder = _take_folder(spec)
    threading.Thread(target=await_sigterm, args=(folder,), daemon=True).start()
    for line in warnings:
        folder.log(line)
    if fault:
        folder.log(f"error: {fault}")

    engine = EngineProcess(spec, folder, ENVIRONMENT)
    backups = BackupKeeper(spec, folder)
    try:
        if fault:
            folder.record_outcome(protocol.FAILED, fault)
        else:
            turn = recovery.first_turn(spec, folder)
            engine.variables = turn.variables
            backups.start()
            with trackers.publishing(folder.path, spec["job"], folder.log):
                status, message = run_and_gather(spec, folder, engine, turn)
                folder.record_outcome(status, message)
    except Exception as error:
        leave_if_head_went_down(folder.head, run_state.HEAD_SECONDS)
        folder.log(traceback.format_exc())
        folder.record_outcome(protocol.FAILED, f"its runner on the head failed: {error}")
    engine.clean_up()

    backups.finish()
    status, message = folder.end()
    print(f"{status} {message}\nThe job's output is in {folder.path / protocol.LOG}")
    return 0 if status == protocol.SUCCEEDED else 1


if __name__ == "__main__":
    sys.exit(main())
