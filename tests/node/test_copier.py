"""The copier's rules, between two folders of this machine."""

import hashlib
import json
import os
import random
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.node import Refusal
from clusterctl.node.files import copier, copy_source, copy_target, endpoints, file_io
from clusterctl.node.files.copier import copy, copy_file, follow
from clusterctl.node.files.endpoints import CopySource, CopyTarget, Files


class Break(Exception):
    pass


class Wire:
    """A `Remote` that counts calls and bytes, passes only what SSH can, and runs `before` ahead of a call."""

    def __init__(self, before=lambda name: None):
        self.before, self.calls, self.bytes, self.data = before, [], 0, 0

    def __call__(self, function):
        def call(*args):
            self.before(function.__name__)
            self.calls.append(function.__name__)
            result = endpoints.collected(function, *map(self.carry, args))
            return [self.carry(item) for item in result] if isinstance(result, list) else self.carry(result)

        return call

    def carry(self, value):
        if isinstance(value, bytes):
            self.bytes, self.data = self.bytes + len(value), self.data + len(value)
            return value
        self.bytes += len(json.dumps(value))
        return json.loads(json.dumps(value))


def fill(folder, tree, time):
    folder.mkdir(exist_ok=True)
    for name, data in tree.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
        os.utime(folder / name, (time, time))


def contents(folder, parts=True):
    found = [file for file in folder.rglob("*") if parts or not copy_target.PART.fullmatch(file.name)]
    return {str(file.relative_to(folder)): file.read_bytes() for file in found if file.is_file()}


@contextmanager
def folders(source, target, batch):
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        patch.setattr(copier, "BATCH_BYTES", batch)
        fill(Path(root, "a"), source, 1)  # the target's clock is ahead
        fill(Path(root, "b"), target, 2)
        yield Path(root, "a"), Path(root, "b")


names = st.sampled_from(["a", "b c", "d/e", "d/f/g", "~", "ü\n"])
trees = st.dictionaries(names, st.text("xy", max_size=12).map(str.encode))
batch_sizes = st.integers(1, 20)
seeded = settings(max_examples=60, derandomize=True, deadline=None)


@seeded
@given(new=trees, old=trees, batch=batch_sizes, cut=st.integers(0, 8), ahead=st.integers(0, 2))
@pytest.mark.long
def test_a_broken_copy_leaves_whole_files_and_no_byte_is_sent_twice(new, old, batch, cut, ahead):
    def cut_off(name):
        if len(wire.calls) == cut:
            raise Break

    with folders(new, old, batch) as (a, b):
        wire = Wire(cut_off)
        with suppress(Break):
            copy(CopySource(a, ahead=ahead), CopyTarget(b, wire))
        assert all(data in (old.get(name), new.get(name)) for name, data in contents(b, parts=False).items())
        wire.before = lambda name: None
        result = copy(CopySource(a, Wire(), ahead), CopyTarget(b, wire), verify=True).require()
        assert contents(b) == old | new
        assert wire.data == sum(len(data.removeprefix(old.get(name, b""))) for name, data in new.items())
        sums = {name: file["sha256"] for name, file in result.files.items()}
        assert sums == {name: hashlib.sha256(data).hexdigest() for name, data in new.items()}
        again = Wire()
        assert copy(CopySource(a, again), CopyTarget(b)).changed == []
        assert again.calls == ["entries"]


@seeded
@given(first=trees, second=trees, gone=st.sets(names), batch=batch_sizes, moment=st.integers(1, 6))
@pytest.mark.long
def test_a_source_that_changes_meanwhile_is_never_mixed_or_lost(first, second, gone, batch, moment):
    def change(name):
        if len(wire.calls) == moment:
            fill(a, second, 3)
            for name in gone:
                (a / name).unlink(missing_ok=True)

    with folders(first, {}, batch) as (a, b):
        wire = Wire(change)
        result = copy(CopySource(a, wire), CopyTarget(b)).require(but=[copier.VANISHED])
        assert result.files.keys() | result.failed.keys() == first.keys()
        assert result.failed.keys() <= gone
        for name, data in contents(b, parts=False).items():
            assert data in (first[name], second.get(name))
            assert hashlib.sha256(data).hexdigest() == result.files[name]["sha256"]
        latest = contents(a)
        copy_target.discard(str(a), {name: file["source"] for name, file in result.files.items()})
        assert latest.items() <= (contents(b) | contents(a)).items()


