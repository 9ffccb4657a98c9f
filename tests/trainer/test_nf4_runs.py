"""Runs in NF4: what they compute, what they leave, and what starts from that."""

import json
import shutil
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from clusterctl.common.data import lora_merge
from clusterctl.common.runfolder.protocol import RESUME
from clusterctl.errors import BadInput, Error
from clusterctl.node.runs import run_models
from clusterctl.trainer.model import lora, networks, quantization
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.model.weights import AdapterWeights
from clusterctl.trainer.sampling import EngineSpec, transformers
from tests.common.chat.families import TRL
from tests.control.runs.model_kit import write_tiny_job
from tests.trainer import inprocess, nf4_kit, tiny
from tests.trainer.inprocess import lines, outcome, planned, train
from tests.trainer.test_sft import PAIRS, sft_job

PACK = Pack.of(tiny.pairs(8))


@torch.no_grad()
def logprobs(model):
    return networks.Policy(model)(PACK, 1.0)[0]


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    """Two steps of GRPO in bf16, with an adapter on some of the layers."""
    folder = tmp_path_factory.mktemp("nf4")
    keys = {"steps": 2, "precision": "bf16", "lora_targets": ["q_proj", "down_proj"]}
    slots = train(nf4_kit.job(settings, train=keys, checkpoint={"every": 2}), folder)
    (folder / "job.json").write_text("{}")
    return SimpleNamespace(
        folder=folder, model=folder / "model", policy=slots.groups["learner"].members[0].model
    )


@pytest.mark.slow
def test_sft_equals_trls_for_three_steps(tmp_path, monkeypatch):
    if not TRL.exists():
        pytest.skip("`make test-setup` installs TRL")
    document = sft_job(tmp_path, PAIRS, data={"eval": None}, lora_rank=4)
    document["model"]["quantization"] = "nf4"
    train(planned(document), tmp_path / "run")

    monkeypatch.syspath_prepend(TRL)
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)
    import datasets
    import peft
    import trl

    rows = [{"prompt": row["prompt"], "completion": f" {row['answer']} "} for row in PAIRS]
    settings = trl.SFTConfig(
        tmp_path / "trl",
        max_steps=3,
        per_device_train_batch_size=len(PAIRS),
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    base = nf4_kit.theirs(tmp_path / "model")
    for layer in base.model.layers:
        layer.self_attn.attention_dropout = 0.0
    adapter = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
    theirs = trl.SFTTrainer(
        base, settings, train_dataset=datasets.Dataset.from_list(rows), peft_config=adapter
    )
    for parameter in theirs.model.parameters():  # some releases put the adapter in bf16, whatever `bf16` says
        parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    start = dict(AdapterWeights(nf4_kit.ours(tmp_path / "model")))
    peft.set_peft_model_state_dict(theirs.model, start)
    theirs.train()

    losses = [line["loss"] for line in theirs.state.log_history if "loss" in line]
    found = safetensors.torch.load_file(tmp_path / "run/adapter" / lora.WEIGHTS_FILE)
    expected = peft.get_peft_model_state_dict(theirs.model)
    assert [line["loss"] for line in outcome(tmp_path / "run")] == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    assert min((found[name] - start[name]).abs().max() for name in found) > 1e-2


@pytest.mark.long
def test_the_learners_sample_their_own_base_and_keep_it_with_the_best_model(run):
    assert max(line["rollout/gap"] for line in outcome(run.folder)) < 0.01
    [best] = (run.folder / "checkpoints/best").iterdir()
    assert (best / run_models.NF4_BASE).read_bytes() == (run.model / run_models.NF4_BASE).read_bytes()


@pytest.mark.parametrize("quantized", ["nf4", None])
def test_eval_has_the_policy_that_was_trained(run, settings, quantized):
    model = {"path": f"node:{run.model}", "quantization": quantized}
    job = nf4_kit.job(settings | {"task": "eval"}, model=model, train={"precision": "bf16"})
    engine = transformers.TransformersEngine(EngineSpec(job, 0, "auto", [], False))
    assert torch.equal(logprobs(engine.model), logprobs(run.policy))
    assert engine.base_checksums() == [quantization.checksums(run.policy) if quantized else {}]


def test_further_training_starts_as_that_policy_which_is_also_its_reference(run, tmp_path):
    model = nf4_kit.ours(run.model, torch.bfloat16, lora_rank=8, lora_alpha=32.0)
    assert torch.equal(logprobs(model), logprobs(run.policy))
    moved = logprobs(nf4_kit.move_adapter(model))
    with lora.disabled(model):
        assert torch.equal(logprobs(model), logprobs(run.policy))
    assert torch.equal(logprobs(model), moved) and not torch.equal(moved, logprobs(run.policy))

    third = nf4_kit.ours(nf4_kit.export(model, run.model, tmp_path), torch.bfloat16, lora_rank=8)
    assert torch.equal(logprobs(third), moved)


def test_the_adapter_of_further_training_names_the_first_base(run, settings, tmp_path):
    keys = {"steps": 1, "precision": "bf16"}
    train(nf4_kit.job(settings, model={"path": f"node:{run.model}"}, train=keys), tmp_path)
    first, second = (
        json.loads((one / "adapter" / lora_merge.CONFIG_FILE).read_text()) for one in (run.folder, tmp_path)
    )
    assert second["base_model_name_or_path"] == first["base_model_name_or_path"]
    assert outcome(tmp_path)[0]["kl"] == 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"lora_rank": 2}, "whose rank is 4"), ({"lora_targets": ["q_proj"]}, r"leaves out .*down_proj")],
)
def test_an_adapter_too_small_for_the_earlier_one_is_refused(run, keys, message):
    with pytest.raises(BadInput, match=message):
        nf4_kit.ours(run.model, **keys)


