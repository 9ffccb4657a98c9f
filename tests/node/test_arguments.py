import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from clusterctl.bridge import logs, process
from clusterctl.node.jobs import arguments
from tests.lab import REPO

WORDS = ["hush", "", "two words", "é'\"$A", "--module", "-m"]


def output(command, env, folder):
    (folder / "shows.py").write_text("import json, os, sys; print(json.dumps([sys.argv[1:], [*os.environ]]))")
    env = env | {"PYTHONPATH": f"{folder}:{REPO}"}
    words, names = json.loads(subprocess.run(command, env=env, capture_output=True, check=True).stdout)
    assert "hush" not in str(command) and arguments.VARIABLE not in names
    return words


def test_a_module_gets_its_arguments(tmp_path):
    assert output(*arguments.hidden([sys.executable, "-um", "shows", *WORDS], {}), tmp_path) == WORDS


def test_a_rank_of_deepspeed_gets_them_after_its_rank(tmp_path):
    command, env = arguments.hidden(["deepspeed", "--master_port", "1", "--module", "shows", *WORDS], {})
    assert command[:4] == ["deepspeed", "--master_port", "1", "--module"]
    rank = [sys.executable, "-u", "-m", command[4], "--local_rank=0", *command[5:]]  # as its launcher does
    assert output(rank, env, tmp_path) == ["--local_rank=0", *WORDS]


def test_the_bridge_starts_a_trainer_without_them(tmp_path, monkeypatch, capsys):
    (tmp_path / "trainer.py").write_text("import sys; print(sys.argv[1:], open('/proc/self/cmdline').read())")
    monkeypatch.setitem(process.ENVIRONMENT, "PYTHONPATH", f"{tmp_path}:{REPO}")
    metrics = logs.MetricsWriter(tmp_path / "metrics.jsonl", logs.verl, 1)
    assert process.TrainerProcess(["python", "-m", "trainer", "key=hush"], metrics).finish(lambda: False) == 0
    given, _, shown = capsys.readouterr().out.partition(" ")
    assert given == "['key=hush']" and "trainer" in shown and "hush" not in shown


def test_a_shell_runs_its_text(tmp_path):
    text = f'A=hush\n{sys.executable} -m shows "$A" "$0" "$#"'
    assert output(*arguments.hidden(["sh", "-c", text], {}), tmp_path) == ["hush", "sh", "0"]


@pytest.mark.timeout(30)
def test_where_sh_is_bash_a_stopped_command_lasts_until_its_program_has_saved():
    saves = "trap 'sleep 0.2; exit 7' TERM; echo ready; while :; do sleep 0.05; done"
    command, env = arguments.hidden(["sh", "-c", f'bash -c "{saves}"'], os.environ)
    options = {"env": env, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, executable=shutil.which("bash"), **options) as shell:
        shell.stdout.readline()
        os.killpg(shell.pid, signal.SIGTERM)
        assert shell.wait() == 7
