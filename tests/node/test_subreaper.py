"""A command that is asked to end."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.lab import REPO

# The subreaper's loop, with no patience for processes that were not asked.
WATCH = """
import socket, subprocess, sys
from clusterctl.node.host import procs; from clusterctl.node.jobs import subreaper
subreaper.SAVE_SECONDS = 0.2
procs.adopt_orphans()
subreaper.signal.signal(15, lambda *_: None)
subreaper._run({"args": ["sh", "-c", sys.argv[1]]}, socket.socket(fileno=0))
"""
SAVES = """import signal, sys, time
signal.signal(15, lambda *_: (time.sleep(1.5), print("saved", flush=True), sys.exit()))
print("ready", flush=True)
time.sleep(60)
"""


@pytest.mark.timeout(60)
@pytest.mark.parametrize(("then", "said"), [([], b"saved\n"), ([signal.SIGKILL], b"")])
def test_a_program_below_a_shell_may_save_until_it_is_killed(tmp_path, then, said):
    (tmp_path / "saves.py").write_text(SAVES)
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-c", WATCH, f"{sys.executable} {tmp_path}/saves.py; true"]
    options = {"env": os.environ | {"PYTHONPATH": str(REPO)}, "stdin": theirs, "stdout": subprocess.PIPE}
    with ours, theirs, subprocess.Popen(command, **options) as watcher:
        assert watcher.stdout.readline() == b"ready\n"
        ours.sendall(bytes([signal.SIGTERM, *then]))
        assert watcher.stdout.read() == said
