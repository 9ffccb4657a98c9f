"""A dependency that lacks a private part ends the run, with its name and both versions."""

from importlib.metadata import version

import pytest

from clusterctl.errors import Error
from clusterctl.trainer import private
from tests.trainer.inprocess import resolve, train


def losing(name, function, pick):
    """`function`, but what it builds lacks the attribute."""

    def changed(*args, **named):
        result = function(*args, **named)
        delattr(pick(result, args), name)
        return result

    return changed


def first(result, args):
    return result[0]


@pytest.mark.parametrize(
    ("package", "builder", "name", "pick"),
    [
        ("deepspeed", "initialize", "enable_backward_allreduce", first),
        ("torch", "optim.AdamW.__init__", "_step_supports_amp_scaling", lambda _, args: args[0]),
        ("transformers", "AutoModelForCausalLM.from_pretrained", "_weight_conversions", first),
        (
            "peft",
            "inject_adapter_in_model",
            "fan_in_fan_out",
            lambda model, _: model.model.layers[0].mlp.up_proj,
        ),
    ],
)
def test_a_missing_part_ends_the_run(settings, tmp_path, monkeypatch, package, builder, name, pick):
    monkeypatch.setattr(f"{package}.{builder}", losing(name, private.require(package, builder), pick))
    with pytest.raises(Error) as error:
        train(resolve(settings, train={"lora_rank": 2}), tmp_path)
    assert str(error.value).startswith(f"{package} {version(package)} has no `{name}`")
    assert str(error.value).endswith(f"{package}=={private.TESTED[package]}")
    assert not (tmp_path / "metrics.jsonl").exists()


def test_checkpointing_that_would_not_run_ends_the_run(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.PreTrainedModel.activation_checkpointing_enable", lambda *_: None)
    with pytest.raises(Error, match="has no `gradient_checkpointing`"):
        train(resolve(settings, train={"gradient_checkpointing": True}), tmp_path)


@pytest.mark.parametrize("path", ["no_such_module.part", "nn.no_such_part"])
def test_a_missing_module_or_name_is_named(path):
    with pytest.raises(Error, match=f"torch .* has no `{path}`"):
        private.require("torch", path)
