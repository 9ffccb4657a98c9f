"""The order of the queue, and runners that freeze."""

import json

import pytest

from tests.control.runs import kit
from tests.lab.machine import until

pytestmark = pytest.mark.slow
ALL_CPUS = {"needs": {"workers": 2, "cpus": 2}}


def queue(lab, name, command="true", **keys):
    command = f"echo {name} >> /mnt/shared/order; {command}"
    return kit.submit(lab, command, "--no-wait", name=name, **ALL_CPUS, **keys)["id"]


def freeze(lab, run):
    kit.send(
        lab["n1"],
        "STOP",
        [pid := json.loads((lab.run_dir(run) / "state.json").read_text())["runner"].split()[0]],
    )
    return pid


def test_a_higher_priority_goes_first_and_a_frozen_runner_is_passed(cluster):
    queue(cluster, "running", kit.gate("first"))
    frozen = queue(cluster, "frozen", priority=9)
    pid = freeze(cluster, frozen)
    last = queue(cluster, "low", priority=-1)
    queue(cluster, "high", priority=1)
    kit.open_gate(cluster, "first")
    cluster.run("logs", last, "-f")
    kit.send(cluster["n1"], "CONT", [pid])
    cluster.run("logs", frozen, "-f")
    assert (cluster.shared / "order").read_text().split() == ["running", "high", "low", "frozen"]


def test_a_frozen_runner_that_holds_what_others_wait_for_is_ended(cluster):
    frozen = queue(cluster, "holder", "sleep 9999")
    until(lambda: kit.pids(cluster["n1"], "sleep 9999"))
    freeze(cluster, frozen)
    cluster.run("logs", queue(cluster, "next"), "-f")
    until(lambda: kit.listed(cluster)[frozen]["status"] == "FAILED")
    assert "the runner freezes" in kit.listed(cluster)[frozen]["message"]
    assert not kit.pids(cluster["n1"], "sleep 9999")
