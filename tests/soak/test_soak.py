"""Seeded random faults, while the jobs of two accounts run and wait on the same nodes, GPUs and storage."""

import json
import os
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.control.runs import kit
from tests.lab import vendors
from tests.lab.machine import USERS, until
from tests.soak import faults
from tests.soak.account import CARDS, Account

SEED = int(os.environ.get("SOAK_SEED", "5"))
FAULTS = int(os.environ.get("SOAK_FAULTS", "500"))
HAS_STORAGE = os.environ.get("SOAK_STORAGE") != "none"
STORAGE, DISK_SIZE = "/mnt/storage", "1g"


def prepare(lab):
    """Returns the accounts, with their clusters up, and the disk that holds the head's run folders."""
    if HAS_STORAGE:
        disk = lab.add_shared_disk(STORAGE, DISK_SIZE)
    else:
        kit.small_home(lab, DISK_SIZE)
        disk = lab["n1"].home.parent
    cards = [f"{name}-{card}.card" for name in lab.hosts for card in range(CARDS)]
    for name in ["starts", "saved", "twice", *cards]:
        (lab.shared / name).touch()
        (lab.shared / name).chmod(0o666)
    for node in lab.hosts.values():
        vendors.nvidia(node, CARDS)
    accounts = []
    for user in USERS:
        cluster = {"storage": STORAGE} if HAS_STORAGE else {}
        lab.inventory(user=user, cluster=cluster, nodes={name: {"gpus": CARDS} for name in lab.hosts})
        lab.run("up", user=user)
        homes = [node.home.with_name(user) / ".clusterctl/lab/runs" for node in lab.hosts.values()]
        own = [disk / f"clusterctl-{user}" / "runs"]
        accounts.append(Account(lab, user, SEED, own if HAS_STORAGE else homes))
    return accounts, disk


def strike(account, fault):
    account.keep_busy()
    struck = fault and fault(account)
    account.check()
    return struck


def make_faults(accounts, disk):
    """A machine's fault comes alone. Those of the accounts come side by side, one for each."""
    shares = faults.OF_AN_ACCOUNT | faults.OF_A_MACHINE
    counts = [share * -(-FAULTS // sum(shares.values())) for share in shares.values()]
    waiting = random.Random(SEED).sample(list(shares), FAULTS, counts=counts)
    made, began, misses = Counter(), time.monotonic(), 0
    with ThreadPoolExecutor(len(accounts)) as pool:
        while waiting:
            turn = [waiting.pop(0)]
            if turn[0] in faults.OF_A_MACHINE:
                results = [turn[0](accounts, disk)]
                list(pool.map(strike, accounts, [None, None]))
            else:
                turn += [waiting.pop(0)] if waiting and waiting[0] in faults.OF_AN_ACCOUNT else []
                results = list(pool.map(strike, accounts, [*turn, None]))
            for fault, struck in zip(turn, results, strict=False):
                if struck:
                    made[fault.__name__] += 1
                    print(
                        f"{made.total()}: {fault.__name__}, at {time.monotonic() - began:.0f} s", flush=True
                    )
                else:
                    waiting.append(fault)
            misses = 0 if any(results) else misses + 1
            assert misses < 500, f"nothing to strike for {turn}"
            accounts = accounts[::-1]
    return made


@pytest.mark.soak
@pytest.mark.timeout(4 * 3600)
def test_every_job_ends_once_loses_nothing_shares_no_gpu_and_leaves_no_process(make_lab):
    lab = make_lab(2)
    accounts, disk = prepare(lab)
    made = make_faults(accounts, disk)

    for account in accounts:
        account.await_submit()
        until(account.is_idle, 900, f"the end of {account.user}'s runs")
        assert account.json("submit", *account.next_job("gpu-ranks"))["status"] == "SUCCEEDED"
        account.check()
    for account, other in (accounts, accounts[::-1]):
        account.run("down")
        assert [node.leftovers(account.user) for node in lab.hosts.values()] == [{}, {}]
        readable = f"find {STORAGE} /home/{other.user}/.clusterctl -user {other.user} -type f -readable"
        assert not lab["n1"].sh(readable, user=account.user, check=False).stdout

    ended = [run for account in accounts for run in account.endings.values()]
    endings = Counter(f"{run['status']} {re.sub(r'[0-9]+', 'N', run['message'][:45])}" for run in ended)
    print(json.dumps({"faults": made, "endings": endings}, indent=2))
    assert endings["SUCCEEDED "] > len(ended) / 4
