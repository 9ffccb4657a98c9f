"""The bridge's data, adapters and metrics, without the trainers."""

import json
import runpy
from argparse import Namespace

import pytest

from clusterctl.bridge import convert, hooks, logs, process
from clusterctl.bridge.collect import collect
from clusterctl.common.config.external import ExternalPpoJob, SftJob
from clusterctl.common.runfolder import protocol
from clusterctl.errors import BadInput, Error
from clusterctl.rewards.adapters import SAMPLE
from clusterctl.runner.copies.mirror import Mirror
from tests.lab.lab import merged
from tests.runner.disks import Disks, read, write
from tests.trainer import tiny

ECHO = """def score(prompt, response, answer):
    assert (prompt, response.split(), answer) == ("k", ["yes", "a"], None)
    return 0.25
"""


def train(folder, program):
    """Runs `program` as verl, with `step(n)` to log a step and `stop()` to ask for a stop."""
    stop = folder / protocol.STOP
    helpers = f"""import time
step = lambda n: print(f"step:{{n}} - timing_s/step:1")
stop = lambda: time.sleep(0.5) or open({str(stop)!r}, "w") and time.sleep(0.5)
"""
    metrics = logs.MetricsWriter(folder / protocol.METRICS, logs.verl, 9)
    return process.TrainerProcess(["python", "-c", helpers + program], metrics).finish(stop.exists)


@pytest.fixture
def converted(tmp_path):
    import transformers

    def write(engine, kind=ExternalPpoJob, **changes):
        job = kind.model_validate(merged(task, {"engine": engine} | changes))
        steps = convert.write(job, tokenizer, tmp_path / "converted")
        return steps, [json.loads(line) for line in (tmp_path / "converted/train.jsonl").open()]

    task = merged(tiny.save_task(tmp_path), {"data": {"template": "t {prompt}"}})
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    return write


def test_openrlhf_gets_whole_steps_and_no_more(converted):
    steps, rows = converted("openrlhf", train={"steps": 7})
    assert (steps, len(rows), len({row["input"] for row in rows[:10]})) == (7, 28, 10)
    steps, rows = converted("openrlhf", train={"steps": None, "epochs": 3})
    assert (steps, len(rows)) == (6, 8)


def test_a_run_shorter_than_its_evaluation_keeps_every_held_out_prompt(converted, tmp_path):
    steps, rows = converted("openrlhf", train={"steps": 1}, rollout={"prompts": 2})
    held_out = (tmp_path / "converted/eval.jsonl").read_text().splitlines()
    assert (steps, len(rows), len(held_out)) == (1, 2, 4)


def test_verl_gets_at_least_one_step(converted):
    assert len(converted("verl", rollout={"prompts": 16})[1]) == 16


def test_one_function_sees_the_same_sample_from_both_trainers(converted, tmp_path, capsys):
    (tmp_path / "reward.py").write_text(ECHO)
    converted("openrlhf")
    first = json.loads((tmp_path / "converted/eval.jsonl").open().readline())
    adapter = runpy.run_path(str(tmp_path / "converted/reward.py"))
    query = first["input"] + " yes a <end>"
    assert adapter["reward_func"]([query], [first["input"]], [first["label"]]) == {"rewards": 0.25}
    converted("verl")
    first = json.loads((tmp_path / "converted/eval.jsonl").open().readline())
    assert (
        adapter["compute_score"](solution_str="yes a", extra_info=first["extra_info"], data_source="") == 0.25
    )

    shown = {"split": "eval", "prompt": "k", "response": "yes a", "answer": None, "reward": 0.25, "parts": {}}
    assert capsys.readouterr().out.splitlines()[-1] == SAMPLE + json.dumps(shown | {"finished": True})

    with pytest.raises(Error):
        adapter["compute_score"](solution_str="no", extra_info=first["extra_info"])
    goes_on = f"print({'(Actor pid=1) ' + capsys.readouterr().out!r}); time.sleep(600)"
    with pytest.raises(BadInput, match="raised AssertionError"):
        train(tmp_path, goes_on)


def test_a_steps_parts_are_of_the_training_responses_graded_since_the_step_before(
    converted, tmp_path, capsys
):
    (tmp_path / "reward.py").write_text(
        "def score(prompt, response, answer):\n    return {'score': 0, 'length': len(response)}\n"
    )
    trained = converted("verl")[1][0]
    held_out = json.loads((tmp_path / "converted/eval.jsonl").open().readline())
    score = runpy.run_path(str(tmp_path / "converted/reward.py"))["compute_score"]
    capsys.readouterr()
    steps = [[(trained, "a"), (trained, "abc"), (held_out, "abcdefgh")], [], [(trained, "abcde")]]
    for step, responses in enumerate(steps, 1):
        for row, response in responses:
            score(solution_str=response, extra_info=row["extra_info"])
        print(f"step:{step} - timing_s/step:1")
    assert train(tmp_path, f"print({capsys.readouterr().out!r})") == 0
    rows = [json.loads(line) for line in (tmp_path / protocol.METRICS).open()]
    assert [row.get("reward/parts/length") for row in rows] == [2, None, 5]


