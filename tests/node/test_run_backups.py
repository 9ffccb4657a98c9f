"""A backup is whole at every moment, wherever its writing is cut off."""

import itertools
import os
import random
from pathlib import Path

import pytest

from clusterctl.node import Refusal
from clusterctl.node.files import copier, endpoints, file_io
from clusterctl.node.runs import run_backups


class PowerCut(BaseException):
    pass


def contents_at(step):
    rng = random.Random(step)
    records = {"metrics.jsonl": b"line\n" * step, "code/a.py": b"unchanged", "code/empty": b""}
    return records | {
        f"checkpoints/step-{step:06d}/{name}": rng.randbytes(rng.randrange(99)) for name in "ab"
    }


def send(runs, step, state=None, before_commit=lambda: None):
    """Returns the names that had to be sent."""
    source = runs.with_name(f"{runs.name}-head-{step}")
    for name, data in contents_at(step).items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(data)
        os.utime(source / name, ns=(1, 1))
    wanted = file_io.tree(source)
    staging = run_backups.begin(str(runs), "run", wanted, state or {}, step)
    lacking = endpoints.CopySource(source).describe([name for name in wanted if name not in staging["kept"]])
    result = copier.copy(
        endpoints.CopySource(source), endpoints.CopyTarget(staging["folder"]), lacking, verify=True
    )
    copied, sent = run_backups.checked(result.require())
    before_commit()
    manifest = {"format": 1, "step": step, "state": state or {}, "files": staging["kept"] | copied}
    run_backups.commit(staging["folder"], manifest, sent)
    return [*lacking]


def newest(runs):
    _, folder, manifest = max(run_backups.find(str(runs), "run"), key=lambda found: found[2]["step"])
    assert {name: Path(folder, name).read_bytes() for name in manifest["files"]} == contents_at(
        manifest["step"]
    )
    return manifest["step"]


def test_a_cut_at_any_change_of_the_disk_leaves_the_old_backup_or_the_new(tmp_path, monkeypatch):
    monkeypatch.setattr(copier, "BATCH_BYTES", 40)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    left = set()
    for cut in itertools.count():
        runs, changes = tmp_path / str(cut), itertools.count()
        send(runs, 1)

        def failing(function, changes=changes, cut=cut):
            def call(*args, **named):
                if next(changes) == cut:
                    raise PowerCut
                return function(*args, **named)

            return call

        with monkeypatch.context() as patch:
            for name in ("link", "unlink", "rmdir", "mkdir", "replace", "rename", "fsync"):
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                send(runs, 2)
                break
            except PowerCut:
                pass
        left.add(newest(runs))
        assert not [name for name in send(runs, 3) if name.startswith("code/")]
        assert file_io.tree(runs / ".copies/run").keys() == {*contents_at(3), "copy.json"}
    assert left == {1, 2}


def test_a_backup_is_private_and_its_damage_shows(tmp_path):
    send(tmp_path, 1)
    [(_, folder, manifest)] = run_backups.find(str(tmp_path), "ru")
    assert Path(folder).stat().st_mode & 0o777 == 0o700
    Path(folder, "code/a.py").write_bytes(b"unchanGed")
    assert run_backups.damaged(folder, manifest["files"]) == ["code/a.py"]
    file_io.delete(Path(folder, "checkpoints"))
    assert run_backups.find(str(tmp_path), "run") == []
    Path(folder, "copy.json").write_text('{"format": 2}')
    with pytest.raises(Refusal, match="newer clusterctl"):
        run_backups.find(str(tmp_path), "run")


def test_no_backup_goes_to_the_heads_own_disk_or_fills_one(tmp_path):
    with pytest.raises(Refusal, match="too little room"):
        run_backups.begin(str(tmp_path), "run", {"large": [file_io.free_bytes(str(tmp_path)), 1]}, {}, 1)
    file_io.write(tmp_path / "run/.lock", parents=True)
    assert run_backups.begin(str(tmp_path), "run", {}, {}, 1) is None


def test_a_former_head_takes_a_backup(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/.lock").touch()
    state = {"status": "FAILED", "name": "", "message": "", "submission": "first", "started": 0}
    file_io.write_json(tmp_path / "run/state.json", state)
    assert run_backups.begin(str(tmp_path), "run", {}, {"submission": "first"}, 1) is None
    assert run_backups.begin(str(tmp_path), "run", {}, {"submission": "resumed"}, 1)["kept"] == {}


def test_a_backup_is_never_replaced_by_earlier_work(tmp_path):
    runs = tmp_path / "runs"
    send(runs, 5, {"attempt": 2})
    for step, state in [(4, {"attempt": 2}), (9, {"attempt": 1})]:
        with pytest.raises(Refusal, match="later backup of the run, of step 5 in attempt 2"):
            send(runs, step, state)
    assert newest(runs) == 5


def test_a_sender_that_wakes_after_its_successor_changes_nothing(tmp_path):
    runs = tmp_path / "runs"
    with pytest.raises(Refusal, match="later backup"):
        send(runs, 1, {"submission": "a"}, before_commit=lambda: send(runs, 2, {"submission": "a"}))
    assert newest(runs) == 2
