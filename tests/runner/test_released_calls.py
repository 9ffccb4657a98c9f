"""The runner's functions, called with the arguments of the first release."""

import json
import os

import pytest

from clusterctl.node import run_state
from clusterctl.runner import __main__ as runner
from clusterctl.runner import cleanup
from clusterctl.runner.folder import RunFolder


@pytest.fixture
def spec(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    monkeypatch.chdir(tmp_path / "code")
    monkeypatch.setattr(cleanup, "command", lambda submission: ["true"])  # there is no Ray here
    monkeypatch.setattr(runner, "ENVIRONMENT", {"PATH": os.defpath, "WORD": "hello"})
    return {
        "id": "run",
        "submission": f"run-{os.urandom(8).hex()}",
        "after": None,
        "cluster": "lab",
        "runs": str(tmp_path / "runs"),
        "readers": "owner",
        "asked": {},
        "job": {"name": "job", "secrets": [], "recovery": {"max_failures": 0}},
        "set": [],
        "settings": [],
        "command": ["sh", "-c", 'echo "$WORD $CLUSTERCTL_START"; test "$CLUSTERCTL_START" = fresh'],
        "bundles": [],
        "resume": False,
        "resumes": False,
    }


def test_a_run_is_taken_run_and_ended(spec):
    folder = RunFolder.take(spec)
    assert runner.attempt(spec, folder, "retry") == 1
    assert runner.run(spec, folder) == ("SUCCEEDED", "")
    assert (folder.path / "log.txt").read_text() == "hello retry\nhello fresh\n"
    folder.record(status="SUCCEEDED", message="done")
    state = run_state.read(folder.path)
    assert (state["status"], state["message"]) == ("SUCCEEDED", "done")


def test_a_terminated_run_stops_before_its_engine_starts(spec):
    folder = RunFolder.take(spec)
    runner.terminated(folder)
    assert RunFolder(folder.path, []).stop_asked()
    assert runner.run(spec, folder) == ("STOPPED", "")
    assert not (folder.path / "log.txt").exists()


def test_a_folder_that_is_not_taken_still_logs_and_records(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "sesame")
    folder = RunFolder(tmp_path, ["KEY"])
    folder.log("open sesame")
    folder.record(status="RUNNING")
    assert (tmp_path / "log.txt").read_text() == "open [KEY]\n"
    assert json.loads((tmp_path / "state.json").read_text()) == {"status": "RUNNING"}
    assert not folder.stop_asked()
