"""up, status and down on real hosts."""

import json
from types import SimpleNamespace

import pytest

from clusterctl.control.cluster.start_limit import StartLimiter
from tests.lab.machine import until

WHERE = {"engine": "command", "command": "echo $RAY_ADDRESS"}


def states(lab, **options):
    return {node["name"]: node["state"] for node in lab.json("status", code=None, **options)["nodes"]}


def daemons(node, user="ada"):
    """The PID of each process that lives as long as the node does."""
    marks = ("supervisor", "ray_entry", "gcs_server --", "raylet/raylet ")
    return {pid for pid, command in node.processes(user).items() if any(mark in command for mark in marks)}


def pid_of(node, mark):
    return next(pid for pid, command in node.processes().items() if mark in command)


def test_the_life_of_a_cluster(lab):
    n1, n2, n3 = lab.hosts.values()
    n2.sh("setsid -f bash -c 'exec -a gpu_monitor.py sleep 9999' >/dev/null 2>&1")  # `ray stop` would kill it
    bystander = n2.leftovers()
    n2.write(".bashrc", "export RAY_ADDRESS=198.18.1.99:1 RAY_AUTH_TOKEN=stray\n")
    assert set(states(lab).values()) == {"down"}

    lab.inventory(nodes={"n3": {"env": {"PYTHONPATH": "/home/ada/broken"}}})
    n3.write("broken/ray.py", "raise ImportError('this Ray is broken')")
    error = lab.run("up", code=1, env={"RAY_ADDRESS": "http://198.18.0.99:8265"}).stderr
    assert "n3: Ray did not start" in error
    assert "this Ray is broken" in error
    assert states(lab) == {"n1": "alive", "n2": "alive", "n3": "absent"}
    assert n3.leftovers() == {}
    first = [daemons(n1), daemons(n2)]

    lab.inventory()
    nodes = lab.json("up")["nodes"]
    assert [(node["name"], node["ip"], node["state"]) for node in nodes] == [
        (n.name, n.ip, "alive") for n in (n1, n2, n3)
    ]
    whole = [daemons(node) for node in (n1, n2, n3)]
    assert whole[:2] == first
    assert "Starting" not in lab.run("up").stdout
    assert [daemons(node) for node in (n1, n2, n3)] == whole

    assert n1.sh("curl -so /dev/null -w '%{http_code}' 127.0.0.1:8265/api/jobs/").stdout == "401"
    assert n2.sh(f"curl -s {n1.ip}:8265", check=False).returncode == 7  # refused
    assert (
        n1.sh("ls .. /home/ada/.clusterctl /tmp/clusterctl-41000", user="bob", check=False).stderr.count(
            "denied"
        )
        == 2
    )
    token = (n1.home / ".clusterctl/lab/token").read_text()
    assert token not in str([node.processes() for node in (n1, n2, n3, lab.laptop)])
    assert sorted(path.name for path in n1.home.iterdir()) == [".clusterctl", ".ssh"]

    n3.stop_sshd()
    n3.sh("pkill -x sshd", user="root")
    assert "n3: accepted because Ray lists it as alive" in lab.run("up").stderr
    error = lab.run("down", code=1).stderr
    assert "n3: it cannot be reached" in error
    assert (n1.leftovers(), n2.leftovers()) == ({}, bystander)
    n3.sshd()
    assert lab.json("down")["stopped"] == ["n3"]
    assert n3.leftovers() == {}
    assert lab.json("down")["stopped"] == []
    until(lambda: lab.laptop.processes() == {}, 10, "the shared logins end")

    assert lab.packets_to_outside() == 0
    n1.sh("echo hello > /dev/udp/198.19.255.1/9")  # an address of the test range that the lab does not use
    assert lab.packets_to_outside() == 1


def test_two_clusters_share_hosts_and_two_ups_make_one_head(make_lab):
    lab = make_lab(1)
    lab.inventory(user="bob")
    lab.inventory(file="other.toml", cluster={"name": "other"})
    ups = [lab.start("up"), lab.start("up"), lab.start("up", user="bob"), lab.start("up", "-i", "other.toml")]
    for up in ups:
        output = up.communicate(timeout=300)[0]
        assert up.returncode == 0, output
    assert sum("gcs_server --" in command for command in lab["n1"].processes().values()) == 2

    lab.write("job.toml", WHERE)
    lab.write("job.toml", WHERE, user="bob")
    outputs = [
        lab.run("submit", "job.toml", *more, user=user).stdout
        for user, *more in (["ada"], ["bob"], ["ada", "-i", "other.toml"])
    ]
    assert {line for output in outputs for line in output.splitlines() if line.startswith("198.")} == {
        f"198.18.1.11:{port}" for port in (6379, 6380, 6381)
    }
    lab.run("down")
    assert (
        states(lab, user="bob") == states(lab, env={"CLUSTERCTL_INVENTORY": "other.toml"}) == {"n1": "alive"}
    )


