"""The runner on a Ray that lacks the private parts which it uses."""

import sys
from unittest.mock import MagicMock

import pytest

from clusterctl.node.jobs import boot
from clusterctl.runner import nodes
from clusterctl.runner.launch import cleanup
from clusterctl.runner.queue.admission import Obstacle, Ticket, WaitReason


@pytest.fixture
def ray(monkeypatch):
    ray = MagicMock()
    del ray._private
    node = {"Alive": True, "NodeID": "far", "NodeManagerAddress": "far", "Resources": {"GPU": 2}}
    ray.nodes.return_value = [node | {"Labels": {}}]
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setitem(sys.modules, "ray.util.placement_group", ray.util.placement_group)
    monkeypatch.setattr(nodes, "ray", ray)
    monkeypatch.setattr(nodes, "pinned", lambda node: {})
    return ray


def test_the_queue_still_counts_its_tickets(ray, tmp_path, monkeypatch):
    monkeypatch.setattr(boot, "raylet_flag", lambda name: str(tmp_path / "logs"))
    first, second, third = (Ticket(name, time, [{"GPU": 2}]) for time, name in enumerate("abc"))
    assert first.obstacle() is None
    assert second.obstacle() == Obstacle(WaitReason.RESOURCES, "waits for 2 GPU: in use by a")
    assert third.obstacle() == Obstacle(WaitReason.EARLIER_JOB, "waits behind b")


def test_the_clean_up_warns_and_still_ends_processes(ray, capsys):
    cleanup.clean_up("run")
    assert "cannot find the job's detached actors" in capsys.readouterr().out
    ray.get.assert_called_once()
