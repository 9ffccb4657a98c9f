"""The turns on a shared GPU, with an engine that loses its weights in its sleep, as vLLM's does.

This module is the back end.
"""

import sys

import pytest
import torch

from clusterctl.errors import Error
from clusterctl.trainer import loop
from clusterctl.trainer.learner import Learner
from clusterctl.trainer.sampling import plain, transformers
from clusterctl.trainer.team import Team
from tests.trainer.inprocess import outcome, resolve, train


class Engine(transformers.Engine):
    awake = False

    def sleep(self):
        super().sleep()
        Engine.awake = False
        for parameter in self.model.parameters():
            torch.nn.init.normal_(parameter)

    def end_update(self):
        Engine.awake = True

    def generate(self, requests, temperature):
        assert Engine.awake
        return super().generate(requests, temperature)


def sender(job, engines, weights, rank):
    return lambda: [engines[0].load_weights(bucket) for bucket in plain.buckets(weights, 5000)]


def share_a_gpu(monkeypatch):
    def only_while_it_sleeps(method):
        def checked(*args):
            assert not Engine.awake, method
            return method(*args)

        return checked

    monkeypatch.setattr(loop, "choose_backend", lambda _: sys.modules[__name__])
    monkeypatch.setattr(Team, "sleeps", property(lambda _: True, lambda *_: None), raising=False)
    for name in ("build", "logprobs", "reference_logprobs", "values", "update", "begin_save"):
        monkeypatch.setattr(Learner, name, only_while_it_sleeps(getattr(Learner, name)))


@pytest.mark.parametrize("changes", [{"critic_warmup": 1}, {"lora_rank": 2}], ids=["warm-up", "lora"])
def test_taking_turns_changes_no_result(settings, tmp_path, monkeypatch, changes):
    job = resolve(settings, train={"eval_every": 1} | changes, checkpoint={"every": 2, "keep": 1})
    train(job, tmp_path / "embedded")
    share_a_gpu(monkeypatch)
    train(job, tmp_path / "turns")
    for found, expected in zip(outcome(tmp_path / "turns"), outcome(tmp_path / "embedded"), strict=True):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_a_sync_that_fails_in_silence_ends_the_run(settings, tmp_path, monkeypatch):
    share_a_gpu(monkeypatch)
    monkeypatch.setattr(Engine, "load_weights", lambda *_: None)
    with pytest.raises(Error, match="the weight sync has failed"):
        train(resolve(settings), tmp_path)
