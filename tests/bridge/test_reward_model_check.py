"""Which reward models may go to OpenRLHF and verl."""

import json

import pytest
import torch
from safetensors.torch import load_file

from clusterctl.bridge.__main__ import prepare
from clusterctl.common.config.external import ExternalPpoJob
from clusterctl.errors import BadInput
from tests.lab.lab import merged
from tests.trainer import tiny


@pytest.fixture
def verdict(tmp_path):
    def of(engine, change=None, extra=None, **options):
        judge = tiny.save_judge(tmp_path / "model", tmp_path / "judge", **options)
        if change:
            change(judge)
        keys = {"engine": engine, "reward": {"function": None, "model": f"node:{judge}"}, "extra": extra}
        try:
            prepare(ExternalPpoJob.model_validate(merged(task, keys)), tmp_path)
        except BadInput as error:
            return str(error)
        return "accepted"

    task = tiny.save_task(tmp_path)
    return of


def resaved(head):
    """In the older format, with the head under that name, or without it."""

    def change(folder):
        weights = load_file(folder / "model.safetensors")
        score = weights.pop("score.weight")
        torch.save(weights | ({f"{head}.weight": score} if head else {}), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()

    return change


def swap_two_words(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words["a"], words["b"] = words["b"], words["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def rename_the_end_token(folder):
    for file in folder.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<end>", "<stop>"))


@pytest.mark.parametrize("engine", ["openrlhf", "verl"])
def test_it_needs_a_head_with_one_output(verdict, engine):
    assert verdict(engine) == verdict(engine, resaved("score")) == "accepted"
    assert "has no head with one output" in verdict(engine, labels=2)
    assert "has no head with one output" in verdict(engine, resaved(None))


def test_weights_that_are_cut_short_are_named(verdict):
    def cut(name):
        return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:999])

    assert "cannot read the weights" in verdict("verl", cut("model.safetensors"))
    assert "cannot read the weights" in verdict(
        "verl", lambda at: resaved("")(at) or cut("pytorch_model.bin")(at)
    )


def test_openrlhf_finds_the_head_by_its_name(verdict):
    assert "has value.weight, but OpenRLHF reads score.weight" in verdict("openrlhf", resaved("value"))
    assert verdict("openrlhf", resaved("value"), {"ds.value_head_prefix": "value"}) == "accepted"


def test_only_openrlhf_needs_the_policys_tokens(verdict):
    assert "different ids for 2 of the policy's 22 tokens" in verdict("openrlhf", swap_two_words)
    assert verdict("verl", swap_two_words) == verdict("openrlhf", rename_the_end_token) == "accepted"


def test_only_verl_needs_a_chat_template(verdict):
    assert "has no chat template" in verdict("verl", chat=False)
    assert verdict("openrlhf", chat=False) == "accepted"
