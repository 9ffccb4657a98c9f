"""Whole runs on the tiny model, in this process."""

import itertools
import re
import tomllib
from pathlib import Path
from statistics import fmean

import pytest
import safetensors.torch
import torch
import transformers
from torch.testing import assert_close

from clusterctl.common.config.ppo import PpoJob
from clusterctl.common.runfolder.protocol import RESUME, RETRY
from clusterctl.errors import Error
from clusterctl.rewards.function import FunctionScorer
from clusterctl.trainer import loop
from clusterctl.trainer.rollout.prompt_set import PromptSet
from clusterctl.trainer.sampling.responses import ResponseBuilder
from clusterctl.trainer.stopping import Stopped
from clusterctl.trainer.workers.worker_groups import BACKENDS, Workers
from tests.trainer.inprocess import lines, outcome, resolve, train

REPO = Path(__file__).parents[2]
ESTIMATORS = ["gae", "grpo", "dr_grpo", "rloo", "reinforce++"]


def column(folder, name):
    return [line.get(name) for line in lines(folder / "metrics.jsonl")]


def rise(folder):
    rewards = column(folder, "reward/mean")
    fifth = len(rewards) // 5
    return fmean(rewards[-fifth:]) - fmean(rewards[:fifth])


def weights(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    "changes",
    [
        *({"algorithm": {"advantage": name}} for name in ESTIMATORS),
        {"train": {"lora_rank": 4, "lr": 1e-2}},
        {"train": {"precision": "bf16"}},
    ],
    ids=[*ESTIMATORS, "lora", "bf16"],
)
@pytest.mark.long
def test_it_learns_and_the_saved_model_is_the_trained_one(settings, tmp_path, changes):
    changes = changes | {"train": {"steps": 20} | changes.get("train", {})}
    train(resolve(settings, **changes), tmp_path)
    assert rise(tmp_path) > 0.3
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    last = lines(tmp_path / "samples.jsonl")[-1]
    assert (last["step"], last["split"]) == (20, "eval")
    prompt = torch.tensor([tokenizer.encode(last["prompt"])])
    response = model.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]
    assert tokenizer.decode(response, skip_special_tokens=True) == last["response"]


@pytest.mark.slow
@pytest.mark.parametrize(("advantage", "seed"), [*((name, 0) for name in ESTIMATORS), ("gae", 1), ("gae", 2)])
def test_the_demo_is_learnt(tmp_path, advantage, seed):
    demo = tomllib.loads((REPO / "ppo.toml").read_text())
    for section, key in (("data", "train"), ("data", "eval"), ("reward", "function")):
        demo[section][key] = f"node:{REPO}/{demo[section][key]}"
    grouped = {"prompts": 6, "samples": 4} if advantage in ("grpo", "dr_grpo", "rloo") else {}
    train(resolve(demo, algorithm={"advantage": advantage}, rollout=grouped, train={"seed": seed}), tmp_path)
    print(f"{advantage}, seed {seed}: the reward rose by {rise(tmp_path):.2f}")
    assert rise(tmp_path) >= 0.3


def test_the_first_mini_batch_has_ratio_one_against_a_pass_of_its_own(settings, tmp_path):
    slots = train(resolve(settings, train={"precision": "bf16", "ppo_epochs": 2}), tmp_path)
    assert slots.groups["learner"].calls.count("forward policy") == 4
    assert column(tmp_path, "policy/first_ratio") == [1.0] * 4
    assert all(ratio != 1.0 for ratio in column(tmp_path, "policy/ratio"))


@pytest.mark.parametrize(
    ("changes", "passes"),
    [
        ({}, {"forward reference", "forward critic"}),
        ({"algorithm": {"advantage": "grpo", "kl_coef": 0.0}}, set()),
        (
            {"algorithm": {"advantage": "grpo"}, "train": {"precision": "bf16", "batch": 16}},
            {"forward reference"},
        ),
        (
            {"algorithm": {"advantage": "grpo", "kl_coef": 0.0}, "train": {"precision": "bf16"}},
            {"forward policy"},
        ),
    ],
)
@pytest.mark.long
def test_only_the_passes_and_models_that_are_needed_run(settings, tmp_path, changes, passes):
    group = train(resolve(settings, **changes), tmp_path).groups["learner"]
    assert set(group.calls) & {"forward policy", "forward reference", "forward critic"} == passes
    assert ("reference" in group.members[0].frozen) == ("forward reference" in passes)
    assert ("critic" in group.members[0].trained) == ("forward critic" in passes)


