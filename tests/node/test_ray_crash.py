"""Which failures of a start are worth another try, from lines that Ray 2.61 wrote."""

import os
import shutil
import subprocess

import pytest

from clusterctl.node.cluster.ray_crash import Crash, CrashWatch

UNCAUGHT = """Traceback (most recent call last):
  File "/env/ray/dashboard/dashboard.py", line 339, in <module>
    loop.run_until_complete(dashboard.run())
RuntimeError: Module JobHead failed to start. Received EOF from pipe.
"""
CAUGHT = """Traceback (most recent call last):
  File "/env/ray/dashboard/modules/event/event_agent.py", line 77, in _get_dashboard_http_address
    raise ValueError("Dashboard http address not found in InternalKV.")
ValueError: Dashboard http address not found in InternalKV.
"""


@pytest.fixture
def logs(tmp_path):
    (folder := tmp_path / "session_latest/logs").mkdir(parents=True)
    return folder


def test_only_a_new_and_uncaught_error_counts_and_a_module_gives_its_own(tmp_path, logs):
    (logs / "dashboard.err").write_text(UNCAUGHT)
    watch = CrashWatch(tmp_path)
    (logs / "dashboard_agent.log").write_text(CAUGHT)
    watch.check(None)
    (logs / "dashboard.err").write_text(UNCAUGHT * 2)
    (logs / "dashboard_JobHead.err").write_text(CAUGHT)
    with pytest.raises(Crash, match="its dashboard died: ValueError: Dashboard http") as caught:
        watch.check(None)
    assert (caught.value.log.name, caught.value.timed_out) == ("dashboard_JobHead.err", False)


def test_a_raylet_that_met_a_time_out_is_worth_another_try(tmp_path, logs):
    watch, cause = CrashWatch(tmp_path), "Check failed: port.has_value() Timed out waiting for file"
    (logs / "raylet.out").write_text(
        f"[2026-12-30 01:32:18,001 C 69 69] (raylet) Please report this. {cause}\n"
    )
    (tmp_path / "raylet").symlink_to(shutil.which("sh"))
    with subprocess.Popen([tmp_path / "raylet", "-c", "exit 1"]) as child:
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        with pytest.raises(Crash) as caught:
            watch.check(os.getpid())
    assert str(caught.value).startswith(f"its raylet exited with status 1: {cause}. The node may be")
    assert caught.value.timed_out
