"""A run folder is lent to workers, and their work comes back, wherever the head's side is cut off."""

import contextlib
import os
import random

import pytest

from clusterctl.node import Refusal
from clusterctl.node.files import copy_source, file_io
from clusterctl.runner.copies import recall
from tests.runner.disks import Disks, Killed, read, write


@pytest.fixture
def disks(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(recall, "AWAY_SECONDS", 0)
    return Disks(tmp_path)


def work(rng, folder, step):
    """Change some files as a job does. The worker's clock may be far off, either way."""
    for name in rng.sample(["a", "b", "dir/c", "dir/deep/d", "metrics.jsonl"], rng.randrange(4)):
        if name != "metrics.jsonl" and rng.random() < 0.3:
            file_io.delete(folder / name)
            continue
        write(folder, {name: f"{file_io.contents(folder / name).decode() * rng.randrange(2)}{step:03d}"})
        os.utime(folder / name, ns=(0, rng.randrange(1 << 60)))


@pytest.mark.parametrize("seed", range(8))
def test_each_try_starts_from_all_the_work_of_the_one_before(disks, seed):
    rng, newest = random.Random(seed), {}
    for step in range(25):
        disks.calls_left = rng.choice([rng.randrange(30), 1000])
        node, mirror = rng.choice(["head", "n2", "n2", "n3"]), disks.mirror()
        with contextlib.suppress(Killed):
            assert mirror.lend([node]) == {node: str(disks.on(node))}
            assert read(disks.on(node)) == newest
            work(rng, disks.on(node), step)
            newest = read(disks.on(node))
            mirror.follow()
            if rng.random() < 0.6:
                assert not mirror.recall.all(release=rng.random() < 0.5)
    disks.calls_left = 1000
    assert not disks.recall().all(release=True)
    assert read(disks.folder) == newest
    assert not read(disks.on("n2")) and not read(disks.on("n3"))


def test_a_copy_that_arrives_damaged_changes_nothing_and_deletes_nothing(disks, monkeypatch):
    write(disks.folder, {"old": "10"})
    disks.mirror().lend(["n2"])
    (disks.on("n2") / "old").rename(disks.on("n2") / "new")
    with monkeypatch.context() as patch:
        patch.setattr(copy_source, "read", lambda path, ranges: (b"x" * size for _, _, size in ranges))
        assert "on n2, in" in disks.recall().all(release=True)
        with pytest.raises(Refusal, match="damaged"):
            disks.mirror().lend(["n2"])
    assert (read(disks.folder), read(disks.on("n2"))) == ({"old": "10"}, {"new": "10"})


def test_the_work_on_a_node_that_stays_away_is_kept_and_never_put_over_later_work(disks, capsys):
    write(disks.folder, {"checkpoint": "10"})
    disks.mirror().lend(["n2"])
    write(disks.on("n2"), {"checkpoint": "20"})
    disks.away = {"n2"}
    assert "on n2, in" in disks.recall().all()
    disks.mirror().lend(["n3"])
    assert "n2 is offline, so the run goes on without" in capsys.readouterr().out
    write(disks.on("n3"), {"checkpoint": "30"})
    disks.away = set()
    disks.mirror().lend(["n2"])
    assert read(disks.on("n2")) == {"checkpoint": "30"}
    [kept] = disks.folder.glob("superseded/n2-*/checkpoint")
    assert kept.read_text() == "20"


def test_a_rank_deletes_no_shard_while_another_ranks_newer_one_is_out_of_reach(disks):
    write(disks.folder, {"10/a": "", "10/b": ""})
    disks.mirror().lend(["n2", "n3"])
    for node, shard in (("n2", "a"), ("n3", "b")):
        file_io.delete(disks.on(node) / "10")
        write(disks.on(node), {f"20/{shard}": ""})
    disks.away = {"n3"}
    disks.recall().take_over()
    assert read(disks.folder).keys() == {"10/a", "10/b", "20/a"}


def test_of_the_files_with_one_name_the_lowest_ranks_keeps_it(disks):
    disks.mirror().lend(["head", "n2", "n2", "n3"])
    for node in ("head", "n2", "n3"):
        write(disks.on(node), {"same": node, f"own/{node}": node})
    disks.recall().all(release=True)
    own = {f"own/{node}": node for node in ("head", "n2", "n3")}
    assert read(disks.folder) == {"same": "head", "ranks/1/same": "n2", "ranks/3/same": "n3"} | own


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.long
def test_each_rank_goes_on_from_the_files_that_it_wrote(disks, seed):
    rng, ranks = random.Random(seed), ["n2", "n3"]
    names, newest = ["rows", "dir/state", "log.txt"], {node: {} for node in ranks}
    for step in range(12):
        disks.mirror().lend(ranks)
        for node in ranks:
            assert read(disks.on(node)) == newest[node]
            for name in rng.sample(names, 2) if step else names:
                write(disks.on(node), {name: f"{newest[node].get(name, '')}{node}-{step};"})
                os.utime(disks.on(node) / name, ns=(0, rng.randrange(1 << 60)))
            file_io.delete(disks.on(node) / f"{step - 1}")
            write(disks.on(node), {f"{step}/shard": node * (1 + ranks.index(node))})
            newest[node] = read(disks.on(node))
        if rng.random() < 0.6:
            assert not disks.recall().all(release=rng.random() < 0.5)
    assert not disks.recall().all(release=True)
    held = read(disks.folder)
    assert {name: held[f"ranks/1/{name}"] for name in newest["n3"]} == newest["n3"]
    assert held["rows"] == newest["n2"]["rows"] and "ranks/1/10/shard" not in held


@pytest.mark.parametrize(("age", "given"), [(-100, "20"), (100, "10")])
def test_a_copy_without_a_record_goes_by_its_files_times(disks, age, given):
    write(disks.folder, {"checkpoint": "10"})
    write(disks.on("n2"), {"checkpoint": "20", "job.json": "", "stop": ""})
    changed = (disks.folder / "checkpoint").stat().st_mtime - age
    os.utime(disks.on("n2") / "checkpoint", (changed, changed))
    disks.mirror().lend(["n2"])
    assert read(disks.on("n2")) == {"checkpoint": given}
    assert "20" in read(disks.folder).values()


def test_a_model_is_deleted_from_its_node_only_once_the_head_has_it(disks, monkeypatch):
    write(disks.folder, {"converted/data": "rows"})
    mirror = disks.mirror()
    mirror.lend(["head", "n2"], only=("converted",))
    write(disks.on("n2"), {"model/weights": "trained", "checkpoints/shard": "1"})
    with monkeypatch.context() as patch, pytest.raises(Refusal, match=r"on n2, in .* its disk is full"):
        patch.setattr(file_io, "free_bytes", lambda _: 0)
        mirror.claim({"n2": ["model/weights"]})
    assert read(disks.on("n2"))["model/weights"] == "trained"
    assert not disks.recall().all(release=True)
    assert read(disks.folder) == {"converted/data": "rows", "model/weights": "trained"}
    assert read(disks.on("n2")) == {"checkpoints/shard": "1"}


def test_a_model_that_was_never_claimed_stays_on_its_node(disks):
    disks.mirror().lend(["n2"], only=("converted",))
    write(disks.on("n2"), {"model/weights": "trained"})
    disks.recall().all(release=True)
    assert read(disks.on("n2")) == {"model/weights": "trained"}
