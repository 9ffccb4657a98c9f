"""The turns on a shared GPU, with an engine that loses its weights in its sleep, as vLLM's does.

This module is the back end.
"""

import functools
import sys

import pytest
import torch

from clusterctl.errors import Error
from clusterctl.trainer import loop
from clusterctl.trainer.sampling import transformers
from clusterctl.trainer.workers.learner import Learner
from clusterctl.trainer.workers.worker_groups import Workers
from tests.trainer.inprocess import outcome, resolve, sender, train

__all__ = ["ENGINE", "sender"]


class SleepingEngine(transformers.TransformersEngine):
    awake = False

    def sleep(self):
        super().sleep()
        SleepingEngine.awake = False
        for parameter in self._weights().tensors.values():
            torch.nn.init.normal_(parameter)

    def end_update(self):
        SleepingEngine.awake = True

    def poll(self, added, rounds):
        assert SleepingEngine.awake
        return super().poll(added, rounds)


ENGINE = SleepingEngine


def share_a_gpu(monkeypatch):
    def only_while_it_sleeps(method):
        @functools.wraps(method)  # a call to an actor goes by the method's name
        def checked(*args):
            assert not SleepingEngine.awake, method
            return method(*args)

        return checked

    monkeypatch.setattr(loop, "choose_backend", lambda _: sys.modules[__name__])
    monkeypatch.setattr(Workers, "sleeps", property(lambda _: True, lambda *_: None), raising=False)
    for name in ("build", "forward", "update", "begin_save"):
        monkeypatch.setattr(Learner, name, only_while_it_sleeps(getattr(Learner, name)))


@pytest.mark.parametrize("changes", [{"critic_warmup": 1}, {"lora_rank": 2}], ids=["warm-up", "lora"])
@pytest.mark.long
def test_taking_turns_changes_no_result(settings, tmp_path, monkeypatch, changes):
    job = resolve(settings, train={"eval_every": 1} | changes, checkpoint={"every": 2, "keep": 1})
    train(job, tmp_path / "embedded")
    share_a_gpu(monkeypatch)
    train(job, tmp_path / "turns")
    for found, expected in zip(outcome(tmp_path / "turns"), outcome(tmp_path / "embedded"), strict=True):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_a_sync_that_fails_in_silence_ends_the_run(settings, tmp_path, monkeypatch):
    share_a_gpu(monkeypatch)
    monkeypatch.setattr(SleepingEngine, "load_weights", lambda *_: None)
    with pytest.raises(Error, match="the weight sync has failed"):
        train(resolve(settings), tmp_path)
