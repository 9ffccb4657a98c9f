"""Files that are too deep or too large for Python's parsers, and output that cannot be written."""

import json
import os
import subprocess
import tomllib

import pytest
import tomlkit
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.common.config import load
from clusterctl.errors import BadInput
from tests.common.config.test_bad_input import JOB, complaint
from tests.lab.lab import CONTROL

COMMAND = 'engine = "command"\ncommand = "true"\n'
DEEP = "its lists or tables are nested too deeply; the limit is 100 levels"
MANY = "holds more than 50,000 keys and values"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "inventory.toml").write_text('[nodes.a]\nhost = "local"')
    return tmp_path


def run(folder, line):
    options = {"cwd": folder, "capture_output": True, "text": True, "timeout": 60}
    return subprocess.run(["bash", "-c", f"{CONTROL}/bin/clusterctl {line}"], **options)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        pytest.param(".".join(['"a b"'] * 200_000) + " = 1", DEEP, id="one key of many parts"),
        pytest.param("".join(f'"a"."{n}"=1\n' for n in range(200_000)), MANY, id="many dotted keys"),
        pytest.param("".join(f"k{n}=1\n" for n in range(380_000)), MANY, id="many unknown keys"),
        pytest.param("pip = " + "[" * 200 + "]" * 200, DEEP, id="a list that tomllib reads"),
    ],
)
def test_a_huge_job_file_gets_one_line(folder, text, words):
    (folder / "job.toml").write_text(COMMAND + text)
    assert f"job.toml: {words}" in complaint(folder, "submit", "job.toml")


def test_a_setting_is_held_to_the_same_depth(folder):
    (folder / "job.toml").write_text(COMMAND)
    assert "nested too deeply" in complaint(
        folder, "submit", "job.toml", "--set", "name" + ".a" * 5000 + "=1"
    )


def test_only_the_first_problems_are_shown(folder):
    (folder / "job.toml").write_text(COMMAND + "".join(f"k{n}=1\n" for n in range(5000)))
    lines = run(folder, "submit job.toml").stderr.splitlines()
    assert "unknown key k0" in lines[0]
    assert lines[20:] == ["job.toml: and 4,980 more problems"]


awkward = st.text("\"'\\#.=,[\na", max_size=12)


@given(st.lists(st.tuples(awkward, st.booleans(), st.booleans()), min_size=1, max_size=4))
def test_strings_and_comments_count_for_nothing(tmp_path_factory, strings):
    lines = []
    for number, (text, literal, multiline) in enumerate(strings):
        plain = "'" not in text and "\n" not in text
        value = tomlkit.string(text, literal=literal and plain, multiline=multiline).as_string()
        lines.append(f"k{number} = {value} # {json.dumps(text)[1:]}")
    file = tmp_path_factory.getbasetemp() / "strings.toml"
    file.write_text("\n".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(load, "MAX_PARTS", len(lines))
        assert load.read_toml(file) == tomllib.loads(file.read_text())
        patch.setattr(load, "MAX_PARTS", len(lines) - 1)
        with pytest.raises(BadInput, match="more than"):
            load.read_toml(file)


@pytest.mark.parametrize(
    ("prompt", "reward", "words"),
    [
        pytest.param("[" * 100_000, "1", "p.jsonl, line 1: its JSON is", id="JSON"),
        pytest.param(json.dumps("[" * 100_000 + '"role"'), "1", "is not whole JSON or is", id="chat"),
        pytest.param('"a"', "1" + "+1" * 100_000, "the reward function r.py:score is", id="sum"),
        pytest.param('"a"', "-" * 100_000 + "1", "the reward function r.py:score is", id="signs"),
    ],
)
@pytest.mark.long
def test_a_deeply_nested_prompt_or_reward(folder, prompt, reward, words):
    (folder / "p.jsonl").write_text(f'{{"prompt": {prompt}}}')
    (folder / "r.py").write_text(f"def score(prompt, response, answer): return {reward}")
    (folder / "inventory.toml").write_text('[nodes.a]\nhost = "local"\ncpus = 4\ngpus = 0')
    (folder / "job.toml").write_text(
        JOB.replace('rule = "math"', 'function = "r.py:score"') + 'train = "p.jsonl"'
    )
    done = run(folder, "plan job.toml --offline")
    assert done.returncode == 2
    assert f"{words} nested too deeply" in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("line", ["--version", "schema job", "play", "play --json"])
def test_stdout_on_a_full_disk(folder, line):
    done = run(folder, f"{line} > /dev/full")
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("error: cannot write to stdout: No space left on device")
    assert "Traceback" not in done.stderr


def test_with_stderr_full_too_the_status_tells(folder):
    assert run(folder, "play &> /dev/full").returncode == 1


def test_a_reader_that_has_left_gets_no_complaint():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        command = [CONTROL / "bin/clusterctl", "play"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, timeout=60)
    assert (done.returncode, done.stderr) == (1, b"")
