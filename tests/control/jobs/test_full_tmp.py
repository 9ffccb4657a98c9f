"""Ray's temporary folder on a full disk, which Ray reports as a worker that was killed for memory."""

import pytest

from tests.lab.machine import until


def up_and_fill(lab, node):
    lab[node].sh("mount -t tmpfs -o size=64m tmpfs /tmp", user="root")
    lab.write("job.toml", {"engine": "command", "command": "true", "driver": {"cpus": 1}})
    lab.run("up")
    last_written = "test -s /tmp/clusterctl-*/*/ray_current_cluster"  # by `ray start`, which fails without it
    until(lambda: lab[node].sh(last_written, check=False).returncode == 0)
    lab[node].sh("cat /dev/zero > /tmp/filler", check=False)


def test_no_job_is_submitted_to_a_head_whose_tmp_is_full(make_lab):
    lab = make_lab(1)
    up_and_fill(lab, "n1")
    assert "error: the disk of /tmp on the head n1 is full" in lab.run("submit", "job.toml", code=1).stderr
    assert lab.json("jobs")["jobs"] == []


@pytest.mark.slow
def test_a_worker_whose_tmp_is_full_is_named(make_lab):
    lab = make_lab(2)
    lab.inventory(nodes={"n1": {"cpus": 0}})
    up_and_fill(lab, "n2")
    until(lambda: "on n2 is full" in lab.run("submit", "job.toml", "--set", "needs.gpus=1", code=2).stderr)
    done = lab.run("submit", "job.toml", code=1)
    assert any("A possible cause" in line and "on n2 is full" in line for line in done.stdout.splitlines())
    assert "checkpoint.keep" not in done.output


@pytest.mark.slow
def test_up_names_a_worker_on_which_ray_cannot_start_again_and_goes_on_once_it_has_room(make_lab):
    lab = make_lab(2)
    up_and_fill(lab, "n2")
    [raylet] = [pid for pid, command in lab["n2"].processes().items() if "raylet/raylet " in command]
    lab["n2"].sh(f"kill -KILL {raylet}")
    assert "the disk of /tmp on n2 is full" in lab.run("up", code=1).stderr
    lab["n2"].sh("rm /tmp/filler")
    lab.run("up")
    lab.run("submit", "job.toml")
