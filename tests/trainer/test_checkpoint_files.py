import json
import os
import signal
import zlib
from itertools import pairwise

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from clusterctl.common.runfolder import records
from clusterctl.errors import Error
from clusterctl.trainer import byte_ranges, tensor_stream
from clusterctl.trainer.checkpoints import Checkpoints
from clusterctl.trainer.sampling.ray_transfer import buckets

TENSORS = {
    "count": torch.tensor(3.0),
    "odd": torch.arange(7).bfloat16(),
    "large": torch.arange(120.0).view(10, 12),
    "turned": torch.arange(6.0).view(2, 3).T,
}
METADATA = [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in TENSORS.items()]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def writing(chunks):
    """A role's entry in `Checkpoints.save`."""

    def write(file):
        with file.open("wb", buffering=0) as out:
            for chunk in chunks:
                out.write(chunk)
        return zlib.crc32(file.read_bytes())

    return write


@given(st.integers(4, 600))
def test_small_chunks_make_a_safetensors_file_and_read_back(limit):
    chunks = list(tensor_stream.chunks(tensor_stream.whole_file(METADATA, TENSORS.items()), limit))
    assert len(chunks) == tensor_stream.chunk_count(METADATA, limit)
    assert all(0 < sum(span.size for span in chunk) <= limit for chunk in chunks)
    file = b"".join(span.read().numpy().tobytes() for chunk in chunks for span in chunk)
    assert_close(safetensors.torch.load(file), TENSORS)

    layout = tensor_stream.FileLayout.of(METADATA)
    found = {name: torch.zeros_like(tensor) for name, tensor in TENSORS.items()}
    for chunk in tensor_stream.chunks([(layout.offsets[name], found[name]) for name in found], limit):
        for span in chunk:
            span.fill(file[span.offset : span.offset + span.size])
    assert layout.size == len(file) and not found["turned"].is_contiguous()
    assert_close(found, TENSORS)


@given(st.binary(min_size=1, max_size=3000), st.sets(st.integers(0, 3000)), st.randoms())
def test_the_checksums_of_ranges_give_that_of_the_file_only_if_they_cover_it(data, cuts, random):
    bounds = sorted({0, len(data)} | {cut for cut in cuts if cut < len(data)})
    receipts = [byte_ranges.Receipt.of(start, data[start:end]) for start, end in pairwise(bounds)]
    random.shuffle(receipts)
    assert byte_ranges.file_crc32(receipts, len(data)) == zlib.crc32(data)
    assert byte_ranges.file_crc32([*receipts, receipts[0]], len(data)) == zlib.crc32(data)
    assert byte_ranges.file_crc32(receipts[1:], len(data)) is None
    assert byte_ranges.file_crc32([*receipts, receipts[0]._replace(crc32=-1)], len(data)) is None


@given(st.integers(1, 600))
def test_buckets_hold_every_tensor_once_and_stay_small(limit):
    loaded = [safetensors.torch.load(bucket) for bucket in buckets(TENSORS.items(), limit)]
    assert sum(map(len, loaded)) == len(TENSORS)
    assert_close({name: tensor for bucket in loaded for name, tensor in bucket.items()}, TENSORS)
    assert all(len(bucket) == 1 or sum(t.nbytes for t in bucket.values()) <= limit for bucket in loaded)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("moment", range(12))
def test_a_kill_at_any_moment_of_a_save_leaves_a_whole_checkpoint(tmp_path, moment):
    store = Checkpoints(tmp_path)
    store.save(1, 10, {"policy": writing([b"1", b"1"])})
    if (child := os.fork()) == 0:
        countdown = iter(range(moment))

        def tick():
            if next(countdown, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

        def chunks():
            for _ in range(2):
                tick()
                yield b"2"

        for name in ("mkdir", "fsync", "rename", "unlink", "rmdir"):
            real = getattr(os, name)
            setattr(os, name, lambda *args, real=real, **options: tick() or real(*args, **options))
        try:
            store.save(2, 20, {"policy": writing(chunks())})
        finally:
            os._exit(0)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
    found = store.latest()
    assert found.step == (1 if moment < 7 else 2)
    assert (found.prompts, found.file("policy").read_bytes()) == (10 * found.step, b"%d" % (11 * found.step))
    found.verify("policy")
    store.cut_back(found.step)
    assert names(tmp_path) == [f"step-00000{found.step}"]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("policy.safetensors", "dada", "policy.safetensors is missing or damaged"),
        ("checkpoint.json", "{", "checkpoint.json is missing or damaged"),
        ("checkpoint.json", '{"format": 3}', "has format 3, but this clusterctl reads up to format 2"),
    ],
)
def test_a_checkpoint_that_cannot_be_trusted_is_refused(tmp_path, file, content, message):
    store = Checkpoints(tmp_path)
    store.save(1, 10, {"policy": writing([b"data"])})
    (tmp_path / "step-000001" / file).write_text(content)
    with pytest.raises(Error, match=message):
        store.latest().layout("policy")


@pytest.mark.parametrize(("order", "kept", "written"), [("max", [2, 4], 4), ("min", [1, 5], 4)])
def test_the_best_are_kept_and_no_other_is_written(tmp_path, order, kept, written):
    store, exports = Checkpoints(tmp_path), []
    for step, score in enumerate([0.1, 0.9, 0.5, 0.7, 0.2], 1):
        store.save_if_among_best(step, score, 2, order, exports.append)
        store.prune(2, order)
    assert names(tmp_path / "best") == [f"step-00000{step}" for step in kept]
    assert len(exports) == written
    store.cut_back(3)
    assert names(tmp_path / "best") == [f"step-00000{kept[0]}"]


@pytest.mark.parametrize("tail", ['{"step": 3}\n{"step": 4}\n', '{"step": 2', '{"step": 2}', "\0\0\0\n", ""])
def test_records_are_cut_back_to_whole_lines_up_to_the_step(tmp_path, tail):
    file = tmp_path / "metrics.jsonl"
    file.write_text('{"step": 1}\n{"step": 2}\n' + tail)
    records.cut_back(file, 2)
    records.append(file, [{"step": 3}])
    assert [json.loads(line)["step"] for line in file.read_text().splitlines()] == [1, 2, 3]
