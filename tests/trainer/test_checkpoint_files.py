import json
import os
import signal

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from clusterctl.errors import Error
from clusterctl.runfolder import records
from clusterctl.trainer import tensor_stream
from clusterctl.trainer.checkpoints import Checkpoints
from clusterctl.trainer.sampling.plain import buckets

TENSORS = {
    "count": torch.tensor(3.0),
    "odd": torch.arange(7).bfloat16(),
    "large": torch.arange(120.0).view(10, 12),
    "turned": torch.arange(6.0).view(2, 3).T,
}
METADATA = [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in TENSORS.items()]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@given(st.integers(1, 600), st.integers(1, 600))
def test_a_stream_is_a_safetensors_file_in_small_chunks_and_reads_back(limit, size):
    header, *chunks = (
        torch.cat(c).numpy().tobytes() for c in tensor_stream.encode(METADATA, TENSORS.items(), limit)
    )
    assert max(map(len, chunks)) <= limit
    file = b"".join([header, *chunks])
    assert_close(safetensors.torch.load(file), TENSORS)
    decoder = tensor_stream.TensorDecoder(METADATA)
    found = [pair for start in range(0, len(file), size) for pair in decoder.feed(file[start : start + size])]
    assert_close(dict(found), TENSORS)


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
    store.save(1, 10, {"policy": [b"1", b"1"]})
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
            store.save(2, 20, {"policy": chunks()})
        finally:
            os._exit(0)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
    found = store.latest()
    assert found.step == (1 if moment < 7 else 2)
    assert (found.prompts, b"".join(found.read("policy"))) == (10 * found.step, b"%d" % (11 * found.step))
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
    store.save(1, 10, {"policy": [b"data"]})
    (tmp_path / "step-000001" / file).write_text(content)
    with pytest.raises(Error, match=message):
        store.latest().read("policy")


@pytest.mark.parametrize(("order", "kept", "written"), [("max", [2, 4], 4), ("min", [1, 5], 4)])
def test_the_best_are_kept_and_no_other_is_written(tmp_path, order, kept, written):
    store, exports = Checkpoints(tmp_path), []
    for step, score in enumerate([0.1, 0.9, 0.5, 0.7, 0.2], 1):
        store.offer(step, score, 2, order, exports.append)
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
