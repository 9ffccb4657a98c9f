"""A login's share of a node, and keeping the live folder from the cleaners of /tmp."""

import os
import shutil
import subprocess
import time

import pytest

from clusterctl.node import paths
from clusterctl.node.host import limits

GIB = 1 << 30
VERSION_1 = {
    "self": "4:memory:/slurm/job_7/step\n3:cpu,cpuacct:/slurm/job_7\n2:pids:/user\n0::/\n",
    "memory/memory.limit_in_bytes": "9223372036854771712",
    "memory/slurm/job_7/memory.limit_in_bytes": str(GIB),
    "cpu,cpuacct/slurm/cpu.cfs_quota_us": "-1",
    "cpu,cpuacct/slurm/cpu.cfs_period_us": "100000",
    "cpu,cpuacct/slurm/job_7/cpu.cfs_quota_us": "250000",
    "cpu,cpuacct/slurm/job_7/cpu.cfs_period_us": "100000",
    "pids/user/pids.max": "512",
}
VERSION_2 = {
    "self": "0::/slurm/job_7/step\n",
    "slurm/job_7/step/memory.max": "max",
    "slurm/job_7/step/cpu.max": "max 100000",
    "slurm/job_7/memory.max": str(GIB),
    "slurm/job_7/cpu.max": "250000 100000",
    "slurm/pids.max": "512",
}


@pytest.fixture
def node(tmp_path, monkeypatch):
    """64 CPUs and 512 GiB, with its cgroups in the folder that is returned."""
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(limits, "physical_memory", lambda: 512 * GIB)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "environ", {})
    return tmp_path


@pytest.mark.parametrize("tree", [VERSION_1, VERSION_2])
def test_a_limit_on_any_cgroup_above_counts(node, tree):
    for name, text in tree.items():
        (node / name).parent.mkdir(parents=True, exist_ok=True)
        (node / name).write_text(text)
    assert (limits.cpus(), limits.memory(), limits.processes()) == (3, GIB, 512)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("SLURMD_NODENAME=n SLURM_CPUS_ON_NODE=8 SLURM_MEM_PER_NODE=4096", (8, 4 * GIB)),
        ("SLURMD_NODENAME=n SLURM_CPUS_ON_NODE=8 SLURM_MEM_PER_CPU=2048", (8, 16 * GIB)),
        ("SLURMD_NODENAME=n SLURM_CPUS_ON_NODE=x SLURM_MEM_PER_NODE=0", (64, 512 * GIB)),
        ("SLURM_MEM_PER_NODE=4096", (64, 512 * GIB)),
    ],
)
def test_slurms_variables_count_on_a_compute_node(node, variables, expected):
    os.environ.update(pair.split("=") for pair in variables.split())
    assert (limits.cpus(), limits.memory()) == expected


@pytest.mark.skipif(not shutil.which("systemd-tmpfiles"), reason="there is no systemd-tmpfiles")
def test_tmpfiles_spares_a_fresh_folder_that_is_not_locked(tmp_path):
    then = int(time.time()) - 20 * 86400
    for name in ("kept", "left"):
        (tmp_path / "tmp" / name / "session").mkdir(parents=True)
        (tmp_path / "tmp" / name / "session/token").touch()
    for path in list((tmp_path / "tmp").rglob("*")):
        os.utime(path, (then, then))
    paths.keep_fresh(tmp_path / "tmp/kept")
    rule = f"d {tmp_path}/tmp - - - amAM:10d"  # a test cannot date back the other two times
    subprocess.run(["systemd-tmpfiles", "--clean", "-"], input=rule, text=True, check=True, timeout=60)
    assert [path.name for path in (tmp_path / "tmp").iterdir()] == ["kept"]
    assert (tmp_path / "tmp/kept/session/token").stat().st_mtime == then
