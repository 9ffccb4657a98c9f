"""Checkpoints that are written while training goes on."""

import errno
import threading

import pytest

from clusterctl.trainer import checkpoints, loop
from clusterctl.trainer.workers.roles import Workers
from tests.trainer.inprocess import lines, resolve, train


def files(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*.safetensors")}


@pytest.mark.parametrize("room", [0, 3, 100])
def test_a_slow_save_holds_the_state_of_its_own_step(settings, tmp_path, monkeypatch, room):
    def job(steps):
        return resolve(settings, train={"steps": steps, "lora_rank": 2}, checkpoint={"every": 2, "keep": 1})

    train(job(2), tmp_path / "short")
    trained_on, write, step = threading.Event(), checkpoints.write, loop.Trainer.step

    def slow(file, chunks):
        first = next(chunks)
        assert room < 100 or trained_on.wait(60)
        return write(file, [first, *chunks])

    def end_after_step_3(trainer, metrics):
        step(trainer, metrics)
        if trainer.step_number == 3:
            trained_on.set()
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "write", slow)
    monkeypatch.setattr(loop.Trainer, "step", end_after_step_3)
    monkeypatch.setattr(Workers, "room_for_chunks", lambda _: room)
    with pytest.raises(KeyboardInterrupt):
        train(job(4), tmp_path / "long")
    found = files(tmp_path / "long/checkpoints")
    assert len(found) == 4 and found == files(tmp_path / "short/checkpoints")


def test_a_save_that_fails_ends_the_run_and_leaves_the_one_before(settings, tmp_path, monkeypatch):
    def full(file, chunks, write=checkpoints.write):
        checksum = write(file, chunks)
        if "step-000004" in str(file):
            raise OSError(errno.ENOSPC, "No space left on device")
        return checksum

    monkeypatch.setattr(checkpoints, "write", full)
    with pytest.raises(OSError, match="No space left"):
        train(resolve(settings, train={"steps": 6}, checkpoint={"every": 2}), tmp_path)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["best", "step-000002"]
    assert not (tmp_path / "model").exists()
    assert ["time/save" in line for line in lines(tmp_path / "metrics.jsonl")][:4] == [
        False,
        False,
        True,
        False,
    ]