def test_verls_last_checkpoint_gives_the_model(tmp_path):
    for step in (9, 10):
        (folder := tmp_path / f"checkpoints/global_step_{step}/actor/huggingface").mkdir(parents=True)
        (folder / "config.json").write_text(str(step))
        (folder / "model.safetensors").touch()
        folder.with_name("model_world_size_1_rank_0.pt").touch()
    for _ in ("the run", "a resume after its last step"):
        collect("verl", tmp_path, Mirror(tmp_path))
    assert (tmp_path / "model/config.json").read_text() == "10"


def test_verls_model_comes_from_the_node_that_wrote_it_last(tmp_path):
    disks, whole = Disks(tmp_path), "checkpoints/global_step_2/actor/huggingface"
    write(disks.on("n2"), {f"{whole}/config.json": "", f"{whole}/model.safetensors": "an earlier try's"})
    mirror = disks.mirror()
    mirror.lend(["head", "n2", "n3"], only=(protocol.CONVERTED,))
    write(disks.on("n3"), {f"{whole}/config.json": "", f"{whole}/model.safetensors": "trained"})
    collect("verl", disks.folder, mirror)
    assert read(disks.folder) == {"model/config.json": "", "model/model.safetensors": "trained"}


def test_verl_without_a_checkpoint_says_that_there_is_no_model(tmp_path, capsys):
    collect("verl", tmp_path, Mirror(tmp_path))
    assert "there is no model" in capsys.readouterr().out


def test_verls_reward_model_gets_the_prompt_without_the_policys_template(converted):
    [message] = converted("verl")[1][0]["prompt"]
    assert message["templated"] == f"t {message['content']}"


def test_an_answer_of_sft_ends_without_a_space(converted):
    keys = {"reward": None, "rollout": None, "data": {"answer": "prompt"}, "train": {"critic_lr": None}}
    row = converted("openrlhf", SftJob, task="sft", **keys)[1][0]
    assert row["output"] == row["input"].removeprefix("t ") + "<end>"


def test_records_that_cannot_be_written_end_the_trainer(tmp_path):
    (tmp_path / protocol.METRICS).mkdir()
    with pytest.raises(BadInput, match="cannot write the run's records"):
        train(tmp_path, "step(1); time.sleep(600)")


def test_responses_that_are_cut_off_get_one_warning(tmp_path, capsys):
    metrics = logs.MetricsWriter(tmp_path / "metrics.jsonl", logs.verl, 3, cut_off=0.5)
    for step, share in enumerate((0.5, 0.75, 1.0), 1):
        metrics.take(f"step:{step} - response_length/clip_ratio:{share} - timing_s/step:1")
    assert [line[:22] for line in capsys.readouterr().out.splitlines()] == ["warning: 75% of step 2"]


def test_verls_longest_responses_are_cut_off_only_at_the_limit():
    line = "step:1 - response_length/max:{} - response_length/clip_ratio:0.75"
    assert [logs.verl(line.format(longest), 6)["response/cut_off"] for longest in (5.0, 6.0)] == [0, 0.75]


@pytest.mark.parametrize(
    ("program", "code", "last_line"),
    [
        ("print('loading'); stop()", protocol.EXIT_STOPPED, "loading"),
        (f"step(1); stop(); step(2); print({hooks.SAVED!r})", protocol.EXIT_STOPPED, "checkpoint of step 2"),
        ("step(1); stop(); step(2); step(3); step(4)", protocol.EXIT_STOPPED, "did not save on request"),
        ("step(8); stop(); step(9); exit()", 0, "step:9"),
    ],
)
@pytest.mark.long
def test_a_stop_waits_for_a_save_that_may_come(tmp_path, capsys, monkeypatch, program, code, last_line):
    monkeypatch.setattr(process, "PATIENCE_SECONDS", 0)
    assert train(tmp_path, f"{program}; time.sleep(600)") == code
    assert last_line in capsys.readouterr().out.splitlines()[-1]


