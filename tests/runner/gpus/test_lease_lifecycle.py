"""GPU leases while nodes join, releases change and many jobs compete. Each test has a lab of its own."""

import json
import random
import time

import pytest

from tests.control.runs import kit
from tests.lab.machine import until
from tests.runner.gpus.gpu_kit import (
    BROKER,
    HOLD,
    KEEPER,
    SEES,
    USERS,
    await_message,
    await_replacement,
    brokers,
    end,
    ended,
    gpu_lab,
    gpus_of,
    hold,
    leases_on,
    notes,
    signal,
    state,
)

WAITING_TASK = """\
import os, ray
ray.init()
task = ray.remote(num_gpus=1, max_retries=-1)(lambda: os.system("python /mnt/shared/hold.py task 0")).remote()
print("asking", flush=True)
assert ray.get(task) == 0
"""


@pytest.mark.slow
def test_a_waiting_task_does_not_get_a_leased_gpu_of_a_node_that_joins_anew(make_lab):
    lab = make_lab(2)
    (lab.shared / "hold.py").write_text(HOLD)
    (lab.shared / "n2-0.card").touch()
    for user in USERS:
        lab.inventory(user=user, nodes={"n2": {"gpus": 1}})
        lab.run("up", user=user)
    hold(lab, "bob", "owner")
    gpus_of(lab, "owner")
    (lab.shared / "task.py").write_text(WAITING_TASK)
    run = kit.submit(lab, "python /mnt/shared/task.py", "--no-wait")["id"]
    kit.await_log(lab, run, "asking")
    signal(lab["n1"], "ada", "STOP", BROKER)
    signal(lab["n2"], "ada", "KILL", "raylet/raylet ")
    logs = lab["n2"].disk / "tmp/clusterctl-41000"

    def was_turned_away():
        texts = (file.read_text() for file in logs.glob("*/session_2*/logs/worker-*.err"))
        return any("n2's GPU 0, which the job has not leased" in text for text in texts)

    until(lambda: was_turned_away() or notes(lab, "twice"), 180)
    end(lab, "owner")
    assert ended(lab, "ada", run)["status"] == "SUCCEEDED"
    assert gpus_of(lab, "task") == ["0"] and not notes(lab, "twice")


@pytest.mark.slow
def test_up_takes_over_a_cluster_whose_job_has_a_lease_of_the_earlier_release(make_lab):
    lab = gpu_lab(make_lab, 1, 2, [])
    lab.inventory(nodes={"n1": {"gpus": 2}})
    lab.run("up", env=(old := kit.released(lab, "6533e13")))
    first = kit.submit(lab, "python /mnt/shared/hold.py old 900", "--no-wait", env=old, needs={"gpus": 1})[
        "id"
    ]
    assert gpus_of(lab, "old") == ["0"]
    lab.run("up")
    second = hold(lab, "ada", "new")
    assert gpus_of(lab, "new") == ["1"]
    [earlier] = brokers(lab["n1"], "ada")
    end(lab, "old")
    end(lab, "new")
    assert [ended(lab, "ada", run)["status"] for run in (first, second)] == ["SUCCEEDED"] * 2
    await_replacement(lab["n1"], "ada", BROKER, [int(earlier)])
    hold(lab, "ada", "later", gpus=2)
    assert gpus_of(lab, "later") == ["0", "1"] and kit.pids(lab["n1"], KEEPER)


@pytest.mark.slow
def test_on_a_ray_that_up_did_not_start_jobs_run_without_leases(make_lab):
    from tests.control.cluster.test_prestarted import plain_ray  # it imports torch

    lab = make_lab(1)
    plain_ray(lab["n1"], "--head --dashboard-host=0.0.0.0 --num-gpus=1", "disabled")
    lab.write("inventory.toml", {"cluster": {"address": f"http://{lab['n1'].ssh_ip}:8265"}})
    lab.run("up")
    (lab.shared / "sees.py").write_text(SEES)
    for needs, seen in (({}, "['', '', '0']"), ({"gpus": 1}, "[None, '', '0']")):
        run = kit.submit(lab, "python /mnt/shared/sees.py", needs=needs)["id"]
        assert f"sees {seen}" in lab.run("logs", run).stdout
    assert not brokers(lab["n1"], "ada")


