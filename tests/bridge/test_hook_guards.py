"""A trainer that lacks a private part which the hooks use ends the run with a message."""

import sys
from argparse import Namespace
from types import ModuleType

import pytest

from clusterctl.bridge import hooks, logs, process
from clusterctl.common.runfolder import protocol
from clusterctl.control.engines import ENGINES
from clusterctl.errors import BadInput

SETTINGS = Namespace(ckpt=Namespace(save_steps=9), eval=Namespace(steps=9))


def trainer_class(settings=SETTINGS):
    class Trainer:
        strategy = Namespace(args=settings)

        def save_logs_and_checkpoints(self, *_, **__):
            pass

    return Trainer


@pytest.fixture
def openrlhf(tmp_path, monkeypatch):
    """Hooks a given class as OpenRLHF's PPOTrainer, and returns what then stands in its place."""
    monkeypatch.setenv(protocol.RUN_DIR, str(tmp_path))
    monkeypatch.setitem(sys.modules, "openrlhf.trainer.ppo_trainer", module := ModuleType("ppo_trainer"))

    def hook(trainer, name="PPOTrainer"):
        setattr(module, name, trainer)
        hooks._hook_class("ppo_trainer", "PPOTrainer", 5)
        return module.PPOTrainer

    return hook


@pytest.mark.parametrize("engine", ["openrlhf", "verl"])
def test_the_tested_version_is_the_engines(engine):
    assert hooks.TESTED[engine] == ENGINES[engine].version


def test_openrlhf_with_another_class_or_method(openrlhf):
    with pytest.raises(RuntimeError, match=r"openrlhf lacks PPOTrainer.* tested openrlhf 0\.11\.2"):
        openrlhf(trainer_class(), name="Renamed")
    with pytest.raises(RuntimeError, match="openrlhf lacks save_logs_and_checkpoints"):
        openrlhf(type("Trainer", (), {}))


def test_openrlhf_with_other_settings_or_arguments(openrlhf):
    with pytest.raises(RuntimeError, match=r"lacks strategy\.args\.ckpt\.save_steps"):
        openrlhf(trainer_class(Namespace(save_steps=9)))().save_logs_and_checkpoints(1, {})
    with pytest.raises(RuntimeError, match="lacks the step"):
        openrlhf(trainer_class())().save_logs_and_checkpoints(global_step=1)


def test_openrlhf_that_loads_its_data_otherwise(openrlhf):
    with pytest.raises(RuntimeError, match="openrlhf lacks prepare_datasets"):
        hooks._hook_datasets()


def test_sft_reports_its_loss_or_ends(openrlhf, monkeypatch, capsys):
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_rank", lambda: 0)
    trainer = openrlhf(trainer_class())()
    with pytest.raises(RuntimeError, match=r"lacks strategy\.all_reduce"):
        trainer.save_logs_and_checkpoints(1, {"loss_mean": 0.5})
    trainer.strategy.all_reduce = dict
    with pytest.raises(RuntimeError, match="lacks loss_mean"):
        trainer.save_logs_and_checkpoints(1, {"loss": 0.5})
    trainer.save_logs_and_checkpoints(1, {"loss_mean": 0.5})
    assert logs.openrlhf_sft(capsys.readouterr().out)["loss"] == 0.5


def test_an_actor_class_is_made_anew_from_the_hooked_class(openrlhf):
    ray = pytest.importorskip("ray")
    hooked = openrlhf(ray.remote(trainer_class()))
    assert isinstance(hooked, ray.actor.ActorClass)
    assert hooked.__ray_actor_class__.save_logs_and_checkpoints.__name__ == "after_step"

    del hooked.__ray_metadata__.modified_class.__ray_actor_class__
    with pytest.raises(RuntimeError, match="ray lacks __ray_actor_class__"):
        openrlhf(hooked)


def test_verl_with_another_config_or_loop(tmp_path):
    with pytest.raises(RuntimeError, match=r"verl lacks trainer\.save_freq.* tested verl 0\.9\.1"):
        hooks.VerlCallback(Namespace(trainer=Namespace()))

    callback = hooks.VerlCallback(Namespace(trainer=Namespace(save_freq=9, stop_file=tmp_path)))
    callback._watch()
    callback.on_save(trainer := Namespace(on_step_begin=None))
    assert trainer.on_step_begin is hooks.hold
    with pytest.raises(RuntimeError, match="verl lacks on_step_begin"):
        callback.on_save(Namespace())


def test_the_bridge_ends_the_run_with_the_message(tmp_path, monkeypatch):
    (tmp_path / "openrlhf/trainer").mkdir(parents=True)
    monkeypatch.setitem(process.ENVIRONMENT, "PYTHONPATH", str(tmp_path))
    command = hooks.wrapped(["python", "-m", "openrlhf.cli.train_sft"], 5)
    metrics = logs.MetricsWriter(tmp_path / protocol.METRICS, logs.openrlhf_sft, 5)
    with pytest.raises(BadInput, match=r"^this openrlhf lacks openrlhf\.trainer\.sft_trainer.* 0\.11\.2$"):
        process.TrainerProcess(command, metrics).finish(lambda: False)
