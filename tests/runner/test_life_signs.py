"""A helper process of the runner that freezes or dies is replaced."""

import subprocess
import sys

import pytest

from clusterctl.runner import life_signs
from clusterctl.runner.copies import recall_process
from tests.lab import REPO

# The first of these freezes, the second dies, and the third replies.
HELPER = f"""
import os, pathlib, signal, sys
count = pathlib.Path(sys.argv[1], "count")
count.write_text(tries := (count.read_text() if count.exists() else "") + "x")
print(flush=True)
if len(tries) < 3:
    os.kill(os.getpid(), signal.SIGSTOP if len(tries) == 1 else signal.SIGKILL)
print('{recall_process.REPLY}"on n2"')
"""


def test_a_recall_that_freezes_or_dies_is_replaced(tmp_path, monkeypatch):
    (tmp_path / "helper.py").write_text(HELPER)
    (tmp_path / ".working-copies.json").write_text('{"copies": [{"state": "ahead"}]}')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(recall_process, "MODULE", "helper")
    monkeypatch.setattr(life_signs, "SILENT_SECONDS", 2)
    outcome = recall_process.after_tries(tmp_path, "SUCCEEDED", "", pytest.fail, lambda: None)
    assert outcome == ("FAILED", "the job has finished, but on n2")


def test_signs_of_life_are_not_lines():
    program = "from clusterctl.runner import life_signs; life_signs.show(); print('done')"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, cwd=REPO) as helper:
        assert [*life_signs.lines(helper.stdout)] == ["done"]
