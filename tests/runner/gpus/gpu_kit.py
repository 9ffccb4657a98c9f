"""Helpers for the tests of GPU leases: a lab with stand-in GPUs, and a job that holds its GPUs."""

import json
from pathlib import Path

from tests.control.runs import kit
from tests.lab import vendors
from tests.lab.machine import until

USERS = ("ada", "bob")
BROKER, HOLDER, KEEPER = "-m clusterctl.runner.gpus", "ray::LeaseHolder", "clusterctl-lease-keeper"
# Every rank locks its GPUs on its host while it runs, and says so if another process has one.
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
SEES = """\
import os, ray
ray.init()
sees = lambda: os.environ.get("CUDA_VISIBLE_DEVICES")
print("sees", [sees(), *(ray.get(ray.remote(num_gpus=n)(sees).remote()) for n in (0, 1))])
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


def gpus_of(lab, name, ranks=1):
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
