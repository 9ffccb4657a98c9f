"""The files that a job names are read before it starts: rewards, data, templates, requirements."""

import json
import subprocess
from dataclasses import replace

import pytest
import tomlkit

from clusterctl.control.jobs import load
from clusterctl.control.plan.planner import for_job
from clusterctl.errors import BadInput
from tests.control.engines.kit import COMMAND, JOB, QWEN, capacity_of, inventory, model_folder, planned, run
from tests.lab.lab import CONTROL, merged


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def score(prompt, response, answer=None, extra=1): ...", None),
        ("from other import judge as score", None),
        ("def score(*parts): raise SystemExit\nraise SystemExit", None),
        ("def score(prompt, response): ...", None),
        ("def score(solution_str, ground_truth, method='strict'): ...", None),
        ("def score(output, target):\n  score = 1", "takes (output, target), and none of those is clearly"),
        ("def score(answer, prompt, text): ...", "make it take"),
        ("def judge(a, b, c): ...", "functions are: judge"),
        ("def score(a, b, c)", "not valid Python"),
    ],
)
def test_the_rewards_signature_is_read_not_run(tmp_path, source, problem):
    (tmp_path / "r.py").write_text(source)
    plan = planned(inventory(8), folder=tmp_path, reward={"rule": None, "function": "r.py:score"})
    assert problem in plan.problems[0] if problem else plan.fits


@pytest.mark.parametrize(
    ("engine", "file", "source", "problem"),
    [
        ("openrlhf", "r.py", "def reward_func(queries, prompts, labels, **more): ...", None),
        ("openrlhf", "r.py", "def reward_func(queries, prompts): ...", "take (queries, prompts, labels)"),
        ("openrlhf", "r.py", "def score(a, b, c): ...", "r.py:reward_func does not exist"),
        ("openrlhf", "other.py", "", "other.py, which is not in working_dir"),
        ("openrlhf", "/on/the/nodes.py", "", None),
        ("verl", "r.py", "async def compute_score(solution_str, ground_truth, **rest): ...", None),
        ("verl", "r.py", "def compute_score(data_source, solution_str, ground_truth): ...", "extra_info)"),
        ("verl", "pkg://some/module.py", "", None),
    ],
)
def test_a_trainers_own_reward_is_checked_too(tmp_path, engine, file, source, problem):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/r.py").write_text(source)
    extra = {"reward.custom_reward_function.path" if engine == "verl" else "reward.remote_url": file}
    plan = planned(inventory(8), folder=tmp_path, engine=engine, reward=None, extra=extra, working_dir="code")
    assert problem in plan.problems[0] if problem else plan.fits


def test_columns_and_the_chat_template_are_checked(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,solution\n1+1,2\n")
    model, data = {"path": model_folder(tmp_path, "0.5B")}, {"train": "rows.csv", "template": "chat"}
    columns, template = planned(inventory(8), folder=tmp_path, model=model, data=data).problems
    assert "line 2: there is no column 'answer'" in columns and "has no chat template" in template
    (tmp_path / "0.5B/chat_template.jinja").write_text("{{ messages }}")
    assert planned(inventory(8), folder=tmp_path, model=model, data=data | {"answer": "solution"}).fits


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"quantization_config": {"quant_method": "mxfp4"}}, "its weights are quantized (mxfp4)"),
        ({"is_encoder_decoder": True}, "it has an encoder and a decoder"),
        ({"text_config": {"use_bidirectional_attention": True}}, "its tokens attend to later ones"),
        ({"architectures": ["BertForMaskedLM"]}, "it is a masked language model"),
    ],
)
def test_a_model_that_cannot_train_is_refused_with_the_reason(tmp_path, config, reason):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(QWEN["0.5B"] | config))
    files = {"job": merged(JOB, {"model": {"path": "model"}}), "inventory": inventory(8)}
    assert reason in run(tmp_path, "plan", "job.toml", "--offline", code=2, **files).stderr


@pytest.mark.parametrize(
    ("engine", "trainer"), [("builtin", "the built-in trainer"), ("verl", "verl"), ("openrlhf", "openrlhf")]
)
def test_the_refusal_of_a_model_names_the_jobs_own_trainer(tmp_path, engine, trainer):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(QWEN["0.5B"] | {"is_encoder_decoder": True}))
    plan = planned(inventory(8), folder=tmp_path, engine=engine, model={"path": "model"})
    [problem] = [problem for problem in plan.problems if "cannot train" in problem]
    assert problem.startswith(f"model.path: {trainer} cannot train model: it has an encoder")


@pytest.mark.parametrize(
    ("train", "warns"), [({"lora_rank": 8, "lr": 1e-6}, True), ({"lora_rank": 8}, False), ({}, False)]
)
def test_a_rate_too_small_for_lora_is_warned_of(train, warns):
    warnings = planned(inventory(8), train=train).warnings
    assert (
        any("train.lr is 1e-06, at which LoRA learns next to nothing" in text for text in warnings) == warns
    )


@pytest.mark.long
def test_a_million_rows_are_checked_in_the_memory_of_a_thousand(tmp_path):
    (tmp_path / "job.toml").write_text(tomlkit.dumps(merged(JOB, {"data": {"train": "rows.jsonl"}})))
    (tmp_path / "inventory.toml").write_text(tomlkit.dumps(inventory(8)))
    peaks = []
    for count in (1000, 1_000_000):
        with (tmp_path / "rows.jsonl").open("w") as file:
            file.writelines(f'{{"prompt": "What is {n} + 1?", "answer": "{n + 1}"}}\n' for n in range(count))
            file.write('{"prompt": "The last has no answer"}\n')
        # A child's peak starts at its parent's, so a small parent does the measuring.
        measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); print(r.getrusage(-1)[2])"
        command = [
            CONTROL / "bin/python",
            "-c",
            measure,
            CONTROL / "bin/clusterctl",
            "plan",
            "job.toml",
            "--offline",
        ]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert f"line {count + 1}: there is no column 'answer'" in done.stderr
        peaks.append(int(done.stdout.split()[-1]))
    assert peaks[1] < 1.1 * peaks[0]


def test_a_requirements_file_becomes_its_lines(tmp_path):
    (tmp_path / "a.txt").write_text("six==1.16.0  # old\n\n-r b.txt\n")
    (tmp_path / "b.txt").write_text("idna\n")
    assert planned(inventory(0), COMMAND, tmp_path, pip="a.txt").launch.job.pip == ["six==1.16.0", "idna"]


NF4 = {"model": {"quantization": "nf4"}, "train": {"lora_rank": 8}}


@pytest.mark.parametrize("version", ["0.51.0", None])
def test_nf4_needs_bitsandbytes_in_the_runtime(tmp_path, version):
    capacity = capacity_of(inventory(8))
    capacity = replace(capacity, installed={"bitsandbytes": version}.get)
    found = for_job(load.make(merged(JOB, NF4), (), tmp_path, "job.toml", ship=False), capacity)
    assert found.fits if version else "runtime has no bitsandbytes" in found.problems[0]


@pytest.mark.parametrize("engine", ["verl", "openrlhf"])
def test_other_engines_refuse_nf4(engine):
    with pytest.raises(BadInput, match=r"model\.quantization has no equivalent"):
        planned(inventory(8), engine=engine, **NF4)