@pytest.mark.long
def test_skipped_passes_and_micro_batches_change_no_result(settings, tmp_path, monkeypatch):
    train(resolve(settings), tmp_path / "quick")
    monkeypatch.setattr(Workers, "exact", property(lambda _: False, lambda *_: None), raising=False)
    slots = train(resolve(settings, train={"micro_tokens": 12}, placement={"critics": 1}), tmp_path / "full")
    assert (
        "forward policy" in slots.groups["learner"].calls and "forward critic" in slots.groups["critic"].calls
    )
    for quick, full in zip(outcome(tmp_path / "quick"), outcome(tmp_path / "full"), strict=True):
        assert quick == pytest.approx(full, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "metric", "sign"),
    [
        ({"kl_in": "reward", "kl_coef": 1.0}, "kl", -1),
        ({"kl_in": "loss", "kl_coef": 10.0}, "kl", -1),
        ({"entropy_coef": 3.0}, "entropy", 1),
    ],
)
@pytest.mark.long
def test_penalties_and_bonuses_pull_their_way(settings, tmp_path, algorithm, metric, sign):
    for name, changes in (("free", {"kl_coef": 1e-6}), ("pulled", algorithm)):
        train(resolve(settings, algorithm=changes, train={"steps": 16}), tmp_path / name)
    free, pulled = (fmean(column(tmp_path / name, metric)[-4:]) for name in ("free", "pulled"))
    assert (pulled / free) ** sign > 1.5


def test_the_policy_waits_while_the_critic_warms_up(settings, tmp_path):
    train(resolve(settings, train={"critic_warmup": 2, "schedule": "linear"}), tmp_path)
    assert column(tmp_path, "policy/lr") == [None, None, 3e-3, 1.5e-3]
    assert column(tmp_path, "critic/lr") == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])
    assert [kl > 1e-6 for kl in column(tmp_path, "kl")] == [False, False, False, True]


@pytest.mark.parametrize(
    "changes",
    [{}, {"lora_rank": 2}, {"precision": "bf16"}, {"precision": "bf16", "zero_stage": 0}],
    ids=["fp32", "lora", "bf16", "bf16 without ZeRO"],
)
@pytest.mark.long
def test_a_resumed_run_is_the_unbroken_one(settings, tmp_path, monkeypatch, changes):
    changes = {"steps": 6, "schedule": "cosine", "eval_every": 3} | changes
    job = resolve(settings, train=changes, checkpoint={"every": 2})
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(job, whole)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        start = loop.Trainer.start_save
        patch.setattr(loop.Trainer, "start_save", lambda run, s: 1 / (4 - run.step_number) and start(run, s))
        train(job, broken)
    assert column(broken, "step") == [1, 2, 3, 4]
    assert train(job, broken, RETRY).groups["learner"].calls.count("update") == 4 * 2 * 2
    assert outcome(broken) == outcome(whole)
    assert lines(broken / "samples.jsonl") == lines(whole / "samples.jsonl")
    assert_close(weights(broken / "model"), weights(whole / "model"), rtol=0, atol=0)


@pytest.mark.parametrize(("call", "saved"), [(4, 2), (6, 4)], ids=["in a step", "in an evaluation"])
@pytest.mark.long
def test_the_steps_so_far_are_saved_when_the_reward_raises(settings, tmp_path, monkeypatch, call, saved):
    job, calls = resolve(settings, train={"steps": 6, "eval_every": 4}), itertools.count(1)
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(job, whole)

    def score(*args, score=FunctionScorer.grade):
        if next(calls) == call:
            raise Error("the judge is down")
        return score(*args)

    monkeypatch.setattr(FunctionScorer, "grade", score)
    with pytest.raises(Error, match="the judge is down"):
        train(job, broken)
    assert [path.name for path in (broken / "checkpoints").iterdir()] == [f"step-00000{saved}"]
    train(job, broken, RESUME)
    assert column(broken, "reward/mean") == column(whole, "reward/mean")
    assert_close(weights(broken / "model"), weights(whole / "model"), rtol=0, atol=0)


def test_a_stop_before_the_first_step_can_be_resumed(settings, tmp_path):
    (tmp_path / "stop").touch()
    with pytest.raises(Stopped):
        train(resolve(settings), tmp_path)
    (tmp_path / "stop").unlink()
    train(resolve(settings), tmp_path, RESUME)
    assert column(tmp_path, "step") == [1, 2, 3, 4]
    assert [line["step"] for line in lines(tmp_path / "samples.jsonl")].count(0) == 4


