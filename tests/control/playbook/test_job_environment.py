"""`exec --runtime` gets what a job gets."""

import json

import pytest

from tests.lab.vendors import DGX_STATION, nvidia

SHOW = """
import json, os, resource, shutil, sys
limits = [resource.getrlimit(kind) for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK)]
found = dict(os.environ, limits=limits, python=[sys.executable, shutil.which("python")])
found["PATH"] = list(dict.fromkeys(found["PATH"].split(":")))
print(json.dumps(found))
"""
# What belongs to one job, one process or one command, and what only Ray reads.
OWN = (
    "CLUSTERCTL_",
    "RAY_",
    "DASHBOARD_",
    "PYTHONPATH",
    "PYTHONBREAKPOINT",
    "PYTHONUSERBASE",
    "PWD",
    "OLDPWD",
    "SHLVL",
    "_",
    "NODE",
)
SHARED = ("RAY_ADDRESS", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN_PATH", "RAY_USAGE_STATS_ENABLED")


def comparable(text):
    return {k: v for k, v in json.loads(text).items() if k in SHARED or not k.startswith(OWN)}


@pytest.mark.slow
def test_exec_in_the_runtime_and_a_job_see_the_same(make_lab):
    lab = make_lab(1)
    nvidia(lab["n1"], DGX_STATION)
    lab["n1"].write(".bashrc", "ulimit -Sn 1024 -Sl 64\n")
    lab["n1"].write("show.py", SHOW)
    settings = {
        "runtime": {"activate": "export ACTIVATED=yes no_proxy=.lab"},
        "env": {"WORD": "one", "TMPDIR": "/tmp"},
    }
    lab.inventory(**settings)

    def by_exec():
        done = lab.run("exec", "--json", "--runtime", "--", "python ~/show.py")
        return comparable(json.loads(done.stdout)["nodes"][0]["output"]), done.stderr

    before, _ = by_exec()
    lab.run("up")
    lab.write("job.toml", {"engine": "command", "command": "python ~/show.py"})
    job = comparable((lab.run_dir(lab.json("submit", "job.toml")["id"]) / "log.txt").read_text())
    running, warning = by_exec()
    cards = running.pop("CUDA_VISIBLE_DEVICES")
    job.pop("CUDA_VISIBLE_DEVICES")  # a job sees those that it was given
    assert {key: job.get(key) for key in {*job, *running} if running.get(key) != job.get(key)} == {}
    assert (warning, cards) == ("", "0,1,2,4")
    assert (job["NCCL_SOCKET_IFNAME"], job["ACTIVATED"]) == ("=ib0", "yes")
    of_ray = {*SHARED, "no_proxy", "NO_PROXY", "SPT_NOENV"}
    assert {key for key in job if before.get(key) != job[key]} <= of_ray
    assert before["CUDA_VISIBLE_DEVICES"] == cards

    lab.inventory(**settings | {"env": {"WORD": "two"}})
    stale, warning = by_exec()
    assert stale["WORD"] == "one" and "of the last `up`" in warning
    lab.write(
        "book.toml", {"steps": [{"require": 'test "$WORD$GLOO_SOCKET_IFNAME" = twoib0', "in_runtime": True}]}
    )
    lab.run("play", "book.toml")
