"""A large file is read once, and again after any change."""

import hashlib
import os
import random
import time

import pytest

from clusterctl.node.files import digests


@pytest.fixture
def readings(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "CACHED_BYTES", 16)
    read, files = digests._read, []
    monkeypatch.setattr(digests, "_read", lambda file: files.append(file) or read(file))
    return files


def settle():
    time.sleep(1.5 * digests.TICK_NS / 1e9)


def test_an_unchanged_file_is_read_once(tmp_path, readings):
    (file := tmp_path / "weights").write_bytes(b"w" * 64)
    settle()
    assert {digests.sha256(file) for _ in range(3)} == {hashlib.sha256(b"w" * 64).hexdigest()}
    assert readings == [file]


@pytest.mark.parametrize("seed", range(3))
def test_no_change_is_missed_even_with_the_old_size_and_time(tmp_path, readings, seed):
    rng, file = random.Random(seed), tmp_path / "weights"
    for _ in range(30):
        data, target = rng.randbytes(64), rng.choice([file, tmp_path / "new"])
        target.write_bytes(data)
        os.utime(target, ns=(1, 1))
        target.rename(file)
        if rng.random() < 0.3:
            settle()
        assert digests.sha256(file) == digests.sha256(file) == hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"format": 2}'])
def test_a_damaged_or_unwritable_cache_only_costs_a_reading(tmp_path, readings, monkeypatch, damage):
    (file := tmp_path / "weights").write_bytes(b"w" * 64)
    settle()
    expected = digests.sha256(file)
    [entry] = (tmp_path / "cache/clusterctl/digests").iterdir()
    entry.write_bytes(damage)
    assert digests.sha256(file) == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert digests.sha256(file) == expected
    assert len(readings) == 3