def test_no_checkpoint_is_an_error_for_a_resume_but_not_for_a_retry(settings, tmp_path):
    job = resolve(settings, checkpoint={"every": 0})
    train(job, tmp_path)
    before = outcome(tmp_path)
    with pytest.raises(Error, match="there is no checkpoint"):
        train(job, tmp_path, RESUME)
    assert outcome(tmp_path) == before
    train(job, tmp_path, RETRY)
    assert outcome(tmp_path) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": {"advantage": "rloo"}, "train": {"lora_rank": 2}}, "of another model: .*lora_A"),
        ({}, "holds no critic"),
        ({"train": {"steps": 3}}, "of step 4, but the job ends at 3"),
    ],
)
@pytest.mark.long
def test_a_resume_that_does_not_fit_the_checkpoint_is_refused(settings, tmp_path, changes, message):
    train(resolve(settings, algorithm={"advantage": "rloo"}), tmp_path)
    with pytest.raises(Error, match=message):
        train(resolve(settings, **changes), tmp_path, RESUME)
    assert column(tmp_path, "step") == [1, 2, 3, 4]


def test_the_best_checkpoints_are_models_ranked_by_a_fresh_evaluation(settings, tmp_path):
    train(resolve(settings, train={"steps": 7}, checkpoint={"every": 2, "keep": 2}), tmp_path)
    scores = {line["step"]: line.get("eval/reward") for line in lines(tmp_path / "metrics.jsonl")}
    assert [step for step, score in scores.items() if score is not None] == [2, 4, 6, 7]
    best = sorted([2, 4, 6, 7], key=lambda step: (scores[step], step))[-2:]
    folders = sorted((tmp_path / "checkpoints/best").iterdir())
    assert [folder.name for folder in folders] == [f"step-00000{step}" for step in sorted(best)]
    assert weights(folders[0]).keys() == weights(tmp_path / "model").keys()
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["best", "step-000007"]


@pytest.mark.parametrize("as_vllm", [False, True])
def test_a_sampler_that_disagrees_ends_the_run_before_anything_is_saved(
    settings, tmp_path, monkeypatch, as_vllm
):
    add = ResponseBuilder.add
    monkeypatch.setattr(ResponseBuilder, "add", lambda row, token, logprob: add(row, token, logprob - 0.5))
    if as_vllm:
        monkeypatch.setattr("clusterctl.trainer.objectives.gap.vllm", BACKENDS["transformers"])
    with pytest.raises(Error, match=r"differ from the trainer's by 0\.5 .* the same model") as error:
        train(resolve(settings, checkpoint={"every": 1}), tmp_path)
    assert ('set rollout.backend = "transformers"' in str(error.value)) == as_vllm
    assert not (tmp_path / "checkpoints").exists()


def test_a_run_that_diverges_says_so(settings, tmp_path):
    with pytest.raises(Error, match=r"critic's loss or gradient is not finite; lower train\.critic_lr"):
        train(resolve(settings, train={"critic_lr": 1e30}), tmp_path)


def test_equal_rewards_and_cut_off_responses_are_each_warned_of_once(settings, tmp_path, capsys):
    (tmp_path / "flat.py").write_text("def score(prompt, response, answer):\n    return 1\n")
    train(resolve(settings, reward={"function": f"node:{tmp_path}/flat.py:score"}), tmp_path)
    flat, cut_off = re.findall("^warning: (.*)", capsys.readouterr().out, re.MULTILINE)
    assert flat.startswith("every response of step 1 got the reward 1")
    assert "of step 1 were cut off at rollout.max_new_tokens = 6" in cut_off


def test_every_prompt_comes_once_an_epoch_in_a_new_order(settings):
    task = PromptSet(PpoJob.model_validate(settings | {"train": {"epochs": 2}}))
    drawn = [task.at(position).text for position in range(4 * task.steps)]
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == sorted(prompt.text for prompt in task.train)
    assert drawn[:10] != drawn[10:]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout": {"max_new_tokens": 64}}, "but the model reads 64"),
        ({"rollout": {"max_new_tokens": 60}, "data": {"max_prompt_tokens": 9}}, "but the model reads 64"),
        ({"train": {"critic_warmup": 4}}, "the policy would never train"),
    ],
)
def test_a_job_that_cannot_work_is_refused_at_the_start(settings, changes, message):
    with pytest.raises(Error, match=message):
        PromptSet(resolve(settings, **changes))


def test_the_manual_has_every_metric(settings, tmp_path):
    train(resolve(settings, train={"steps": 1}), tmp_path)
    manual = (REPO / "docs/reference/trainer.md").read_text()
    assert [name for name in lines(tmp_path / "metrics.jsonl")[0] if f"`{name}`" not in manual] == []
