"""Tests which of clusterctl's own files are sent with a job."""

import clusterctl
from clusterctl.control.ray import job_package


def test_the_starter_job_of_an_installed_wheel_is_not_sent(tmp_path, monkeypatch):
    package = tmp_path / "clusterctl"
    for name in ("__init__.py", "runner/nodes.py", "starter/examples/demo/reward.py"):
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).touch()
    monkeypatch.setattr(clusterctl, "__file__", str(package / "__init__.py"))

    assert set(job_package.our_code()) == {"clusterctl/__init__.py", "clusterctl/runner/nodes.py"}
