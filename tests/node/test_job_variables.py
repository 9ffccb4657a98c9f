"""A job's variables reach a worker that starts as Ray's do, and are in nothing that Ray is told."""

import json
import os
import random
import subprocess
import sys

import pytest

from clusterctl.common.runfolder import protocol
from clusterctl.node.jobs import job_variables

PACKAGE = "gcs://_ray_pkg_1.zip"
NAMES = ["A", "at", "file", "HOME", "IFS", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PATH", "POSIXLY_CORRECT"]
NAMES += ["PYTHONWARNINGS", "TMPDIR", "CUDA_VISIBLE_DEVICES"]
PIECES = ["$HOME", "${UNSET}", "$(id)", "`id`", "'", '"', "\\", "\n", " ", "*", ":", "é", "&", "!"]
# What ray/_private/runtime_env/context.py does, without the seconds that importing Ray takes.
SETUP = r"""
import json, os, re, sys
for name, value in json.loads(sys.argv[1]).items():
    os.environ[name] = re.sub(r"\$\{[A-Z0-9_]+\}", "", os.path.expandvars(value))
os.execvp("bash", ["bash", "-c", "exec /usr/bin/env -0"])
"""


def unpack(texts, folder):
    for name, text in texts.items():
        file = folder / "working_dir_files/_ray_pkg_1" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


def start_worker(told, folder, package="_ray_pkg_1", node=None):
    working = folder / "working_dir_files" / package
    working.mkdir(parents=True, exist_ok=True)
    told = told | {"PYTHONPATH": ":".join(filter(None, [str(working), told.get("PYTHONPATH")]))}
    command, env = [sys.executable, "-S", "-c", SETUP, json.dumps(told)], {"PATH": os.defpath} | (node or {})
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=30)


def variables_of(done):
    assert done.returncode == 0, done.stderr
    return dict(entry.split("=", 1) for entry in done.stdout.split("\0") if entry)


def worker_variables(spec, folder):
    unpack(protocol.package_texts(spec), folder)
    return variables_of(start_worker(protocol.job_request(spec, PACKAGE)["runtime_env"]["env_vars"], folder))


@pytest.mark.parametrize("seed", range(12))
def test_any_value_arrives_as_it_is_and_is_not_told_to_ray(tmp_path, seed):
    dice = random.Random(seed)
    wanted = {name: "hush" + "".join(dice.choices(PIECES, k=5)) for name in dice.sample(NAMES, 5)}
    unpack(job_variables.texts(wanted), tmp_path)
    told = job_variables.for_ray(wanted, PACKAGE)
    found = variables_of(start_worker(told, tmp_path, node={"SSH_CLIENT": "x", "A": "the node's"}))
    assert "hush" not in json.dumps(told)
    assert {name: found[name] for name in wanted} == wanted
    assert found["PYTHONPATH"] == f"{tmp_path}/working_dir_files/_ray_pkg_1" and "BASH_ENV" not in found


def test_an_actors_own_variables_and_working_folder_win(tmp_path):
    wanted = {"A": "job", "B": "job", "PYTHONPATH": "/job"}
    told = job_variables.for_ray(wanted, PACKAGE) | {"A": ""}
    lost = start_worker(told, tmp_path, "own")
    assert lost.returncode and "cannot get the env of its job" in lost.stderr
    unpack(job_variables.texts(wanted), tmp_path)
    found = variables_of(start_worker(told, tmp_path, "own"))
    assert [found[name] for name in wanted] == ["", "job", f"{tmp_path}/working_dir_files/own:/job"]


def test_pip_gets_them(tmp_path):
    wanted = {"PIP_INDEX_URL": "https://me:$é@index", "PYTHONHASHSEED": "3"}
    unpack(job_variables.texts(wanted), tmp_path)
    (folder := tmp_path / "pip/1/exec_cwd").mkdir(parents=True)
    command = [sys.executable, "-c", "import os; os.execv('/usr/bin/env', ['env', '-0'])"]
    env = job_variables.for_ray(wanted, PACKAGE)
    found = variables_of(subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True))
    assert {name: found[name] for name in wanted} == wanted


@pytest.mark.parametrize(("node", "missing"), [({}, []), ({"POSIXLY_CORRECT": "1"}, ["A", "LANG"])])
def test_a_worker_that_has_kept_a_placeholder_is_noticed(tmp_path, node, missing):
    wanted = {"A": "1", "LANG": "C", "LC_ALL": ""}
    unpack(job_variables.texts(wanted), tmp_path)
    found = variables_of(start_worker(job_variables.for_ray(wanted, PACKAGE), tmp_path, node=node))
    assert job_variables.missing(wanted, found) == missing
