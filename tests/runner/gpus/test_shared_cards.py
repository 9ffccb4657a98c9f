"""GPU leases through the installed command. nvidia-smi is a stand-in; Ray, sshd and the accounts are real."""

import json
import random
import time
from pathlib import Path

import pytest

from tests.control.cluster.test_gpu_states import lease
from tests.control.runs import kit
from tests.lab import vendors
from tests.lab.machine import until

USERS = ("ada", "bob")
BROKER, HOLDER, KEEPER = "-m clusterctl.runner.gpus", "ray::LeaseHolder", "clusterctl-lease-keeper"
# Every rank locks its cards on its host while it runs, and says so if another process has one.
HOLD = """\
import fcntl, json, os, socket, sys, time
cards = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
if "LOCAL_RANK" in os.environ:
    each = len(cards) // int(os.environ["LOCAL_WORLD_SIZE"])
    cards = cards[each * int(os.environ["LOCAL_RANK"]) :][:each]
os.umask(0)
def note(file, **facts):
    with open(f"/mnt/shared/{file}", "a") as out:
        print(json.dumps({"job": sys.argv[1], "host": socket.gethostname(), **facts}), file=out)
held = [open(f"/mnt/shared/{socket.gethostname()}-{card}.card") for card in cards]
for file in held:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        note(f"twice-{os.getuid()}", card=file.name)
note(f"started-{os.getuid()}", cards=cards, time=time.time())
ends = time.time() + float(sys.argv[2])
while time.time() < ends and not os.path.exists(f"/mnt/shared/end-{sys.argv[1]}"):
    time.sleep(0.1)
"""


def gpu_lab(make_lab, hosts, cards, users=USERS):
    lab = make_lab(hosts)
    (lab.shared / "hold.py").write_text(HOLD)
    for name, node in lab.hosts.items():
        vendors.nvidia(node, cards)
        for card in range(cards):
            (lab.shared / f"{name}-{card}.card").touch()
    for user in users:
        lab.inventory(user=user, nodes={name: {"gpus": cards, "cpus": 8} for name in lab.hosts})
        lab.run("up", user=user)
    return lab


def hold(lab, user, name, gpus=1, workers=1, seconds=900, per_worker=True, **keys):
    job = {"engine": "command", "name": name, "command": f"python /mnt/shared/hold.py {name} {seconds}"}
    lab.write(
        "job.toml", job | {"needs": {"gpus": gpus, "workers": workers}, "per_worker": per_worker} | keys, user
    )
    return lab.json("submit", "job.toml", "--no-wait", user=user)["id"]


def notes(lab, kind):
    return [
        json.loads(line) for file in lab.shared.glob(f"{kind}-*") for line in file.read_text().splitlines()
    ]


def cards_of(lab, name, ranks=1):
    def found():
        mine = [note for note in notes(lab, "started") if note["job"] == name]
        return len(mine) >= ranks and sorted(card for note in mine for card in note["cards"])

    return until(found, 180, f"the start of {name}")


def state(lab, user, run):
    return json.loads((lab["n1"].homes / user / ".clusterctl/lab/runs" / run / "state.json").read_text())


def await_message(lab, user, run, text):
    until(lambda: text in state(lab, user, run)["message"], 120, f"{text!r} in the message of {run}")
    assert state(lab, user, run)["status"] == "QUEUED"
    return state(lab, user, run)["message"]


def end(lab, name):
    kit.open_gate(lab, f"end-{name}")


def brokers(node, user):
    return node.sh(f"pgrep -u {user} -f ' -m clusterctl.runner[.]gpus'", check=False).stdout.split()


def leases_on(node):
    return Path(f"/proc/{node.pid}/net/unix").read_text().count("@clusterctl/card/")


def signal(node, user, name, text):
    """Signals those of the account's processes whose command line holds `text`, and returns them."""
    found = [pid for pid, line in node.processes(user).items() if text in line]
    assert found, text
    node.sh(f"kill -{name} {' '.join(map(str, found))}", user=user)
    return found


def await_replacement(node, user, text, old):
    def replaced():
        found = {pid for pid, line in node.processes(user).items() if text in line}
        return found and not found & {*old}

    until(replaced, 180, f"a new {text}")


def ended(lab, user, run):
    until(lambda: state(lab, user, run)["ended"], 180, f"the end of {run}")
    return state(lab, user, run)


@pytest.fixture(scope="module")
def two_clusters(make_module_lab):
    return gpu_lab(make_module_lab, 1, 3)


@pytest.fixture
def lab(two_clusters):
    """One host with three cards, and each account's cluster with no job."""
    lab = two_clusters
    vendors.nvidia(lab["n1"], 3)
    yield lab
    for name in {note["job"] for note in notes(lab, "started")}:
        end(lab, name)
    until(lambda: leases_on(lab["n1"]) == 0, 180, "the end of all leases")
    assert not notes(lab, "twice")


