"""Reading the current status of a run whose folder was emptied or deleted."""

from types import SimpleNamespace

import pytest

from clusterctl.control.runs import runs
from clusterctl.control.runs.target import Target
from clusterctl.node.runs import run_state


def test_a_live_job_that_has_emptied_its_folder_is_still_running(tmp_path):
    job = {"submission_id": "run", "status": "RUNNING", "message": ""}
    store = SimpleNamespace(remote=lambda call: lambda path, *args: call(str(tmp_path / path), *args))
    target = Target(store, SimpleNamespace(job=lambda submission: job), "lab")
    run = runs.Run("run", "job", "RUNNING", "", 0, None, "run", has_folder=True)
    (tmp_path / "run").mkdir()
    assert runs.refresh(target, run) == run
    (tmp_path / "run/state.json").write_text('{"epoch": 3}')
    assert runs.refresh(target, run) == run

    job["status"] = "FAILED"  # now no runner will write the state again
    assert runs.refresh(target, run).status == run_state.UNKNOWN
    (tmp_path / "run/state.json").unlink()
    with pytest.raises(runs.Gone):
        runs.refresh(target, run)
