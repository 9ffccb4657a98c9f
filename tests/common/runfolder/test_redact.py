"""Secrets are blanked in whatever form they are quoted, and nothing else is."""

import json
import random
import string
from urllib.parse import quote, urlencode

import pytest

from clusterctl.common.runfolder import protocol, records, redact
from clusterctl.runner.record import tracked_config

QUOTINGS = [
    str,
    repr,
    json.dumps,
    quote,
    lambda text: urlencode({"k": text}),
    lambda text: str(text.encode()),
]


@pytest.mark.parametrize("seed", range(3))
def test_no_quoting_of_a_secret_is_left(monkeypatch, seed):
    rng = random.Random(seed)
    for _ in range(100):
        secret = "QZX" + "".join(rng.choices(string.punctuation + " aé0", k=rng.randint(0, 12))) + "XZQ"
        monkeypatch.setenv("LOGIN", secret)
        for quoting in QUOTINGS:
            [blanked] = redact.blank([f"no entry with {quoting(secret)}!"], ["LOGIN"])
            assert "[LOGIN]" in blanked and "QZX" not in blanked and "XZQ" not in blanked


def test_each_line_of_a_key_is_blanked_and_a_secret_that_holds_another_is_blanked_whole(monkeypatch):
    monkeypatch.setenv("SHORT", "sesame")
    monkeypatch.setenv("LONG", "open-sesame-now\nsecond line\n")
    text = b"\xff second line, open-sesame-now, sesame"
    assert redact.hide(text, ["SHORT", "LONG"]) == b"\xff [LONG], [LONG], [SHORT]"


def test_records_lose_the_runs_secrets_and_what_is_named_like_one(monkeypatch, tmp_path):
    (tmp_path / protocol.JOB).write_text(json.dumps({"job": {"secrets": ["LOGIN"]}}))
    variables = {"LOGIN": "sesame", "HF_TOKEN": "hf_undeclared", "EOS_TOKEN": "endoftext", "SECRET": "42"}
    for name, value in (variables | {protocol.RUN_DIR: str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    records.append(tmp_path / "samples.jsonl", [{"step": 42, "response": " ".join(variables.values())}])
    expected = {"step": 42, "response": "[LOGIN] [HF_TOKEN] endoftext 42"}
    assert json.loads((tmp_path / "samples.jsonl").read_text()) == expected


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("HF_TOKEN=abc python a.py --api-key abc --lr 1", "HF_TOKEN=… python a.py --api-key … --lr 1"),
        ("sh -c 'run --hf_token=\"a b\" x'", "sh -c 'run --hf_token=… x'"),
        ('API_KEY = "abc"; {"password": "abc"}', 'API_KEY = …; {"password": …}'),
        ("https://ada:abc@hub/x?key=abc", "https://…hub/x?…"),
        ("--max-tokens 5 --eos-token end --use-token --lr 1", None),
        ("token = text.split()[0]; token=='a'", None),
    ],
)
def test_a_secret_that_is_written_out_is_hidden(text, shown):
    assert redact.without_passwords(text) == (shown or text)


def test_a_tracker_gets_the_settings_but_no_place_or_password():
    job = {
        "env": {"A": "sesame"},
        "command": "PW=sesame /home/ada/bin/python ~/x/train.py --lr 1e-4 -p sesame --pin-key 1234",
        "model": {"path": "node:/home/ada/my models/qwen"},
        "data": {"train": ["org/set", "node:~/rows/a.jsonl"]},
        "reward": {"url": "https://ada:sesame@judge/hook/sesame-sesame-sesame?k=sesame"},
        "extra": {"trainer.dir": "/home/ada/out", "ray.env_vars.A": "sesame", "lr": 0.1},
    }
    assert tracked_config.of(job) == {
        "command": "PW=… … train.py --lr 1e-4 -p … --pin-key …",
        "model": {"path": "…/qwen"},
        "data": {"train": ["org/set", "…/a.jsonl"]},
        "reward": {"url": "https://…judge/hook/…"},
        "extra": {"trainer.dir": "…/out", "ray.env_vars.A": "…", "lr": 0.1},
    }