def test_up_reconciles_and_never_under_a_job(lab):
    n1, n2, n3 = lab.hosts.values()
    lab.inventory(["n1", "n2"])
    lab.run("up")
    lab.write("job.toml", {"engine": "command", "command": "sleep 9999"})
    lab.run("submit", "job.toml", "--no-wait")
    before = daemons(n2)

    lab.inventory(
        ["n3", "n2"], file="theirs.toml", nodes={"n3": {"ip": "198.18.1.99"}}
    )  # the same name by chance
    assert "serves another cluster" in lab.run("up", "-i", "theirs.toml", code=1).stderr
    assert "left running" in lab.run("down", "-i", "theirs.toml").stderr

    lab.inventory(nodes={"n2": {"cpus": 3}})
    assert "n2 needs a restart for: num-cpus" in lab.run("up").stderr
    assert (daemons(n2), states(lab)["n3"]) == (before, "alive")

    lab.run("stop", "last")
    lab.inventory(["n1", "n2"], nodes={"n2": {"cpus": 3}})
    assert [(node["name"], node["resources"]["CPU"]) for node in lab.json("up")["nodes"]] == [
        ("n1", 2),
        ("n2", 3),
    ]
    assert n3.leftovers() == {}

    lab.inventory(["n1"])
    n2.stop_sshd()
    n2.sh("pkill -x sshd", user="root")
    assert "n2 (removed): it cannot be reached" in lab.run("down", code=1).stderr
    n2.sshd()
    assert lab.json("down")["stopped"] == ["n2 (removed)"]
    assert (n1.leftovers(), n2.leftovers()) == ({}, {})


def test_the_cluster_heals_with_no_laptop(make_lab):
    lab = make_lab(2)
    n1, n2 = lab.hosts.values()
    interrupted = lab.start("up")
    until(lambda: "Starting" in interrupted.stdout.readline())
    assert (lab.interrupt(interrupted).strip(), interrupted.returncode) == ("", 130)
    lab.run("up")
    lab.laptop.power_off()
    lab.laptop.power_on()

    live = next((n2.disk / "tmp").glob("clusterctl-*/*/state.json")).parent
    n2.sh(f"cd /tmp/clusterctl-*/{live.name} && mkdir session_2001-{{1..7}}")
    for node, mark, number in ((n2, "raylet/raylet ", "TERM"), (n1, "gcs_server --", "KILL")):
        raylet = pid_of(n2, "raylet/raylet ")
        node.sh(f"kill -{number} {pid_of(node, mark)}")  # `ray start` itself outlives a raylet's SIGTERM
        until(lambda: "raylet/raylet " in str(n2.processes()) and raylet not in n2.processes(), 120, mark)  # noqa: B023
        until(lambda: lab.run("status", code=None).returncode == 0, 120, mark)

    assert len(list(live.glob("session_2*"))) == 6  # the last five, and this one

    ray = pid_of(n1, "ray_entry")
    n1.sh(f"kill -KILL {pid_of(n1, '.supervisor')}")
    lab.run("up")
    assert pid_of(n1, "ray_entry") == ray  # adopted, so a job would have lived
    lab.run("down")
    assert (n1.leftovers(), n2.leftovers()) == ({}, {})


def test_a_node_starts_at_boot_by_cron_until_down(make_lab):
    lab = make_lab(1)
    node = lab["n1"]
    spool = "install -d -m 1730 -g $(stat -c %g /usr/bin/crontab) /home/spool"
    spool += " && mount --bind /home/spool /var/spool/cron/crontabs"
    group = node.sh("stat -c %g /usr/bin/crontab").stdout.strip()
    node.write_etc("group", (node.disk / "etc/group").read_text() + f"crontab:x:{group}:\n")
    node.sh(spool, user="root")
    node.sh("echo '0 3 * * * echo mine' | crontab -")
    lab.inventory(cluster={"start_at_boot": True})
    assert "starts at boot, by cron" in lab.run("up").stdout

    node.power_off()
    node.power_on()
    node.sh(f"{spool} && cron", user="root")
    until(lambda: "supervisor" in str(node.processes()), 60)
    until(lambda: lab.run("status", code=None).returncode == 0, 120)
    lab.run("down")
    assert node.sh("crontab -l").stdout == "0 3 * * * echo mine\n"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"ip": "198.18.1.99"}, "n1: ip 198.18.1.99 is not on this node, which has 198.18.0.11 (eth0)"),
        ({"python": "/opt/none/python"}, "n1: the runtime's Python '/opt/none/python' is not there"),
        ({"python": "/usr/bin/python3"}, "n1: the runtime lacks Ray; install ray[default]"),
        ({"activate": "source nothing"}, "n1: [runtime] activate = 'source nothing' failed"),
        ({"host": "198.18.0.77"}, "n1: it cannot be reached"),
        ({"user": "nobody"}, "n1: it refused the login"),
    ],
)
def test_a_head_that_cannot_start_is_named_with_its_cause(make_lab, changes, words):
    lab = make_lab(1)
    lab.inventory(nodes={"n1": changes})
    done = lab.run("up", "--json", code=1)
    assert words in done.stderr
    assert words in json.loads(done.stdout)["error"]
    assert lab["n1"].leftovers() == {}


def test_nodes_that_share_a_kernel_start_in_waves():
    kernels = ["a"] * 8 + ["b", "c"]
    facts = {f"n{n}": {"machine": f"{kernel} {n}", "cpus": 2} for n, kernel in enumerate(kernels)}
    nodes = SimpleNamespace(
        hosts=facts, facts=facts, inventory=SimpleNamespace(head="n0"), running="n1".__eq__
    )
    limiter = StartLimiter(nodes)
    assert limiter.later == {"n6", "n7"}
    assert [limiter.turn(name).acquire(blocking=False) for name in facts] == [True] * 4 + [False] * 4 + [
        True
    ] * 2