def other_weights(model):
    tensors = safetensors.torch.load_file(model / "model.safetensors")
    safetensors.torch.save_file(
        {name: 1.1 * one for name, one in tensors.items()}, model / "model.safetensors"
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda model: shutil.rmtree(model.with_name("adapter")), "without its adapter"),
        (lambda model: (model / run_models.NF4_BASE).write_bytes(b"cut"), "is damaged"),
        (other_weights, "differs from the stored NF4 base"),
    ],
)
def test_a_model_that_is_no_longer_whole_is_refused(run, tmp_path, damage, message):
    model = shutil.copytree(run.folder, tmp_path / "run") / "model"
    damage(model)
    with pytest.raises(BadInput, match=message):
        nf4_kit.ours(model)


def test_a_resume_on_a_base_that_rounds_otherwise_says_so(run, settings, tmp_path, capsys):
    """The files are in fp32, so bf16 rounds them once more."""
    folder = shutil.copytree(run.folder, tmp_path / "run")
    for steps, precision in ((3, "bf16"), (4, "fp32")):
        keys = {"steps": steps, "precision": precision, "lora_targets": ["q_proj", "down_proj"]}
        train(nf4_kit.job(settings, train=keys), folder, RESUME)
        assert ("rounds to other NF4 values" in capsys.readouterr().out) == (precision == "fp32")


def test_an_engine_with_another_base_ends_the_run(settings, tmp_path, monkeypatch):
    load = transformers.TransformersEngine._load

    def one_bit_off(engine):
        model = load(engine)
        model.model.layers[1].mlp.up_proj.base_layer.packed[5] ^= 1
        return model

    monkeypatch.setattr(transformers, "sender", inprocess.sender)
    monkeypatch.setattr(transformers.TransformersEngine, "_load", one_bit_off)
    with pytest.raises(Error, match=r"sampler 0 .* 1 of 14 layers .* model\.layers\.1\.mlp\.up_proj"):
        train(nf4_kit.job(settings, placement={"mode": "split"}), tmp_path)


@pytest.mark.slow
def test_ppo_trains_a_critic_on_the_quantized_base(settings, tmp_path):
    slots = train(nf4_kit.job(settings, algorithm={"advantage": "gae"}), tmp_path)
    learner = slots.groups["learner"].members[0]
    critic = quantization.checksums(learner.trained["critic"].engine)
    assert [*critic.values()] == [*learner.base_checksums().values()] and len(critic) == 14
    assert outcome(tmp_path)[-1]["critic/value"] != 0


def eval_responses(folder, step):
    samples = lines(folder / "samples.jsonl")
    return [one["response"] for one in samples if (one["split"], one["step"]) == ("eval", step)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "placement"),
    [("bf16", {"learners": 2}), ("fp32", {"learners": 1, "mode": "split", "engines": 1})],
    ids=["two learners", "split"],
)
def test_grpo_resumes_bit_for_bit_and_eval_gives_its_score(cluster, precision, placement):
    tables = {
        "model": {"quantization": "nf4"},
        "algorithm": {"advantage": "grpo"},
        "checkpoint": {"every": 2},
    }
    tables["train"] = {"lora_rank": 4, "precision": precision, "critic_lr": None}
    tables["rollout"] = {"eval_samples": 32, "eval_temperature": 1.0}
    job = write_tiny_job(cluster, placement=placement | {"cpus": 1}, **tables)
    whole = cluster.run_dir(cluster.json("submit", job)["id"])
    assert max(line["rollout/gap"] for line in outcome(whole)) < {"bf16": 0.01, "fp32": 1e-5}[precision]

    broken = cluster.json("submit", job, "--set", "train.steps=2")["id"]
    plain = write_tiny_job(cluster, placement=placement | {"cpus": 1}, **tables | {"model": {}})
    assert (
        'it was "nf4" for the checkpoint' in cluster.run("submit", plain, "--resume", broken, code=2).stderr
    )
    cluster.run("submit", "--resume", broken, "--set", "train.steps=4")
    assert outcome(cluster.run_dir(broken))[2:] == outcome(whole)[2:]
    for file in ("model/model.safetensors", f"adapter/{lora.WEIGHTS_FILE}"):
        assert (cluster.run_dir(broken) / file).read_bytes() == (whole / file).read_bytes()

    engines = f"placement.engines={placement['learners']}"
    options = ("--model", f"run:{broken}", "--set", engines)
    evaluated = cluster.run_dir(cluster.json("eval", job, *options)["id"])
    assert json.loads((evaluated / "job.json").read_text())["job"]["model"]["quantization"] == "nf4"
    assert eval_responses(evaluated, 0) == eval_responses(whole, 4) != eval_responses(whole, 0)
    assert outcome(evaluated)[0]["eval/reward"] == outcome(whole)[-1]["eval/reward"]
    assert cluster.packets_to_outside() == 0
