"""Which route the weights take, and that a run is the same by patches as by whole tensors."""

from dataclasses import replace

import pytest

from clusterctl.common.runfolder import protocol
from clusterctl.errors import Error
from clusterctl.trainer import loop
from clusterctl.trainer.sampling import host_copy, ray_transfer
from clusterctl.trainer.sampling.transformers import TransformersEngine
from clusterctl.trainer.workers.weight_route import sender_ranks, wants_patches
from tests.trainer.inprocess import HERE, LocalSlots, lines, outcome, resolve
from tests.trainer.sampling.patching import without_ray


def on(*nodes):
    return [replace(HERE, node=node, node_id=node) for node in nodes]


@pytest.mark.parametrize(
    ("mode", "transfer", "form", "engines", "expected"),
    [
        ("split", "auto", "checkpoint", ["n2"], True),
        ("split", "auto", "module", ["n1", "n2"], True),
        ("split", "auto", "checkpoint", ["n1"], False),
        ("split", "patches", "checkpoint", ["n1"], True),
        ("split", "whole", "checkpoint", ["n2"], False),
        ("split", "plain", "checkpoint", ["n2"], False),
        ("split", "auto", "adapter", ["n2"], False),
        ("shared", "auto", "checkpoint", ["n1", "n2"], False),
    ],
)
def test_split_engines_on_another_node_get_patches(settings, mode, transfer, form, engines, expected):
    job = resolve(settings, placement={"mode": mode}, rollout={"weight_transfer": transfer})
    assert wants_patches(job, form, on("n1"), on(*engines)) == expected


def test_whole_tensors_come_from_a_learner_on_the_engines_node(settings, monkeypatch):
    ranks = sender_ranks(on("n1", "n1", "n2", "n2"), on("n1", "n2", "n2", "n3"))
    assert ranks == [0, 2, 2, 0]
    fed = []
    monkeypatch.setattr(ray_transfer, "stream", lambda engines, *_: fed.append(engines))
    for rank in range(4):
        weights = iter([("gathered", None)])
        ray_transfer.sender(resolve(settings), list("abcd"), weights, rank, ranks)()
        assert rank in ranks or not list(weights)
    assert fed == [["a", "d"], ["b", "c"]]


@pytest.fixture
def train(settings, monkeypatch):
    """Trains with the engine on another node, and returns each step's bytes."""
    without_ray(monkeypatch)

    def train(folder, transfer="auto", steps=3, start=protocol.FRESH):
        changes = {"steps": steps, "precision": "bf16", "lr": 1e-4}
        rollout = {"weight_transfer": transfer}
        job = resolve(
            settings, placement={"mode": "split"}, rollout=rollout, train=changes, data={"eval": None}
        )
        slots = LocalSlots(job)
        slots.engines = on("n2")
        folder.mkdir(exist_ok=True)
        loop.train(job, folder, start, lambda *_: slots)
        return [line["sync/bytes"] for line in lines(folder / "metrics.jsonl")]

    return train


def test_patches_change_no_result_and_a_resume_sends_everything(train, tmp_path, capsys):
    [model] = set(train(tmp_path / "whole", "whole", 4))
    train(tmp_path / "patches", steps=2)
    first, second, resumed, last = train(tmp_path / "patches", steps=4, start=protocol.RESUME)
    assert first == 0 and 0 < second < model / 2 and resumed > 0.98 * model and 0 < last < model / 2
    for found, expected in zip(outcome(tmp_path / "patches"), outcome(tmp_path / "whole"), strict=True):
        assert found | {"steps": 4} == expected
    log = capsys.readouterr().out
    assert "weight transfer: patches" in log and "full weight sync" not in log


def test_with_no_room_for_a_host_copy_whole_tensors_are_sent(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(host_copy, "free_memory", lambda: 0)
    first, second = train(tmp_path, steps=2)
    assert first == second > 0 and "fast path off: weight patches" in capsys.readouterr().out


def test_an_engine_that_does_not_load_its_nodes_copy_ends_the_run(train, tmp_path, monkeypatch):
    monkeypatch.setattr(TransformersEngine, "load_host_copy", lambda _: None)
    with pytest.raises(Error, match="the weight sync has failed"):
        train(tmp_path)
