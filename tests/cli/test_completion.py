"""The lines that the manual gives for each shell."""

import os
import re
import shutil
import subprocess
import sys

import pexpect
import pytest

from tests.lab.lab import CONTROL, REPO

SHELLS = {"bash": ["--norc"], "zsh": ["-f"], "fish": ["--no-config"]}


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_verbs_options_and_files(shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"no {shell}")
    manual = (REPO / "docs/guides/complete-commands.md").read_text()
    line = re.search(rf"^\| {shell}\b.*`(.*)` \|$", manual, re.MULTILINE)[1].replace("\\|", "|")
    (tmp_path / "my-job.toml").touch()
    env = {"PATH": f"{CONTROL}/bin:{os.environ['PATH']}", "HOME": str(tmp_path), "TERM": "vt100"}
    session = pexpect.spawn(shell, SHELLS[shell], cwd=tmp_path, env=env, encoding="utf-8", timeout=60)
    session.sendline(line)
    session.sendline("clusterctl subm\t--no-w\tmy-j\t\x01printf '<%s>' ")
    session.expect_exact("<clusterctl><submit><--no-wait><my-job.toml>")
    session.close(force=True)


def test_completing_loads_nothing_slow():
    env = {"_CLUSTERCTL_COMPLETE": "bash_complete", "COMP_WORDS": "clusterctl wat", "COMP_CWORD": "1"}
    command = [sys.executable, "-X", "importtime", "-m", "clusterctl"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert done.stdout == "plain,watch\n"
    assert not re.findall(r"\| +(rich|pydantic|fabric|pygal|jinja2)$", done.stderr, re.MULTILINE)
