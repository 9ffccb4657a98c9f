"""The writing of a file by processes beside the learners, whose faults are acted out in this process."""

import errno
import os
import zlib

import pytest

from clusterctl.errors import Error
from clusterctl.trainer import byte_ranges
from clusterctl.trainer.byte_ranges import PartWriter
from clusterctl.trainer.workers.actors import StoredResult
from clusterctl.trainer.workers.file_writers import FileWriters
from clusterctl.trainer.workers.learner import Learner
from tests.trainer.inprocess import HERE, LocalGroup

DATA = bytes(range(1, 251))
PIECES = [(offset, DATA[offset : offset + 50]) for offset in range(0, len(DATA), 50)]


class OtherNode(LocalGroup):
    """Also the slots, from which its writer comes."""

    def __init__(self, writer=PartWriter):
        super().__init__("learner", Learner)
        self.writer, self.fetched = writer, []

    def beside_driver(self):
        return []

    def start(self, name, *args):
        return LocalGroup(name, self.writer) if isinstance(name, str) else super().start(name, *args)

    def rounds(self, pieces=PIECES):
        for piece in pieces:
            yield [StoredResult([piece], lambda piece=piece: self.fetched.append(piece) or [piece])]


def save(node, folder, pieces=PIECES):
    checksum = FileWriters(node, node, folder).write(folder / "file", len(DATA), node.rounds(pieces))
    assert (checksum, (folder / "file").read_bytes()) == (zlib.crc32(DATA), DATA)
    assert [path.name for path in folder.iterdir()] == ["file"]


def test_a_node_that_reaches_the_folder_sends_the_driver_nothing(tmp_path):
    node = OtherNode()
    save(node, tmp_path)
    assert node.fetched == []


class ReadOnly(PartWriter):
    def write(self, chunk, file):
        return OSError(errno.EROFS, "Read-only file system")


class Overlaid(PartWriter):
    def write(self, chunk, file):
        return [byte_ranges.Receipt.of(*piece) for piece in chunk]


class ReplacesTheFile(PartWriter):
    def write(self, chunk, file):
        file.write_bytes(bytes(file.stat().st_size))
        return super().write(chunk, file)


@pytest.mark.parametrize("writer", [ReadOnly, Overlaid, ReplacesTheFile])
def test_a_node_that_only_sees_the_folder_sends_its_part_once(tmp_path, writer, capsys):
    node = OtherNode(writer)
    save(node, tmp_path)
    assert sorted(node.fetched) == PIECES
    assert f"cannot be written from {HERE.node}" in capsys.readouterr().out


def test_the_driver_takes_over_from_a_writer_that_loses_the_folder(tmp_path, capsys):
    class Unmounted(PartWriter):
        def write(self, chunk, file):
            return super().write(chunk, file / "gone" if chunk[0][0] >= 100 else file)

    node = OtherNode(Unmounted)
    save(node, tmp_path)
    assert sorted(node.fetched) == PIECES[2:]
    assert capsys.readouterr().out.count("from now on its parts are sent to the head") == 1


def test_storage_that_loses_a_write_fails_the_save(tmp_path):
    class WritesBackAStalePage(PartWriter):
        def write(self, chunk, file):
            if chunk[0][0] == 100:
                super().write([(99, b"\0")], file)
            return super().write(chunk, file)

    with pytest.raises(Error, match="the storage lost bytes"):
        save(OtherNode(WritesBackAStalePage), tmp_path)
    assert not (tmp_path / "file").exists()


@pytest.mark.parametrize("pieces", [PIECES[:-1], PIECES[1:], [*PIECES, (10, DATA[10:20])]])
def test_parts_with_a_gap_or_an_overlap_fail_the_save(tmp_path, pieces):
    with pytest.raises(Error, match="parts do not add up"):
        save(OtherNode(), tmp_path, pieces)


def test_a_writer_left_from_a_killed_attempt_cannot_touch_the_same_steps_new_file(tmp_path):
    node, folder = OtherNode(), tmp_path / "step-000002.partial"

    def killed():
        yield from node.rounds(PIECES[:2])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        FileWriters(node, node, folder).write(folder / "file", len(DATA), killed())
    [old] = folder.iterdir()
    stalled = os.open(old, os.O_WRONLY)
    old.unlink()

    def haunted():
        for chunks in node.rounds():
            yield chunks
            os.pwrite(stalled, b"old", 20)
            assert isinstance(PartWriter().write([(20, b"old")], old), FileNotFoundError)

    FileWriters(node, node, folder).write(folder / "file", len(DATA), haunted())
    os.close(stalled)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {"file": DATA}
