"""Every job's entry point. It runs on the head, holds no resources, and owns the run folder."""

import base64
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from typing import Any

from clusterctl.runner import protocol
from clusterctl.runner.folder import RunFolder


def run(order: dict[str, Any], folder: RunFolder) -> tuple[str, str]:
    """Start the engine, and again after each failure that the job allows. Returns a status and a message."""
    start = protocol.RESUME if order["resume"] else protocol.FRESH
    allowed = order["job"]["recovery"]["max_failures"]
    failures = 0
    while True:
        folder.record(status=protocol.RUNNING, failures=failures)
        code = attempt(order, folder, start)
        if code == 0 and (order["resumes"] or not folder.stop_asked()):
            return protocol.SUCCEEDED, ""
        if folder.stop_asked():
            saved = order["resumes"] and code == protocol.EXIT_STOPPED
            return protocol.STOPPED, "" if saved or not order["resumes"] else folder.explain(code)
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
    (folder.path / protocol.ERROR).unlink(missing_ok=True)
    with (folder.path / protocol.LOG).open("ab") as log:
        engine = subprocess.Popen(
            [sys.executable if program == "python" else program, *arguments],
            env=os.environ | {protocol.RUN_DIR: str(folder.path), protocol.START: start},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    told = order["resumes"]  # such an engine watches for the request itself
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return engine.wait(0.2)
        if not told and folder.stop_asked():
            told = True
            os.killpg(0, signal.SIGTERM)  # Ray gives each job a process group of its own


def main() -> int:
    order = json.loads(base64.b64decode(os.environ.pop(protocol.ORDER)))
    try:
        folder = RunFolder.take(order)
    except OSError as error:
        sys.exit(f"cannot write the run folder: {error}. Check `storage` or `data_dir` in the inventory")
    signal.signal(signal.SIGTERM, lambda *_: (folder.path / protocol.STOP).touch())
    status, message = run(order, folder)
    folder.record(status=status, message=message, ended=time.time())
    print(f"{status} {message}\nThe job's output is in {folder.path / protocol.LOG}")
    return 0 if status == protocol.SUCCEEDED else 1


if __name__ == "__main__":
    sys.exit(main())