@seeded
@given(new=trees, old=trees, newer=trees, batch=batch_sizes, moment=st.integers(0, 5))
def test_work_that_the_caller_has_not_seen_is_never_replaced(new, old, newer, batch, moment):
    def work(name):
        if len(wire.calls) == moment:
            fill(b, newer, 0)  # by a clock that is behind

    with folders(new, old, batch) as (a, b):
        wire = Wire(work)
        result = copy(CopySource(a), CopyTarget(b, wire), expect=file_io.tree(b)).require(
            but=[copier.CONFLICT]
        )
        worked = newer if len(wire.calls) > moment else {}
        assert contents(b, parts=False) == old | new | worked
        assert result.failed.keys() <= worked.keys()


def test_folders_links_and_modes_arrive_and_small_files_share_calls(tmp_path):
    a, b, wire = tmp_path / "a", tmp_path / "b", Wire()
    fill(a, {f"many/{index}": b"x" for index in range(300)}, 1)
    (a / "empty").mkdir(0o700)
    (a / "latest").symlink_to("many")
    (a / "many/0").chmod(0o500)
    copy(CopySource(a), CopyTarget(b, wire)).require()
    assert wire.calls.count("write") == 2
    assert str((b / "latest").readlink()) == "many"
    assert [(b / name).stat().st_mode & 0o777 for name in ("empty", "many/0")] == [0o700, 0o500]


def test_a_file_is_on_disk_before_it_is_named_and_its_folder_after(tmp_path, monkeypatch):
    a, b, synced = tmp_path / "a", tmp_path / "b", []
    fill(a, {"file": b"x"}, 1)
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, (b / "file").exists())))
    copy(CopySource(a), CopyTarget(b))
    inodes = [path.stat().st_ino for path in (tmp_path, b / "file", b)]
    assert synced == list(zip(inodes, [False, False, True], strict=True))