@pytest.mark.slow
def test_two_accounts_take_turns_and_a_lease_ends_with_its_holder(make_lab):
    lab = gpu_lab(make_lab, 1, 3)
    node = lab["n1"]
    hold(lab, "ada", "direct", per_worker=False)
    hold(lab, "ada", "placed")
    hold(lab, "bob", "third")
    assert [gpus_of(lab, name) for name in ("direct", "placed", "third")] == [["0"], ["1"], ["2"]]

    [broker] = brokers(node, "ada")
    node.sh(f"kill -KILL {broker}")
    until(lambda: brokers(node, "ada") not in ([], [broker]) and leases_on(node) == 3, 180, "a new broker")

    wide = hold(lab, "bob", "wide", gpus=2)
    await_message(lab, "bob", wide, "leased to ada's cluster lab (n1: GPU 0, 1)")
    small = hold(lab, "ada", "small")
    end(lab, "direct")
    await_message(lab, "ada", small, "kept for an older job of bob's cluster lab (n1: GPU 0)")

    end(lab, "third")
    assert gpus_of(lab, "wide") == ["0", "2"]
    end(lab, "placed")
    assert gpus_of(lab, "small") == ["1"]
    lab.run("down", "--force", user="bob")
    lab.run("down", "--force")
    assert leases_on(node) == 0
    assert not notes(lab, "twice")


@pytest.mark.slow
def test_a_driver_gets_the_gpus_that_it_asks_ray_for_beside_other_jobs(make_lab):
    lab = gpu_lab(make_lab, 1, 3, ["ada"])
    hold(lab, "ada", "other")
    assert gpus_of(lab, "other") == ["0"]
    ask = "import ray; print('got', ray.get(ray.remote(num_gpus=1)(lambda: ray.get_gpu_ids()).remote()))"
    for needs in ({"gpus": 1}, {}):
        run = kit.submit(lab, f'python -c "import ray; ray.init(); {ask}"', needs=needs)["id"]
        assert "got [" in (log := (lab.run_dir(run) / "log.txt").read_text())
        assert "got [0]" not in log
    until(lambda: leases_on(lab["n1"]) == 1)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.alone
def test_forty_jobs_of_two_users_on_three_hosts(make_lab):
    """Up to eight are live at a time, since all hosts share this machine's cores."""
    lab, rng, fate = gpu_lab(make_lab, 3, 2), random.Random(17), random.Random(18)
    runs, killed, alive, idle = {}, set(), set(), {}

    def submit(name):
        user, (gpus, workers) = (
            rng.choice(USERS),
            rng.choice([(1, 1), (1, 1), (2, 1), (1, 3), (2, 2), (2, 3)]),
        )
        if rng.random() < 0.2:
            killed.add(name)
            alive.add(name)
        seconds = 900 if name in killed else round(rng.uniform(0.5, 4), 1)
        runs[name] = user, hold(lab, user, name, gpus, workers, seconds), gpus, workers

    def free_cards():
        return [2 - leases_on(node) for node in lab.hosts.values()]

    while True:
        live = {
            name: now for name, (user, run, *_) in runs.items() if not (now := state(lab, user, run))["ended"]
        }
        if len(runs) < 40 and len(live) < 8:
            submit(f"j{len(runs)}")
        elif not live:
            break
        for name in sorted(alive & live.keys() & {note["job"] for note in notes(lab, "started")}):
            alive.remove(name)
            if fate.random() < 0.5:
                lab.run("stop", runs[name][1], "--timeout=0", user=runs[name][0])
            else:
                lab["n1"].sh(f"kill -KILL {live[name]['runner'].split()[0]}", user=runs[name][0])
        waiting = [name for name, now in live.items() if now["status"] == "QUEUED"]
        oldest = min(waiting, key=lambda name: live[name]["queued"], default=None)
        room = oldest and sum(free // runs[oldest][2] for free in free_cards()) >= runs[oldest][3]
        idle = {oldest: idle.get(oldest, 0) + 1} if room else {}
        assert max(idle.values(), default=0) < 60, f"{oldest} waits with enough cards free: {live[oldest]}"
        time.sleep(0.5)

    assert not notes(lab, "twice")
    for name, (user, run, gpus, workers) in runs.items():
        if name not in killed:
            assert state(lab, user, run)["status"] == "SUCCEEDED"
            assert len(gpus_of(lab, name, workers)) == gpus * workers
    until(lambda: free_cards() == [2, 2, 2], 180)

    head = lab["n1"]
    for user, other in (USERS, USERS[::-1]):
        assert {job["id"] for job in lab.json("jobs", user=user)["jobs"]} == {
            run for owner, run, *_ in runs.values() if owner == user
        }
        assert (
            "Permission denied"
            in head.sh(f"ls /home/{other}/.clusterctl/lab/runs", user=user, check=False).stderr
        )
        port = json.loads((head.homes / other / ".clusterctl/lab/nodes/n1/spec.json").read_text())[
            "dashboard_port"
        ]
        curl = f"curl -s -o /dev/null -w '%{{http_code}}' -d '{{}}' http://127.0.0.1:{port}/api/jobs/"
        assert head.sh(curl, user=user).stdout == "401"
        own = 'printf "Authorization: Bearer %s" "$(cat ~/.clusterctl/lab/token)"'
        assert head.sh(f"{own} | {curl} -H @-", user=user).stdout == "403"
