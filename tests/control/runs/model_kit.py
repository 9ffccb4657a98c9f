"""Helpers for the tests of `run:`, `eval` and `serve`, which need a tiny model."""

import contextlib
import json
import select
import subprocess

from tests.lab.lab import merged
from tests.trainer import tiny

CHAT = "{% for message in messages %}{{ message.content }} s {% endfor %}"


def write_tiny_job(lab, **tables):
    """Puts the tiny task on the laptop alone, as task/job.toml. Its model has a chat template."""
    job = tiny.save_task(lab.home / "task")
    (lab.home / "task/model/chat_template.jinja").write_text(CHAT)
    paths = {"model": {"path": "model"}, "data": {"train": "train.jsonl", "eval": "eval.jsonl"}}
    paths |= {"name": "tiny", "reward": {"function": "reward.py:score"}}
    lab.write("task/job.toml", merged(merged(job, paths), tables))
    return "task/job.toml"


@contextlib.contextmanager
def serving(lab, *arguments, env=None, seconds=400):
    """Yields the process of `serve`, and its JSON: id, url, model and key. Its stderr is in serve.log."""
    log = lab.root / "serve.log"
    with log.open("w") as errors:
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
        command = lab.argv("serve", "--json", *arguments, env=env)
        process = subprocess.Popen(command, text=True, start_new_session=True, **pipes)
    try:
        assert select.select([process.stdout], [], [], seconds)[0], log.read_text()
        text = ""
        while not text.endswith("\n}\n") and (line := process.stdout.readline()):
            text += line
        server = json.loads(text or "{}")
        assert "url" in server, log.read_text()
        yield process, server
    finally:
        if process.poll() is None:
            lab.interrupt(process)


def with_openai(lab, server, code):
    """Runs Python on the laptop, with `client` and `model` set, and returns what it prints."""
    lab.write("call.py", f"import openai\nclient, model = openai.OpenAI(), {server['model']!r}\n{code}")
    env = {"OPENAI_BASE_URL": server["url"], "OPENAI_API_KEY": server["key"]}
    return lab.laptop.sh(f"{lab.runtime}/bin/python call.py", env=env).stdout