def test_each_of_many_files_is_on_disk_before_it_is_named_even_with_no_thread_left(tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    def fsync(descriptor):
        synced.add(Path(f"/proc/self/fd/{descriptor}").readlink())

    fill(tmp_path / "a", {str(index): b"x" for index in range(30)}, 1)
    monkeypatch.setattr(os, "fsync", fsync)
    for target in (tmp_path / "with threads", tmp_path / "without"):
        synced = set()
        copy(CopySource(tmp_path / "a"), CopyTarget(target)).require()
        digest = hashlib.sha256(b"x").hexdigest()
        assert synced == {
            tmp_path,
            target,
            *(copy_target.part_of(target / str(n), digest) for n in range(30)),
        }
        monkeypatch.setattr(threading.Thread, "start", refuse)


def test_a_partial_file_that_another_sender_began_after_the_check_is_not_named(tmp_path, monkeypatch):
    a, b, sync = tmp_path / "a", tmp_path / "b", copy_target.sync
    fill(a, {"file": b"right"}, 1)
    part = copy_target.part_of(b / "file", hashlib.sha256(b"right").hexdigest())

    def others_work(paths):
        if part.exists() and not (b / "file").exists():
            part.replace(b / "file")
            part.write_bytes(b"\0\0\0ht")
        sync(paths)

    monkeypatch.setattr(copy_target, "sync", others_work)
    copy(CopySource(a), CopyTarget(b)).require()
    assert (b / "file").read_bytes() == b"right"


def test_a_large_partial_file_of_other_content_is_dropped_and_another_files_is_kept(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    stale, foreign = (copy_target.part_of(b / name, "0" * 64).name for name in ("file", "other"))
    fill(a, {"file": bytes(file_io.PIECE + 1)}, 1)
    fill(b, {stale: b"x", foreign: b"x"}, 1)
    copy(CopySource(a), CopyTarget(b)).require()
    assert contents(b).keys() == {"file", foreign}


def test_a_given_digest_is_enforced_and_an_open_file_outlives_its_name(tmp_path):
    fill(tmp_path, {"weights": b"right"}, 1)
    with (tmp_path / "weights").open("rb") as file:
        (tmp_path / "weights").unlink()
        source, target = Files({"w": Path(f"/proc/self/fd/{file.fileno()}")}), CopyTarget(tmp_path / "b")
        with pytest.raises(Refusal, match="w changed or was damaged"):
            copy(source, target, {"w": source.entries()["w"] | {"sha256": "0" * 64}}).require()
        assert contents(tmp_path) == {}
        copy(source, target).require()
    assert contents(tmp_path) == {"b/w": b"right"}


@pytest.fixture
def log(tmp_path):
    """A file of 50 MB, and its copy."""
    fill(tmp_path / "a", {"log": random.Random(0).randbytes(50_000_000)}, 1)
    copy(CopySource(tmp_path / "a"), CopyTarget(tmp_path / "b"))
    yield tmp_path / "a/log", tmp_path / "b/log"
    file_io.delete(tmp_path)


def edit(file, offset, data, size=None):
    with file.open("r+b") as opened:
        opened.truncate(file.stat().st_size if size is None else size)
        opened.seek(offset)
        opened.write(data)


@pytest.mark.parametrize("how", [copy, lambda *sides: follow(*sides, ["log"])])
@pytest.mark.long
def test_an_appended_line_moves_little_and_leaves_a_hard_link_alone(log, how):
    (a, b), wire = log, Wire()
    os.link(b, b.with_name("before"))
    edit(a, 50_000_000, b"line\n")
    assert how(CopySource(a.parent, wire), CopyTarget(b.parent, wire)).changed == ["log"]
    assert wire.bytes < 10_000
    assert a.read_bytes() == b.read_bytes() == b.with_name("before").read_bytes() + b"line\n"


def test_following_reads_little_and_the_next_copy_checks_everything(log):
    (a, b), wire = log, Wire()
    for line in (b"one\n", b"", b"two\n"):
        if line:
            edit(a, a.stat().st_size, line)
        follow(CopySource(a.parent, wire), CopyTarget(b.parent), ["log", "absent"]).require()
        assert a.read_bytes() == b.read_bytes()
    assert set(wire.calls) == {"describe", "appended"}
    edit(a, copy_source.SAMPLE_BYTES, b"between two samples")
    edit(a, a.stat().st_size, b"three\n")
    follow(CopySource(a.parent), CopyTarget(b.parent), ["log"])
    copy(CopySource(a.parent), CopyTarget(b.parent))
    assert a.read_bytes() == b.read_bytes()


@pytest.mark.parametrize(
    "change", [(49_999_990, b"cut back, then grown", 49_999_990), (0, b"", 49_999_000), (9999, b"same size")]
)
@pytest.mark.long
def test_following_does_not_take_a_rewrite_for_an_append(log, change):
    a, b = log
    edit(a, *change)
    follow(CopySource(a.parent), CopyTarget(b.parent), ["log"]).require()
    assert a.read_bytes() == b.read_bytes()


def test_one_file_is_copied_from_behind_its_link_and_a_missing_one_is_an_error(tmp_path):
    (tmp_path / "blob").write_bytes(b"weights")
    (tmp_path / "link").symlink_to("blob")
    (tmp_path / "to").mkdir()
    copy_file(tmp_path / "link", tmp_path / "to/model")
    assert not (tmp_path / "to/model").is_symlink() and (tmp_path / "to/model").read_bytes() == b"weights"
    with pytest.raises(FileNotFoundError):
        copy_file(tmp_path / "gone", tmp_path / "to/other")
