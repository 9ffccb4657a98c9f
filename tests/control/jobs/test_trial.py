"""`try`, and the same trial before a job queues, through the installed command."""

import json
import subprocess
import textwrap

import pytest
import tomlkit

from clusterctl.control.submit import submit
from tests.common.data.test_prompts import INSTRUCT
from tests.lab.lab import CONTROL, merged
from tests.trainer import tiny

JOB = {"model": {"path": "model"}, "data": {"train": "train.jsonl"}, "reward": {"function": "grade.py:score"}}
ROWS = [{"prompt": "3 + 4?", "answer": "7", "level": 2}, {"prompt": "[red]5 + 4?", "answer": "9", "level": 3}]


@pytest.fixture
def write(tmp_path):
    def files(named):
        for name, text in named.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            lines = "\n".join(map(json.dumps, text)) if isinstance(text, list) else None
            (tmp_path / name).write_text(
                tomlkit.dumps(text) if isinstance(text, dict) else lines or textwrap.dedent(text)
            )

    INSTRUCT.save_pretrained(tmp_path / "model")
    files({"model/config.json": "{}", "train.jsonl": ROWS, "job.toml": JOB})
    return files


@pytest.fixture
def clusterctl(tmp_path):
    def run(*words, code=0):
        command = [CONTROL / "bin/clusterctl", *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert done.returncode == code and "Traceback" not in done.stderr, done.stdout + done.stderr
        return json.loads(done.stdout) if "--json" in words else done.stdout + done.stderr

    return run


@pytest.mark.long
def test_it_shows_what_the_model_sees_and_is_paid(write, clusterctl):
    reward = """
        from pathlib import Path
        from helpers.weights import BONUS
        def score(level, response, answer):
            print("scoring")
            extra = int(open("scale.txt").read()) * int((Path(__file__).parent / f"by/{level}").read_text())
            return {"score": (response == answer) * BONUS, "extra": extra}
    """
    write(
        {"grade.py": reward, "helpers/weights.py": "BONUS = 2", "scale.txt": "10", "by/2": "4", "by/3": "5"}
    )
    result = clusterctl("try", "job.toml", "--set", "data.system=Think.", "--json")
    first = {"prompt": "[system]Think.[user]3 + 4?[assistant]", "tokens": 37, "answer": "7", "response": "7"}
    assert result["rows"][0] == first | {"reward": 2, "parts": {"extra": 40}} and not result["warnings"]
    shown = clusterctl("try", "job.toml", "--response", "9")
    assert "| [user][red]5 + 4?[assistant]" in shown
    assert shown.index("reward    0, extra 40") < shown.index("reward    2, extra 50")


@pytest.mark.parametrize(
    ("body", "advice"),
    [("0", "check the reward"), ("f'#### {answer}' in response", "written as '#### 7' it does")],
)
@pytest.mark.long
def test_it_warns_when_the_right_answer_is_not_paid(write, clusterctl, body, advice):
    write({"grade.py": f"def score(response, answer): return {body}"})
    [warning] = clusterctl("try", "job.toml", "--json")["warnings"]
    assert "in 2 of 2 rows tried" in warning and advice in warning


def test_several_sources_and_a_list_of_answers_under_the_rule(write, clusterctl):
    job = JOB | {"data": {"train": ["train.jsonl", "more/train.jsonl"]}, "reward": {"rule": "math"}}
    write({"job.toml": job, "more/train.jsonl": [{"prompt": "Half?", "answer": ["1/2\n"]}]})
    rows = clusterctl("try", "job.toml", "--response", r"\boxed{0.5}", "--json")["rows"]
    assert [row["reward"] for row in rows] == [0, 0, 1]


@pytest.mark.parametrize(
    ("source", "code", "cause"),
    [
        ("def score(response, hardness): return 1", 2, "hardness is none of the names"),
        ("import absent\ndef score(response): return 1", 2, "No module named 'absent'"),
        ("def score(response): return 1 / 0", 1, "at grade.py, line 1"),
    ],
)
@pytest.mark.long
def test_a_fault_is_named(write, clusterctl, source, code, cause):
    write({"grade.py": source})
    assert cause in clusterctl("try", "job.toml", code=code)


def test_what_is_private_large_or_ignored_goes_only_if_the_reward_names_it(write, tmp_path):
    large = "x" * (6 << 20)
    stays = {".env": "K=1", "id_ed25519": "k", "inventory.toml": "", "big.bin": large, "out/a.txt": "a"}
    stays |= dict.fromkeys(["api_key.txt", "prod.env", "pkg/.aws/config", "pkg/secrets/db", "pkg/a.log"], "k")
    goes = {
        "keywords.txt": "w",
        "pkg/deep/a.json": "{}",
        "named.bin": large,
        "limits.toml": "",
        "lib/b.py": "",
    }
    reward = "import lib.b\nFILES = 'named.bin', './limits.toml'\ndef score(response): return 1"
    write(stays | goes | {"grade.py": reward, ".gitignore": "out/\nlib/\n*.log"})
    job_files = submit.read(tmp_path / "job.toml").job_files
    prefix = "inputs/reward.function/"
    assert {name.removeprefix(prefix) for name in job_files.files if name.startswith(prefix)} == {
        *goes,
        "grade.py",
    }
    assert any("big.bin" in note for note in job_files.notes)


@pytest.mark.parametrize(
    ("job", "rows", "code", "said"),
    [
        (
            {"reward": {"rule": "math"}},
            ROWS * 3,
            0,
            "most prompts are duplicates: data.train has 6 rows and 2",
        ),
        ({"engine": "verl"}, [ROWS[0] | {"data_source": "", "reward_model": {}}], 2, "data_source ''"),
        (
            {
                "engine": "verl",
                "reward": {"rule": "math"},
                "extra": {"+data.apply_chat_template_kwargs.x": 1},
            },
            ROWS,
            2,
            "write data.chat_options.x",
        ),
    ],
)
def test_plan_says_what_the_data_would_do(write, clusterctl, job, rows, code, said):
    job = {"model": {"path": "node:/model"}, "data": JOB["data"]} | job
    inventory = {"cluster": {"storage": "/nfs"}, "nodes": {"a": {"gpus": 8, "cpus": 64}}}
    write({"job.toml": job, "train.jsonl": rows, "inventory.toml": inventory})
    assert said in clusterctl("plan", "job.toml", "--offline", code=code)


def test_submit_tries_first_and_then_trains_with_parts_and_failures(cluster):
    job = merged(
        tiny.save_task(cluster.shared, "/mnt/shared"), {"train": {"steps": 2}, "placement": {"learners": 1}}
    )
    cluster.write("job.toml", job | {"reward": {"function": "grade.py:score"}})
    cluster.write("grade.py", "def score(completions, **columns): return [1 / 0]")
    failed = cluster.json("submit", "job.toml", "--no-wait", code=1)
    assert failed["status"] == "FAILED" and "ZeroDivisionError" in failed["message"]
    assert "learner" not in (cluster.run_dir(failed["id"]) / "log.txt").read_text()

    cluster.write("word.txt", "yes")
    reward = """
        async def score(response, prompt):
            assert prompt != "a"
            return {"score": response.count(open("word.txt").read()), "words": len(response.split())}
    """
    cluster.write("grade.py", textwrap.dedent(reward))
    run = cluster.json("submit", "job.toml", "--set", "reward.on_error=-1", "--set", "rollout.prompts=10")
    metrics, samples = (
        [json.loads(line) for line in (cluster.run_dir(run["id"]) / name).open()]
        for name in ("metrics.jsonl", "samples.jsonl")
    )
    assert [(line["reward/errors"], line["reward/min"]) for line in metrics] == [(4, -1), (4, -1)]
    assert all(0 < line["reward/parts/words"] <= 6 for line in metrics)
    scored = [line for line in samples if "error" not in line]
    assert scored and all(line["parts"] == {"words": len(line["response"].split())} for line in scored)
