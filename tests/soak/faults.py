"""The soak's faults. Each returns whether it found something to strike."""

import time

from tests.control.cluster.test_soak import WALL
from tests.control.runs.kit import fill
from tests.lab.machine import until
from tests.soak.account import ENDED, LIVE

RAYLET, GCS = "raylet/raylet ", "gcs_server --"
BROKER, HOLDER, KEEPER = "-m clusterctl.runner.gpus", "ray::LeaseHolder", "clusterctl-lease-keeper"
FREEZES = (1, 1, 1, 1, 2, 2, 2, 6, 6, 25)  # seconds; after the longest, the process has been replaced


def _node(account):
    return account.rng.choice(list(account.lab.hosts.values()))


def _one(account, found):
    return [account.rng.choice(found)] if found else []


def _send(account, node, signal, found):
    if found:
        node.sh(f"kill -{signal} {' '.join(map(str, found))}", user=account.user, check=False)
    return found


def _stall(account, node, text, seconds=(1, 1, 2, 6)):
    if found := _send(account, node, "STOP", _one(account, account.pids(node, text))):
        time.sleep(account.rng.choice(seconds))
    return _send(account, node, "CONT", found)


def _kill(account, node, text):
    return _send(account, node, "KILL", _one(account, account.pids(node, text)))


def _runner(account):
    commands = account.head.processes(account.user)
    return _one(account, [pid for pid, line in commands.items() if line.endswith("-m clusterctl.runner")])


# Faults of one account.


def stall_gcs(account):
    return _stall(account, account.head, GCS)


def stall_raylet(account):
    return _stall(account, _node(account), RAYLET)


def stall_runner(account):
    if found := _send(account, account.head, "STOP", _runner(account)):
        time.sleep(account.rng.choice([1, 1, 2, 6]))
    return _send(account, account.head, "CONT", found)


def stall_broker(account):
    return _stall(account, account.head, BROKER, FREEZES)


def stall_lease_holder(account):
    return _stall(account, _node(account), HOLDER, FREEZES)


def kill_runner(account):
    return _send(account, account.head, "KILL", _runner(account))


def kill_job(account):
    return _kill(account, _node(account), 'eval "$_clusterctl"')


def kill_broker(account):
    return _kill(account, account.head, BROKER)


def kill_lease_holder(account):
    return _kill(account, _node(account), HOLDER)


def kill_lease_keeper(account):
    return _kill(account, _node(account), KEEPER)


def kill_supervisor(account):
    return _kill(account, _node(account), ".supervisor") and account.run("up")


def kill_worker_raylet(account):
    node = account.lab["n2"]
    old = _kill(account, node, RAYLET)
    return old and until(lambda: account.pids(node, RAYLET) not in ([], old), 300, "a new raylet")


def kill_head(account):
    old = _kill(account, account.head, GCS)
    until(lambda: account.pids(account.head, GCS) not in ([], old), 180, "a new head")
    return account.run("up")


def cut_ssh(account):
    return account.head.sh(f"pkill -u {account.user} -x sshd", user="root", check=False).returncode == 0


def stop(account):
    for name in (found := _one(account, account.those(LIVE))):
        account.stopped.add((name, account.runs[name]["attempt"]))
        assert account.json("stop", name, "--timeout", account.rng.choice("05"))["status"] not in LIVE
    return found


def resume_twice(account):
    for name in (found := _one(account, account.those(ENDED))):
        both = [account.lab.start("submit", "--resume", name, "--no-wait", user=account.user) for _ in "12"]
        said = [process.communicate(timeout=600)[0] for process in both]
        taken = [process.returncode for process in both].count(0)
        assert "Traceback" not in str(said) and taken <= 1, said
    return found


def rm(account):
    for name in (found := _one(account, account.those(ENDED))):
        account.check_fetch(name)
        account.run("rm", name)
        account.removed.add(name)
    return found


def prune(account):
    return account.run("prune", "--days", "0")


# Faults of a machine, which strike both accounts.


def full_disk(accounts, disk):
    first = accounts[0]
    fill(disk / "filler")
    try:
        time.sleep(2)
        for account in accounts:
            account.check()
        if first.rng.random() < 0.3:
            stop(first.rng.choice(accounts))
    finally:
        (disk / "filler").unlink()
    return True


def partition(accounts, disk):
    node = _node(accounts[0])
    node.sh("nft -f -", user="root", input=WALL)
    time.sleep(accounts[0].rng.choice([1, 2, 5]))
    return node.sh("nft delete table ip wall", user="root")


def reboot(accounts, disk):
    node = _node(accounts[0])
    node.power_off()
    node.power_on()
    return [account.run("up") for account in accounts]


# How many of each are in 500 faults. Those after which Ray has to start anew take most of the time.
OF_AN_ACCOUNT = {
    stall_gcs: 30,
    stall_raylet: 30,
    stall_runner: 30,
    stall_broker: 25,
    stall_lease_holder: 25,
    kill_runner: 40,
    kill_job: 35,
    kill_broker: 20,
    kill_lease_holder: 15,
    kill_lease_keeper: 15,
    kill_supervisor: 12,
    kill_worker_raylet: 6,
    kill_head: 8,
    cut_ssh: 30,
    stop: 35,
    resume_twice: 25,
    rm: 35,
    prune: 14,
}
OF_A_MACHINE = {full_disk: 35, partition: 30, reboot: 5}
