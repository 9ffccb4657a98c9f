"""The rules of a transfer, through real agents on this machine. test_playbooks.py sends over SSH."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.common.config.inventory import Login
from clusterctl.control.ssh.fleet import Fleet
from clusterctl.control.ssh.transfer import send
from clusterctl.errors import BadInput
from clusterctl.node.files import copier, copy_source, copy_target, digests


@pytest.fixture(scope="module")
def hosts():
    with Fleet() as fleet:
        yield list(fleet.open({name: Login(host="local") for name in "abc"})[0].values())


@pytest.fixture
def sent(monkeypatch):
    """The sizes of the pieces that are read for sending."""
    sizes, read = [], copy_source.read

    def counted(path, ranges):
        sizes.extend(length for _, _, length in ranges)
        return read(path, ranges)

    monkeypatch.setattr(copy_source, "read", counted)
    return sizes


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


names = st.sampled_from(["a", "b c", "d/e", "d/$(f)", "g/h/'i\"", "~", "*", "ü\n"])
trees = st.dictionaries(names, st.binary(max_size=40))


@settings(max_examples=40)
@given(before=trees, after=trees, piece=st.integers(1, 50))
@pytest.mark.long
def test_a_sync_makes_any_folder_equal_and_names_the_difference(hosts, before, after, piece):
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        patch.setattr(copier, "BATCH_BYTES", piece)
        here, there = Path(root, "here"), Path(root, "there")
        for time, (folder, tree) in enumerate([(there, before), (here, after)]):
            folder.mkdir()
            for name, data in tree.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
                os.utime(folder / name, (time, time))
        foreseen, _ = send(hosts[:1], here, str(there), delete=True, check=True)
        assert contents(there) == before
        assert send(hosts[:1], here, str(there), delete=True) == (foreseen, {})
        assert contents(there) == after
        assert set(foreseen["a"]) & set(after) == {name for name in after if before.get(name) != after[name]}
        assert send(hosts[:1], here, str(there), delete=True) == ({"a": []}, {})


def test_a_shared_folder_is_sent_to_once(hosts, tmp_path, sent):
    (tmp_path / "file").write_bytes(b"x" * 1000)
    places = {"a": f"{tmp_path}/shared/file", "b": f"{tmp_path}/shared/file", "c": f"{tmp_path}/own/file"}
    assert send(hosts, tmp_path / "file", places)[1] == {}
    assert sum(sent) == 2000
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "file", "file", "own", "shared"]


@pytest.mark.parametrize(("part", "expected"), [(b"x" * 600, 400), (b"?" * 600, 1400), (b"x" * 1000, 0)])
def test_a_part_is_resumed_unless_it_is_damaged(hosts, tmp_path, sent, part, expected):
    source, target = tmp_path / "source", tmp_path / "target"
    source.write_bytes(b"x" * 1000)
    copy_target.part_of(target, digests.sha256(source)).write_bytes(part)
    assert send(hosts[:1], source, str(target))[1] == {}
    assert sum(sent) == expected
    assert contents(tmp_path) == {"source": b"x" * 1000, "target": b"x" * 1000}


def test_a_mode_is_mended_without_sending(hosts, tmp_path, sent):
    for name in ("source", "target"):
        (tmp_path / name).write_text("same")
    assert send(hosts[:1], tmp_path / "source", f"{tmp_path}/target", mode=0o700) == ({"a": [""]}, {})
    assert (tmp_path / "target").stat().st_mode & 0o777 == 0o700
    assert not sent


def test_a_second_send_reads_nothing(hosts, tmp_path, sent, monkeypatch):
    (tmp_path / "source").write_text("same")
    send(hosts[:1], tmp_path / "source", f"{tmp_path}/target")
    monkeypatch.delattr(digests, "sha256")
    assert send(hosts[:1], tmp_path / "source", f"{tmp_path}/target") == ({"a": []}, {})
    assert sent == [4]


def test_files_arrive_in_their_order_and_one_that_changes_is_refused(hosts, tmp_path, monkeypatch):
    paths, read = {name: tmp_path / name for name in ("z", "a")}, copy_source.read
    for path in paths.values():
        path.write_text("four")

    def rewriting(path, ranges):
        if ranges[0][0] == str(paths["a"]):
            assert contents(tmp_path / "to") == {"z": b"four"}
            paths["a"].write_text("another")
        return read(path, ranges)

    monkeypatch.setattr(copier, "BATCH_BYTES", 4)
    monkeypatch.setattr(copy_source, "read", rewriting)
    assert "a changed while it was sent" in str(send(hosts[:1], paths, f"{tmp_path}/to")[1]["a"])
    assert contents(tmp_path / "to") == {"z": b"four"}


def test_bad_places_are_named(hosts, tmp_path):
    with pytest.raises(BadInput, match="absent: no such file"):
        send(hosts, tmp_path / "absent", str(tmp_path))
    (tmp_path / "file").touch()
    assert "is a folder" in str(send(hosts[:1], tmp_path / "file", str(tmp_path))[1]["a"])


def test_a_sync_to_the_home_folder_is_refused_before_anything_is_sent(tmp_path, monkeypatch):
    for folder in ("home", "source"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "thesis").write_text(folder)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with Fleet() as fleet:
        _, failures = send([fleet.one("a", Login(host="local"))], tmp_path / "source", "~", delete=True)
    assert "would delete all else" in str(failures["a"])
    assert contents(tmp_path / "home") == {"thesis": b"home"}
