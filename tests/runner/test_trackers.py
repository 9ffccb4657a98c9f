"""What the runner feeds TensorBoard and Weights & Biases, read back by their own code."""

import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from clusterctl.runner.record import trackers
from tests.cli.folders import lines
from tests.lab.machine import until


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(trackers, "LOOK_SECONDS", 0.02)


def write(folder, rewards):
    (folder / "metrics.jsonl").write_text(lines({"step": step, "reward/mean": r} for step, r in rewards))


def scalars(reader):
    reader.Reload()
    return [(event.step, event.value) for tag in reader.Tags()["scalars"] for event in reader.Scalars(tag)]


def test_tensorboard_follows_a_run_that_is_cut_back(tmp_path):
    folder, log = tmp_path / "tensorboard", []
    with trackers.publishing(tmp_path, {}, log.append):
        write(tmp_path, [(1, 0.25), (200, 0.5), (70_000, 0.75)])
        until(folder.exists)
        left_open = EventAccumulator(str(folder))
        until(lambda: scalars(left_open) == [(1, 0.25), (200, 0.5), (70_000, 0.75)])
        first_time = left_open.Scalars("reward/mean")[0].wall_time
        write(tmp_path, [(1, 0.25), (200, -1), (70_000, -2), (70_001, -3)])  # a retry, and already further
    assert scalars(left_open) == [(1, 0.25), (200, -1), (70_000, -2), (70_001, -3)]
    with trackers.publishing(tmp_path, {}, log.append):  # a resume
        write(tmp_path, [(1, 0.25), (2, 4)])
    fresh = EventAccumulator(str(folder))
    assert scalars(fresh) == scalars(left_open) == [(1, 0.25), (2, 4)]
    assert fresh.Scalars("reward/mean")[0].wall_time == first_time
    assert log == []


def test_only_numbers_reach_tensorboard(tmp_path):
    with trackers.publishing(tmp_path, {}, pytest.fail):
        text = '{"损失": 1, "a": "x", "b": true}\n\n[]\n'
        text += '{"损失": NaN}\n{"损失": 1e300}\n{"损失": 2, "step": -1}\n{"损'
        (tmp_path / "metrics.jsonl").write_text(text, "utf-8")
    assert scalars(EventAccumulator(str(tmp_path / "tensorboard"))) == [(1, 1), (4, 2)]


def test_a_missing_wandb_is_only_a_warning(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    log = []
    with trackers.publishing(tmp_path, {"wandb": {"project": "p"}}, log.append):
        write(tmp_path, [(1, 0.5)])
    assert len(log) == 1 and log[0].startswith("warning: Weights & Biases") and "runtime.packages" in log[0]
    assert scalars(EventAccumulator(str(tmp_path / "tensorboard"))) == [(1, 0.5)]
