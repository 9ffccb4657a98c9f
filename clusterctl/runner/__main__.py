"""Every job's entry point. It runs on the head, holds no resources, and owns the run folder."""

import base64
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from typing import Any

from clusterctl.node import boot
from clusterctl.runner import boards, protocol, secrets
from clusterctl.runner.folder import RunFolder
from clusterctl.runner.queue import Ticket

ENVIRONMENT: dict[str, str] = {}  # as it was before the queue connected to Ray


def await_turn(order: dict[str, Any], folder: RunFolder) -> object:
    """Returns the ticket, which holds the job's place for as long as it is kept."""
    if not order["bundles"]:
        return None
    ticket = Ticket(order["id"], folder.state["queued"], order["bundles"])
    while not folder.stop_asked() and (obstacle := ticket.obstacle()):
        if folder.state["message"] != obstacle:
            folder.record(status=protocol.QUEUED, message=obstacle)
        time.sleep(0.5)
    return ticket


def run(order: dict[str, Any], folder: RunFolder) -> tuple[str, str]:
    """Start the engine, and again after each failure that the job allows. Returns a status and a message."""
    if missing := [name for name in order["job"]["secrets"] if name not in os.environ]:
        return (
            protocol.FAILED,
            f"the secret {missing[0]} is not set on the head; export it where Ray is started",
        )
    if folder.stop_asked():
        return protocol.STOPPED, ""
    start = (
        protocol.RESUME if order["resume"] else protocol.RETRY if order.get("revivals") else protocol.FRESH
    )
    allowed = order["job"]["recovery"]["max_failures"]
    failures = 0
    while True:
        folder.record(status=protocol.RUNNING, message="", failures=failures)
        code = attempt(order, folder, start)
        if code == 0 and (order["resumes"] or not folder.stop_asked()):
            return protocol.SUCCEEDED, ""
        if folder.stop_asked():
            saved = order["resumes"] and code == protocol.EXIT_STOPPED
            return protocol.STOPPED, "" if saved or not order["resumes"] else folder.explain(code)
        leave_if_head_went_down()
        failures += 1
        if failures > allowed or (order["resumes"] and code == protocol.EXIT_FATAL):
            return protocol.FAILED, folder.explain(code)
        folder.log(
            f"{protocol.WARNING}the job ended with status {code}; starting it again ({failures} of {allowed})"
        )
        start = protocol.RETRY
        time.sleep(min(2**failures / 2, 30))


def attempt(order: dict[str, Any], folder: RunFolder, start: str) -> int:
    program, *arguments = order["command"]
    python, variables = sys.executable, {protocol.RUN_DIR: str(folder.path), protocol.START: start}
    if order["job"].get("pip"):  # Ray has built an environment for the job, and activated it
        python = f"{os.environ['VIRTUAL_ENV']}/bin/python"
        variables["PATH"] = f"{os.environ['VIRTUAL_ENV']}/bin:{os.environ['PATH']}"
    (folder.path / protocol.ERROR).unlink(missing_ok=True)
    engine = subprocess.Popen(
        [python if program == "python" else program, *arguments],
        env=ENVIRONMENT | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    reader = threading.Thread(target=folder.keep_output, args=(engine.stdout,), daemon=True)
    reader.start()
    told = order["resumes"]  # such an engine watches for the request itself
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            engine.wait(0.2)
            reader.join(2)  # something that the engine left behind may hold the pipe
            return engine.returncode
        if not told and folder.stop_asked():
            told = True
            os.killpg(0, signal.SIGTERM)  # Ray gives each job a process group of its own


def leave_if_head_went_down() -> None:
    """Then the run must stay unfinished, for the next head to take up."""
    if not boot.raylet_flag("log_dir"):
        os._exit(1)


def terminated(folder: RunFolder) -> None:
    """SIGTERM comes from Ray's stop, which kills 3 s later, or from a machine that is shutting down."""
    if not folder.stop_asked():
        time.sleep(1)
        leave_if_head_went_down()
        (folder.path / protocol.STOP).touch()
        folder.record(status=protocol.STOPPED, ended=time.time())


def main() -> int:
    order = json.loads(base64.b64decode(os.environ.pop(protocol.ORDER)))
    try:
        folder = RunFolder.take(order)
    except OSError as error:
        sys.exit(f"cannot write the run folder: {error}. Check `storage` or `data_dir` in the inventory")
    secrets.load()
    ENVIRONMENT.update(os.environ)
    _ticket = await_turn(order, folder)
    signal.signal(signal.SIGTERM, lambda *_: terminated(folder))
    with boards.publishing(folder.path, order["job"], folder.log):
        status, message = run(order, folder)
    folder.record(status=status, message=message, ended=time.time())
    print(f"{status} {message}\nThe job's output is in {folder.path / protocol.LOG}")
    return 0 if status == protocol.SUCCEEDED else 1


if __name__ == "__main__":
    sys.exit(main())
