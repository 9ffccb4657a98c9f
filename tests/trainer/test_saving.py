"""Checkpoints that are written while training goes on."""

import errno
import functools
import re
import threading
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.common.config.checkpoint import Checkpoint
from clusterctl.common.runfolder import protocol
from clusterctl.errors import Error
from clusterctl.trainer import byte_ranges, loop, save_schedule, snapshot
from clusterctl.trainer.workers.learner import Learner
from tests.trainer.inprocess import lines, outcome, resolve, train


def files(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*.safetensors")}


@pytest.mark.parametrize("room", [0, 3, 100])
@pytest.mark.long
def test_a_slow_save_holds_the_state_of_its_own_step(settings, tmp_path, monkeypatch, room):
    def job(steps):
        return resolve(settings, train={"steps": steps, "lora_rank": 2}, checkpoint={"every": 2, "keep": 1})

    train(job(2), tmp_path / "short")
    trained_on, write, step = threading.Event(), byte_ranges.write, loop.Trainer.step

    def slow(file, chunk):
        assert room < 100 or trained_on.wait(60)
        return write(file, chunk)

    def end_after_step_3(trainer, metrics):
        step(trainer, metrics)
        if trainer.step_number == 3:
            trained_on.set()
            raise KeyboardInterrupt

    monkeypatch.setattr(byte_ranges, "write", slow)
    monkeypatch.setattr(loop.Trainer, "step", end_after_step_3)
    monkeypatch.setattr(snapshot, "room_for_rounds", lambda _: room)
    with pytest.raises(KeyboardInterrupt):
        train(job(4), tmp_path / "long")
    found = files(tmp_path / "long/checkpoints")
    assert len(found) == 4 and found == files(tmp_path / "short/checkpoints")


def test_a_save_that_fails_ends_the_run_and_leaves_the_one_before(settings, tmp_path, monkeypatch):
    def full(file, chunk, write=byte_ranges.write):
        receipts = write(file, chunk)
        if "step-000004" in str(file):
            raise OSError(errno.ENOSPC, "No space left on device")
        return receipts

    monkeypatch.setattr(byte_ranges, "write", full)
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


@pytest.mark.parametrize("damage", ["a number", "a name", "the end"])
def test_a_damaged_file_is_not_resumed(settings, tmp_path, damage):
    job = resolve(settings, train={"steps": 1}, algorithm={"advantage": "rloo"})
    train(job, tmp_path)
    file = tmp_path / "checkpoints/step-000001/policy.safetensors"
    data = file.read_bytes()
    damaged = {
        "a number": data[:-999] + bytes([data[-999] ^ 1]) + data[-998:],
        "a name": data.replace(b"q_proj", b"z_proj", 1),
        "the end": data[:-1],
    }
    file.write_bytes(damaged[damage])
    with pytest.raises(Error, match=r"policy\.safetensors is missing or damaged"):
        train(
            resolve(settings, train={"steps": 2}, algorithm={"advantage": "rloo"}), tmp_path, protocol.RESUME
        )


@pytest.mark.parametrize("fault", ["it cannot see the folder", "it reads stale bytes"])
@pytest.mark.long
def test_a_learner_that_cannot_read_its_part_is_sent_it(settings, tmp_path, monkeypatch, capsys, fault):
    def job(steps):
        return resolve(settings, train={"steps": steps}, algorithm={"advantage": "rloo"})

    def from_a_stale_cache(learner, source, restore=Learner.restore_chunk):
        if isinstance(source, Path):
            source = tmp_path / "whole/checkpoints/step-000002/policy.safetensors"
        return restore(learner, source)

    train(job(2), tmp_path / "whole")
    train(job(1), tmp_path / "resumed")
    monkeypatch.setattr(Learner, "restore_chunk", functools.wraps(Learner.restore_chunk)(from_a_stale_cache))
    if fault == "it cannot see the folder":
        monkeypatch.setattr(Learner, "can_open", functools.wraps(Learner.can_open)(lambda *_: False))
    train(job(2), tmp_path / "resumed", protocol.RESUME)
    assert ("reads other bytes" in capsys.readouterr().out) == (fault == "it reads stale bytes")
    state = "checkpoints/step-000002/policy.safetensors"
    assert files(tmp_path / "resumed")[state] == files(tmp_path / "whole")[state]


def simulate(every, steps, step_seconds, held, writing=0.0):
    """Returns the steps that are saved."""
    now, whole_at, saved = 0.0, 0.0, []
    schedule = save_schedule.SaveSchedule(Checkpoint(every=every), lambda: now)
    for step in range(1, steps + 1):
        now += step_seconds
        if schedule.is_due(step, step == steps, step_seconds, now < whole_at):
            start, now = now, max(now, whole_at) + held
            whole_at = now + writing
            schedule.record(now - start)
            saved.append(step)
    return saved


@given(st.integers(0, 30), st.floats(0.01, 9000), st.floats(0, 500), st.floats(0, 500))
def test_a_jobs_own_interval_takes_no_account_of_time(every, step_seconds, held, writing):
    expected = sorted({*range(every, 70, every), 70}) if every else []
    assert simulate(every, 70, step_seconds, held, writing) == expected


@given(st.floats(0.01, 9000), st.floats(0, 500), st.floats(0, 500))
def test_by_default_at_most_half_an_hour_or_one_step_is_unsaved(step_seconds, held, writing):
    saved = [0, *simulate("auto", 300, step_seconds, held, writing)]
    longest = max(later - earlier for earlier, later in pairwise(saved))
    assert saved[-1] == 300 and (longest == 1 or longest * step_seconds < 1800.001)


@pytest.mark.parametrize(
    ("step_seconds", "held", "writing", "saved"),
    [
        (10, 2, 30, [20, 40, 60, 80, 100]),
        (0.01, 0.5, 0, [20, 40, 60, 80, 100]),
        (2, 5, 0, [20, 80, 100]),
        (2, 0.5, 60, [20, 60, 100]),
        (110, 2, 30, [16, 20, 36, 40, 56, 60, 76, 80, 96, 100]),
    ],
)
def test_by_default_slow_saves_are_rarer_and_slow_steps_are_saved_sooner(step_seconds, held, writing, saved):
    assert simulate("auto", 100, step_seconds, held, writing) == saved


def test_the_clock_changes_neither_the_metrics_nor_the_best_policies(settings, tmp_path, monkeypatch, capsys):
    def run(name, **limits):
        for limit, value in limits.items():
            monkeypatch.setattr(save_schedule, limit, value)
        train(
            resolve(settings, train={"steps": 7}, algorithm={"advantage": "rloo"}, checkpoint=best),
            tmp_path / name,
        )
        saved = [*map(int, re.findall(r"saved the checkpoint of step (\d+)", capsys.readouterr().out))]
        return saved, (outcome(tmp_path / name), files(tmp_path / name))

    best = {"keep": 1, "score": "eval/reward", "order": "min"}
    monkeypatch.setattr("clusterctl.common.config.checkpoint.USUAL_CHECKPOINT_STEPS", 2)
    rare, result = run("slow saves", BRIEF_SECONDS=0, MOST_HELD_SHARE=0)
    assert run("slow steps", MOST_UNSAVED_SECONDS=0) == ([*range(1, 8)], result)
    scores = {line["step"]: line["eval/reward"] for line in result[0] if "eval/reward" in line}
    records = [step for step in scores if scores[step] == min(scores[at] for at in scores if at <= step)]
    assert list(scores) == [2, 4, 6, 7] and rare == sorted({*records, 7}) != list(scores)
