"""A LoRA run's model as the source of an evaluation, and of further training."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers

from clusterctl.bridge import collect
from clusterctl.common.data import lora_merge
from clusterctl.node.runs import run_models
from clusterctl.runner.copies.mirror import Mirror
from clusterctl.trainer.model import lora, networks
from clusterctl.trainer.model.weights import ModuleWeights
from clusterctl.trainer.sampling import EngineSpec
from clusterctl.trainer.sampling.transformers import TransformersEngine
from tests.control.runs.model_kit import write_tiny_job
from tests.trainer import families, lora_runs, tiny
from tests.trainer.inprocess import lines, resolve
from tests.trainer.lora_runs import CPU, logprobs, trainers_logprobs

WHOLE = pytest.approx(1, abs=0.15)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return lora_runs.make(tmp_path_factory.mktemp("lora"))


def evaluator(settings, model):
    job = resolve(settings | {"task": "eval"}, model={"path": f"node:{model}"}, train={"precision": "bf16"})
    return TransformersEngine(EngineSpec(job, 0, "auto", [], False)).model


def in_bf16(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).eval()


@pytest.mark.long
def test_eval_in_bf16_has_the_whole_change_that_the_merge_loses(run, settings):
    assert run.share_of_the_change(logprobs(in_bf16(run.model))) < 0.6
    assert run.share_of_the_change(trainers_logprobs(evaluator(settings, run.model))) == WHOLE


@pytest.mark.parametrize("name", ["gpt2", "gemma3", "qwen3_moe"])
def test_the_base_and_the_adapter_come_back_as_they_were_trained(tmp_path, settings, name):
    (families.save if name in families.ALL else tiny.save_model)(tmp_path / "base", name)
    policy = lora_runs.start(tmp_path / "base")
    for layer in lora.layers(policy).values():
        layer.lora_B[lora.ADAPTER].weight.data.normal_(std=0.01)
    model = lora_runs.export(policy, tmp_path / "base", tmp_path / "run")
    shutil.rmtree(tmp_path / "base")
    loaded, trained = dict(ModuleWeights(evaluator(settings, model))), dict(ModuleWeights(policy))
    torch.testing.assert_close(loaded, trained, rtol=0, atol=1e-8)


def test_an_adapter_that_cannot_be_taken_out_is_evaluated_in_fp32(run, settings, tmp_path, capsys):
    copy = shutil.copytree(run.model.parent, tmp_path / "run")
    config = copy / "adapter" / lora_merge.CONFIG_FILE
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_rslora": True}))
    assert run.share_of_the_change(trainers_logprobs(evaluator(settings, copy / "model"))) == WHOLE
    assert "samples in fp32" in capsys.readouterr().out


def test_further_training_in_bf16_starts_with_the_whole_change(run, tmp_path):
    ours = networks.load(f"node:{run.model}", torch.bfloat16, CPU)
    assert run.share_of_the_change(trainers_logprobs(ours)) == WHOLE

    snapshot = shutil.copytree(run.model, tmp_path / run_models.SNAPSHOTS / "a/step-1")
    shutil.copytree(run.model.with_name("adapter"), snapshot / "adapter")
    for_others = transformers.AutoModelForCausalLM.from_pretrained(lora_merge.rounded_copy(snapshot))
    torch.testing.assert_close(for_others.state_dict(), ours.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(512, 4096), (4096, 512), (1000, 1001)])
@pytest.mark.parametrize("share", [0, 0.01, 0.3, -0.3])
def test_rounding_has_no_bias_in_any_row_or_column(shape, share):
    step = 2**-7  # between the numbers of bf16 from 1 to 2
    for sign in (1, -1):
        weight = torch.full(shape, sign * (1.5 + share * step))
        errors = (lora_merge.rounded(weight).float() - weight) / step
        assert errors.abs().max() < 1 and errors.mean().abs() < 1e-3
        assert max(errors.mean(0).abs().max(), errors.mean(1).abs().max()) < 0.05


def test_the_adapter_of_verl_is_kept_and_merged_with_no_loss(run, settings, tmp_path, monkeypatch):
    def verls_merger(command, timeout):
        base = command[command.index("--target_dir") + 1]
        in_bf16(run.model.parents[1] / "base").save_pretrained(base)
        tiny.save_tokenizer(base)
        shutil.copytree(run.model.with_name("adapter"), base / "lora_adapter")
        return subprocess.CompletedProcess(command, 0)

    actor = "checkpoints/global_step_1/actor"
    for name in ("job.json", f"{actor}/huggingface/config.json", f"{actor}/{collect.LORA}"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    monkeypatch.setattr(collect, "subprocess", SimpleNamespace(run=verls_merger))
    collect.collect("verl", tmp_path, Mirror(tmp_path))
    assert run_models.adapter_of(tmp_path / "model") == tmp_path / "adapter"
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").eval()
    assert run.share_of_the_change(logprobs(merged)) == pytest.approx(1, abs=0.01)
    evaluated = evaluator(settings, tmp_path / "model")
    assert lora.layers(evaluated) and run.share_of_the_change(trainers_logprobs(evaluated)) == WHOLE


@pytest.mark.slow
def test_eval_of_a_lora_run_and_of_its_best_gives_the_responses_that_training_scored(cluster):
    tables = {"algorithm": {"advantage": "grpo", "kl_coef": 0}, "checkpoint": {"every": 1}}
    tables["train"] = {"steps": 2, "lora_rank": 8, "lr": 1e-4, "precision": "bf16", "critic_lr": None}
    tables["rollout"] = {"eval_samples": 128, "eval_temperature": 1.0}
    job = write_tiny_job(cluster, placement={"learners": 1, "engines": 1, "cpus": 1}, **tables)
    folder = cluster.run_dir(cluster.json("submit", job)["id"])

    def responses(folder, step):
        samples = lines(folder / "samples.jsonl")
        return [one["response"] for one in samples if (one["split"], one["step"]) == ("eval", step)]

    [best] = (folder / "checkpoints/best").iterdir()  # which the job did not ask for
    scores = {row["step"]: row["eval/reward"] for row in lines(folder / "metrics.jsonl")}
    best_step = json.loads((best / "score.json").read_text())["step"]
    assert scores[best_step] == max(scores.values())
    shutil.rmtree(cluster.home / "task/model")
    for source, step in (("run:tiny", 2), ("run:tiny@best", best_step)):
        evaluated = cluster.run_dir(cluster.json("eval", job, "--model", source)["id"])
        assert responses(evaluated, 0) == responses(folder, step) != responses(folder, 0)


@pytest.mark.slow
def test_zero_3_starts_from_the_same_rounded_weights_on_two_learners(run, cluster):
    """At a rate that changes nothing, the model that comes out is the one that went in."""
    tables = {"algorithm": {"advantage": "grpo", "kl_coef": 0}, "checkpoint": {"every": 0}}
    tables["train"] = {"steps": 1, "lr": 1e-30, "precision": "bf16", "zero_stage": 3, "critic_lr": None}
    job = write_tiny_job(cluster, placement={"learners": 2, "cpus": 1}, **tables)
    shutil.copytree(run.model.parent, cluster.home / "task/fetched")
    folder = cluster.run_dir(cluster.json("submit", job, "--set", "model.path=fetched/model")["id"])
    saved = safetensors.torch.load_file(folder / "model/model.safetensors")
    merge = lora_merge.find(run.model)
    for name in merge.layers:
        torch.testing.assert_close(saved[name], lora_merge.rounded(merge.merged(name)), rtol=0, atol=1e-20)
