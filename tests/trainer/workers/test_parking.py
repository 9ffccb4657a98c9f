"""Frozen weights in host memory. Here the device is the CPU too, so the tests follow each storage."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from clusterctl.common.config.memory_choices import GIB
from clusterctl.errors import BadInput
from clusterctl.trainer.model import gpu_memory, parking
from clusterctl.trainer.model.parking import Parking
from clusterctl.trainer.workers import memory_fit
from clusterctl.trainer.workers.actors import OutOfMemory
from clusterctl.trainer.workers.role_table import POLICY
from tests.trainer.inprocess import learner_alone, outcome, resolve, train
from tests.trainer.sampling.test_sleeping_engines import SleepingEngine, share_a_gpu
from tests.trainer.workers.memory_rank import pack

LORA = {"lora_rank": 2, "precision": "bf16"}


@pytest.mark.parametrize(
    "changes",
    [
        {"train": {}},
        {"train": {"zero_stage": 3}},
        {"train": LORA},
        {"train": LORA | {"zero_stage": 3}},
        {"train": LORA, "model": {"quantization": "nf4"}},
    ],
    ids=["reference", "reference under ZeRO-3", "LoRA", "LoRA under ZeRO-3", "nf4"],
)
@pytest.mark.long
def test_parking_frees_every_storage_and_changes_no_number(settings, changes):
    learner, packs = learner_alone(resolve(settings, **changes)), [pack(9)]

    def numbers():
        return (
            learner.forward(packs, "reference")
            + learner.forward(packs, "policy")
            + learner.forward(packs, "critic")
        )

    def storages():
        return [StorageWeakRef(tensor.untyped_storage()) for tensor in frozen]

    expected, weights = numbers(), {name: tensor.clone() for name, tensor in learner.weights}
    frozen = [tensor for network in learner._networks() for tensor in parking.frozen_tensors(network)]
    loaded = storages()
    assert learner.start_parking() == sum(tensor.nbytes for tensor in frozen) > 0
    for on_device in (loaded, None):
        if on_device is None:
            assert all(map(torch.equal, numbers(), expected))
            learner.update(packs, POLICY, 9, 0.0)
            on_device = storages()
            learner.release()
        gc.collect()
        assert all(storage.expired() for storage in on_device)
    assert all(torch.equal(tensor, weights[name]) for name, tensor in learner.weights)
    assert learner.model.lm_head.weight is learner.model.get_input_embeddings().weight


def test_weights_that_come_back_changed_are_never_parked(settings, monkeypatch, capsys):
    learner = learner_alone(resolve(settings, train=LORA))
    expected = learner.forward([pack(9)], "policy")
    monkeypatch.setattr(Parking, "_fetch", lambda _, on_host: on_host * 2)
    assert learner.start_parking() == 0
    assert "fast path off: frozen weights parked in host memory" in "".join(capsys.readouterr())
    assert torch.equal(*learner.forward([pack(9)], "policy"), *expected)


def watch_turns(monkeypatch, free):
    """Gives the learner a GPU of 24 GiB with so much free. Returns the list of moves, as they happen."""
    moves, parkings = [], []
    share_a_gpu(monkeypatch)
    monkeypatch.setattr(gpu_memory, "free_and_total", lambda _: (free, 24 * GIB))
    monkeypatch.setattr(gpu_memory, "free_bytes", lambda _: None)
    monkeypatch.setattr(SleepingEngine, "awake", False)  # an earlier test may have ended with it awake

    def watch(kind, name, before):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda one, *args: (before(one), method(one, *args))[1])
        getattr(kind, name).__name__ = name

    def engine_move(name):
        return lambda _: moves.append(
            name + " beside the weights" * any(not one.is_parked for one in parkings)
        )

    watch(Parking, "prepare", lambda one: parkings.append(one) if one.tensors else None)
    watch(
        Parking,
        "unpark",
        lambda one: one.is_parked and moves.append("unpark" + " awake" * SleepingEngine.awake),
    )
    for name in ("__init__", "begin_update", "end_update"):
        watch(SleepingEngine, name, engine_move(name))
    watch(SleepingEngine, "sleep", lambda _: moves.append("sleep"))
    return moves


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}], ids=["reference", "LoRA"])
@pytest.mark.long
def test_the_weights_leave_before_the_engine_wakes(settings, tmp_path, monkeypatch, capsys, changes):
    keys = {"train": {"steps": 2, "eval_every": 1} | changes, "checkpoint": {"every": 1}}
    job = resolve(settings, algorithm={"advantage": "grpo"}, **keys)
    with monkeypatch.context() as roomy:
        assert (moves := watch_turns(roomy, 20 * GIB)) == []
        train(job, tmp_path / "roomy")
        assert "unpark" not in moves and "park_frozen" not in capsys.readouterr().out
    moves = watch_turns(monkeypatch, 4 * GIB)
    train(job, tmp_path / "tight")
    assert "train.park_frozen = true" in capsys.readouterr().out
    wake = ["begin_update", "end_update", "sleep"]
    assert moves[:9] == ["__init__", "sleep", *wake, "unpark", *wake]  # the start, step 1, its evaluation
    assert set(moves) == {"__init__", "unpark", *wake}
    assert outcome(tmp_path / "tight") == outcome(tmp_path / "roomy")
    for folder in ("tight", "roomy"):
        moves.append((tmp_path / folder / "model/model.safetensors").read_bytes())
    assert moves[-1] == moves[-2]


def test_an_engine_that_runs_out_of_memory_as_it_starts_gets_more(settings, tmp_path, monkeypatch, capsys):
    watch_turns(monkeypatch, 20 * GIB)
    monkeypatch.setattr(
        memory_fit.MemoryFit, "chooses_engine", property(lambda _: True, lambda *_: None), False
    )
    start, backoffs = SleepingEngine.__init__, []

    def fail_once(engine, spec):
        backoffs.append(spec.backoff)
        if not spec.backoff:
            raise OutOfMemory("sampler 0 ran out of memory", passes=False, engine=True)
        start(engine, spec)

    monkeypatch.setattr(SleepingEngine, "__init__", fail_once)
    train(resolve(settings, train={"steps": 1}), tmp_path)
    printed = capsys.readouterr().out
    assert backoffs == [0, 1] and printed.index("goes on from step 0") < printed.index("park_frozen = true")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"train": {"park_frozen": True}, "placement": {"mode": "split"}}, "GPUs of their own"),
        ({"train": {"offload_activations": True, "gradient_checkpointing": False}}, "remove one"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(settings, changes, words):
    with pytest.raises((BadInput, ValueError), match=words):
        resolve(settings, **changes)
