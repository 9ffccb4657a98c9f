"""The entry point against stand-ins for Ray that lack one of the private parts that it uses."""

import socket
import subprocess
import sys

import pytest

from clusterctl.node.cluster import ray_entry

SCRIPTS = """
import os, sys, types
def main():
    params = types.SimpleNamespace({params})
    if "RAY_START_" + "HOOK" in os.environ:
        sys.modules["__main__"].adjust(params, "--head" in sys.argv)
    print("started", params.ray_client_server_port)
"""
WHOLE = SCRIPTS.format(params="ray_client_server_port=10001, env_vars=None") + "# RAY_START_HOOK\n"


def start(folder, scripts, *arguments):
    (folder / "ray/scripts").mkdir(parents=True)
    if scripts:
        (folder / "ray/scripts/scripts.py").write_text(scripts)
    code = f"exec(open({ray_entry.__file__!r}).read())"
    command = [sys.executable, "-S", "-c", code, *arguments]  # -S hides the real Ray
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


def test_a_head_starts_without_the_part_that_only_saves_time(tmp_path):
    done = start(tmp_path, WHOLE, "--head")
    assert "ray._private" in done.stdout and "going on without it" in done.stdout
    assert done.stdout.endswith("started None\n")


def test_a_worker_starts_without_the_gcs_client_or_the_hook(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as head:
        address = f"--address=127.0.0.1:{head.getsockname()[1]}"
        done = start(tmp_path, WHOLE.replace("# RAY_START_HOOK", ""), address)
    assert "ray._raylet" in done.stdout and "started" in done.stdout


@pytest.mark.parametrize(
    ("scripts", "cause"),
    [
        (None, "cannot import name 'scripts'"),
        (WHOLE.replace("# RAY_START_HOOK", ""), "it has no RAY_START_HOOK"),
        (WHOLE.replace("ray_client_server_port=10001, ", ""), "cannot set Ray Client's port"),
    ],
)
def test_a_head_that_could_not_be_kept_quiet_is_not_started(tmp_path, scripts, cause):
    done = start(tmp_path, scripts, "--head")
    assert done.returncode == 1 and "started" not in done.stdout
    assert done.stderr.startswith("clusterctl cannot start this Ray") and cause in done.stderr