def test_samples_leave_the_log_and_join_their_steps(tmp_path, capsys):
    def sample(split, prompt, response="r"):
        return SAMPLE + json.dumps({"split": split, "prompt": prompt, "response": response, "reward": 1})

    evaluation = "step:{} - val-core/job/acc/mean@1:0.5"
    first = [sample("eval", "e"), evaluation.format(0), sample("eval", "late")]
    first += [sample("train", prompt, "step:7 - timing_s/step:1") for prompt in "aabcde"]
    first += [sample("train", "f") + " [repeated 2x across cluster]", "step:1 - timing_s/step:1"]
    first += ["INFO ppo_trainer.py:224] Sample: ['step:1 - timing_s/step:1', 0.5]"]
    first += [sample("train", "lost"), "step:2 - timing_s/step:1"]
    resumed = [sample("eval", "e"), evaluation.format(1), sample("train", "g"), "step:2 - timing_s/step:1"]
    for lines in (first, resumed):
        assert train(tmp_path, f"print(*{lines!r}, sep='\\n')") == 0
    rows = [json.loads(line) for line in (tmp_path / protocol.SAMPLES).open()]
    assert " ".join(f"{row['step']}{row['prompt']}" for row in rows) == "0e 0late 1a 1b 1c 1d 1e 2g"
    metrics = [json.loads(line) for line in (tmp_path / protocol.METRICS).open()]
    assert [(row["step"], row.get("initial/reward")) for row in metrics] == [(1, 0.5), (2, None)]
    assert SAMPLE not in capsys.readouterr().out


def test_an_asynchronous_evaluation_joins_the_step_that_it_ran_beside(tmp_path):
    metrics = logs.MetricsWriter(tmp_path / "metrics.jsonl", logs.openrlhf_ppo, 9)
    step = "Global step {}: {{'timing/step_total': 1.5}}".format
    for line in (step(1), step(2), "Eval at step 1: {'eval_default_pass1': 0.5}", step(3)):
        metrics.take(line)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").open()]
    assert [(row["step"], row.get("eval/reward")) for row in rows] == [(1, None), (2, 0.5), (3, None)]


@pytest.mark.parametrize(("step", "saves", "evaluates"), [(4, True, False), (5, False, True)])
def test_a_stop_on_openrlhfs_last_step_lets_it_finish(tmp_path, capsys, monkeypatch, step, saves, evaluates):
    class Trainer:
        strategy = Namespace(args=Namespace(ckpt=Namespace(save_steps=9), eval=Namespace(steps=9)))

        def save_logs_and_checkpoints(self, *_):
            seen.append((self.strategy.args.ckpt.save_steps == 1, self.strategy.args.eval.steps == 1))

    seen = []
    monkeypatch.setattr(hooks, "HOLD_SECONDS", 0)
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: False)
    hooks._hook(Trainer, stop=tmp_path, last_step=5)
    Trainer().save_logs_and_checkpoints(step, {})
    assert seen == [(saves, evaluates)] and (hooks.SAVED in capsys.readouterr().out) == saves


def test_a_driver_waits_for_its_last_line_but_not_for_ever(tmp_path, monkeypatch):
    metrics, lines = logs.MetricsWriter(tmp_path / protocol.METRICS, logs.verl, 2), [1, 2, 3]
    monkeypatch.setattr("time.sleep", lambda _: metrics.take(f"step:{lines.pop(0)} - timing_s/step:1"))
    hooks.await_last_line(tmp_path / protocol.METRICS, last_step=2)
    monkeypatch.setattr(hooks, "FORWARD_SECONDS", 0)
    hooks.await_last_line(tmp_path / protocol.METRICS, last_step=3)
    assert lines == [3]


def test_evaluations_join_their_step_and_a_resume_cuts_back(tmp_path):
    def step(number, reward):
        status = {"rollout/reward_mean": reward, "timing/step_total": 1.5, "policy_loss": float("nan")}
        return f"\x1b[36m(PPOTrainer pid=7)\x1b[0m INFO ✨ Global step {number}: {status}"

    evaluation = (
        "✨ Evaluation completed in 0:00:01, global_step 2, eval_metrics: {'eval_default_pass1': 0.5}"
    )
    for lines in (
        [step(1, 0.1), "noise", step(2, 0.2), evaluation, step(3, 0.3), step(4, 0.4)],
        [step(3, -3e-05)],
    ):
        metrics = logs.MetricsWriter(tmp_path / "metrics.jsonl", logs.openrlhf_ppo, 9)
        for line in lines:
            metrics.take(line)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").open()]
    assert [(row["step"], row["reward/mean"]) for row in rows] == [(1, 0.1), (2, 0.2), (3, -3e-05)]
    assert (
        rows[1].items() >= {"steps": 9, "kl": None, "eval/reward": 0.5, "openrlhf/policy_loss": None}.items()
    )