SEES = """\
import os, ray
ray.init()
sees = lambda: os.environ.get("CUDA_VISIBLE_DEVICES")
print("sees", [sees(), *(ray.get(ray.remote(num_gpus=n)(sees).remote()) for n in (0, 1))])
"""


BLIND_REWARD = """\
import os
def score(response):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    return len(response)
"""
WAITING_TASK = """\
import os, ray
ray.init()
task = ray.remote(num_gpus=1, max_retries=-1)(lambda: os.system("python /mnt/shared/hold.py task 0")).remote()
print("asking", flush=True)
assert ray.get(task) == 0
"""


def test_no_job_gets_a_leased_card_even_while_its_broker_and_lease_holder_are_replaced(lab):
    node = lab["n1"]
    hold(lab, "bob", "loading", gpus=2, per_worker=False)
    assert cards_of(lab, "loading") == ["0", "1"]
    (lab.shared / "sees.py").write_text(SEES)
    lab.write("sees.toml", {"engine": "command", "name": "sees", "command": "python /mnt/shared/sees.py"})
    assert "it holds no GPU, so it sees none; needs.gpus asks for some" in (
        said := lab.run("submit", "sees.toml").output
    )
    assert "sees ['', '', '2']" in said

    waiting = hold(lab, "ada", "waiting", gpus=2, per_worker=False)
    await_message(lab, "ada", waiting, "leased to bob's cluster lab (n1: GPU 0, 1)")
    keeper = min(pid for pid, line in node.processes("bob").items() if KEEPER in line)
    node.sh(f"kill -KILL {keeper}", user="bob")
    for text in (HOLDER, BROKER):
        holders = signal(node, "bob", "0", HOLDER)
        signal(node, "bob", "KILL", text)
        await_replacement(node, "bob", HOLDER, holders)
    assert sum(KEEPER in line for line in node.processes("bob").values()) == 4
    assert state(lab, "ada", waiting)["status"] == "QUEUED"
    end(lab, "loading")
    assert len(cards_of(lab, "waiting")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("text", [BROKER, HOLDER])
def test_what_is_frozen_is_replaced_and_frees_only_the_idle_cards(lab, text):
    node, (busy, idle, wide) = lab["n1"], (f"{name}{len(text)}" for name in ("busy", "idle", "wide"))
    running = hold(lab, "bob", busy)
    hold(lab, "bob", idle, gpus=2, per_worker=False)
    free = cards_of(lab, idle)
    cards_of(lab, busy)
    frozen = signal(node, "bob", "STOP", text)
    end(lab, idle)
    hold(lab, "ada", wide, gpus=2)
    assert cards_of(lab, wide) == free
    await_replacement(node, "bob", text, frozen)
    end(lab, busy)
    assert ended(lab, "bob", running)["status"] == "SUCCEEDED"


@pytest.mark.slow
def test_a_job_whose_lease_another_has_taken_is_stopped_and_told_why(lab):
    node = lab["n1"]
    run = hold(lab, "ada", "loser", per_worker=False)
    [card] = cards_of(lab, "loser")
    frozen = signal(node, "ada", "STOP", BROKER) + signal(node, "ada", "STOP", KEEPER)
    signal(node, "ada", "KILL", KEEPER)
    thief = lease(node, vendors.gpu_uuid(int(card)), "bob", "vision")
    node.sh(f"kill -CONT {frozen[0]}", check=False)
    found = ended(lab, "ada", run)
    node.sh(f"kill {thief}", user="bob")
    assert found["status"] == "FAILED"
    assert f"lost its lease on n1's GPU {card}, which bob's cluster vision has" in found["message"]


@pytest.mark.slow
def test_a_job_that_computes_on_a_card_that_it_has_not_leased_is_named_and_stopped(lab):
    node = lab["n1"]
    honest = hold(lab, "ada", "honest")
    [card] = cards_of(lab, "honest")
    keys = {"name": "guest", "recovery": {"max_failures": 2}}
    guest = kit.submit(lab, "exec sleep 4711", "--no-wait", **keys)["id"]
    [pid] = until(lambda: [pid for pid, line in node.processes().items() if line == "sleep 4711"])
    other = (int(card) + 1) % 3
    vendors.nvidia(node, 3, users={int(card): max(kit.pids(node, "hold.py honest")), other: pid})
    found = ended(lab, "ada", guest)
    assert (found["status"], found["failures"]) == ("FAILED", 0)
    assert f"its process {pid} was computing on n1's GPU {other}, which it has not leased" in found["message"]
    assert pid not in node.processes()
    end(lab, "honest")
    assert ended(lab, "ada", honest)["status"] == "SUCCEEDED"


@pytest.mark.slow
def test_unusable_cards_are_not_given_out_and_an_exclusive_one_is_not_shared(lab):
    vendors.nvidia(lab["n1"], 3, faults={0: "drain", 1: "hidden", 2: "exclusive"})
    hold(lab, "ada", "alone")
    assert cards_of(lab, "alone") == ["2"]
    said = await_message(lab, "ada", hold(lab, "ada", "next"), "in use by alone")
    assert "failed: needs a reset (n1: GPU 0); in use by a hidden process (n1: GPU 1)" in said
    lab.write("half.toml", {"engine": "command", "command": "true", "needs": {"gpus": 0.5}})
    assert "n1 has GPUs in the mode Exclusive_Process" in lab.run("submit", "half.toml", code=2).stderr
    end(lab, "alone")
    assert cards_of(lab, "next") == ["2"]


@pytest.mark.slow
def test_a_reward_sees_no_gpu(lab):
    from tests.control.runs.model_kit import write_tiny_job  # it imports torch

    job = write_tiny_job(lab, train={"steps": 1}, placement={"device": "cpu", "learners": 1})
    lab.write("task/reward.py", BLIND_REWARD)
    assert 'it sees none; placement.device = "cuda" asks for some' in lab.run("submit", job).output


def test_a_job_gets_the_card_that_is_neither_in_use_nor_failed(lab):
    vendors.nvidia(lab["n1"], 3, users={0: 1}, faults={1: "ecc"})
    hold(lab, "ada", "first")
    assert cards_of(lab, "first") == ["2"]
    second = hold(lab, "ada", "second", per_worker=False)
    said = await_message(lab, "ada", second, "in use by first")
    assert "root's process 1 (n1: GPU 0)" in said
    assert "failed: uncorrectable ECC errors (n1: GPU 1)" in said
    vendors.nvidia(lab["n1"], 3, users={0: 1})
    assert cards_of(lab, "second") == ["1"]


@pytest.mark.slow
def test_a_waiting_task_does_not_get_a_leased_card_of_a_node_that_joins_anew(make_lab):
    lab = make_lab(2)
    (lab.shared / "hold.py").write_text(HOLD)
    (lab.shared / "n2-0.card").touch()
    for user in USERS:
        lab.inventory(user=user, nodes={"n2": {"gpus": 1}})
        lab.run("up", user=user)
    hold(lab, "bob", "owner")
    cards_of(lab, "owner")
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
    assert cards_of(lab, "task") == ["0"] and not notes(lab, "twice")


@pytest.mark.slow
def test_up_takes_over_a_cluster_whose_job_has_a_lease_of_the_earlier_release(make_lab):
    lab = gpu_lab(make_lab, 1, 2, [])
    lab.inventory(nodes={"n1": {"gpus": 2}})
    lab.run("up", env=(old := kit.released(lab, "6533e13")))
    first = kit.submit(lab, "python /mnt/shared/hold.py old 900", "--no-wait", env=old, needs={"gpus": 1})[
        "id"
    ]
    assert cards_of(lab, "old") == ["0"]
    lab.run("up")
    second = hold(lab, "ada", "new")
    assert cards_of(lab, "new") == ["1"]
    [earlier] = brokers(lab["n1"], "ada")
    end(lab, "old")
    end(lab, "new")
    assert [ended(lab, "ada", run)["status"] for run in (first, second)] == ["SUCCEEDED"] * 2
    await_replacement(lab["n1"], "ada", BROKER, [int(earlier)])
    hold(lab, "ada", "later", gpus=2)
    assert cards_of(lab, "later") == ["0", "1"] and kit.pids(lab["n1"], KEEPER)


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
    assert [cards_of(lab, name) for name in ("direct", "placed", "third")] == [["0"], ["1"], ["2"]]

    [broker] = brokers(node, "ada")
    node.sh(f"kill -KILL {broker}")
    until(lambda: brokers(node, "ada") not in ([], [broker]) and leases_on(node) == 3, 180, "a new broker")

    wide = hold(lab, "bob", "wide", gpus=2)
    await_message(lab, "bob", wide, "leased to ada's cluster lab (n1: GPU 0, 1)")
    small = hold(lab, "ada", "small")
    end(lab, "direct")
    await_message(lab, "ada", small, "kept for an older job of bob's cluster lab (n1: GPU 0)")

    end(lab, "third")
    assert cards_of(lab, "wide") == ["0", "2"]
    end(lab, "placed")
    assert cards_of(lab, "small") == ["1"]
    lab.run("down", "--force", user="bob")
    lab.run("down", "--force")
    assert leases_on(node) == 0
    assert not notes(lab, "twice")


@pytest.mark.slow
def test_a_driver_gets_the_cards_that_it_asks_ray_for_beside_other_jobs(make_lab):
    lab = gpu_lab(make_lab, 1, 3, ["ada"])
    hold(lab, "ada", "other")
    assert cards_of(lab, "other") == ["0"]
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
            assert len(cards_of(lab, name, workers)) == gpus * workers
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
