"""Each fault is built in the lab, and must be named with its node and a fix."""

import re
import zipfile

import pytest

from tests.lab.vendors import fake_runtime, nvidia


def findings(lab, *arguments, code=1):
    """The problems, as text by (check, node)."""
    checks = lab.json("doctor", *arguments, code=code)["checks"]
    problems = {}
    for check in checks:
        if check["level"] != "ok":
            assert check["fix"], check
            key = check["name"], check["node"]
            problems[key] = problems.get(key, "") + f"{check['level']}: {check['detail']}. {check['fix']}\n"
    return problems


def firewall(node, rule):
    table = f"table ip wall {{ chain arrive {{ type filter hook input priority 0; iifname ib0 {rule}; }}; }}"
    node.sh("nft -f -", user="root", input=table)


def test_a_healthy_lab_has_no_failure_and_a_real_all_reduce_ends(make_lab):
    lab = make_lab(2)
    lab.inventory(cluster={"storage": "/mnt/shared"})
    said = lab.run("doctor", "--collective").stdout
    assert re.search(r"gloo all-reduce over 2 ranks: [\d.]+ Gbit/s", said)
    assert re.search(r"bandwidth .* Gbit/s to n2", said)
    assert re.search(r"\nn1 +- +[\d.]+ ms", said)
    assert "n1, n2: its hostname resolves to 127.0.1.1" in said
    assert "0 failures" in said
    assert not any(lab.shared.iterdir())
    assert [node.leftovers() for node in lab.hosts.values()] == [{}, {}]


def test_an_all_reduce_that_hangs_meets_its_deadline(make_lab):
    lab = make_lab(2)
    lab.inventory(env={"GLOO_SOCKET_IFNAME": "docker0"})  # each rank then dials its own node
    assert "fail: gloo: the all-reduce" in findings(lab, "--collective", "--timeout", "5")["collective", "n1"]
    assert [node.leftovers() for node in lab.hosts.values()] == [{}, {}]


def test_addresses(make_lab):
    lab = make_lab(4)
    lab["n1"].write(".bashrc", "export https_proxy=http://ada:hunter2@198.18.0.9:3128\n")
    lab.inventory(nodes={"n3": {"ip": "198.18.1.99"}, "n4": {"ip": lab["n4"].ssh_ip}})
    found = findings(lab)
    assert "fail: ip 198.18.1.99 is not on this node" in found["ip", "n3"]
    assert "its ip is in 198.18.0.0/24 and the others' in 198.18.1.0/24" in found["network", "n4"]
    assert "https_proxy would send HTTP between the nodes to a proxy" in found["proxy", "n1"]
    assert "hunter2" not in str(found)
    assert ("proxy", "n2") not in found


def test_links(make_lab):
    lab = make_lab(4)
    n1, n2, n3, n4 = lab.hosts.values()
    firewall(n1, f"ip saddr {n2.ip} tcp dport 6379 drop")
    firewall(n3, f"ip saddr {n4.ip} tcp flags & (syn | ack) == syn drop")
    firewall(n2, "meta length > 1400 drop")  # as a switch with a smaller MTU would
    n4.sh("ip link set ib0 mtu 1450", user="root")
    found = findings(lab)
    assert f"fail: n2 cannot reach n1 at {n1.ip} on Ray's port 6379" in found["link", "n2"]
    assert f"fail: n4 cannot reach n3 at {n3.ip} on a high port" in found["link", "n4"]
    assert ("link", "n3") not in found
    assert "fail: small packets reach n2 and large ones do not" in found["bandwidth", "n1"]
    assert "its MTU is 1450 and the others' is 1500" in found["mtu", "n4"]


def test_up_refuses_a_node_behind_a_firewall_and_a_port_in_use(make_lab):
    lab = make_lab(2)
    firewall(lab["n2"], "tcp flags & (syn | ack) == syn drop")
    lab["n1"].sh("setsid -f python3 -m http.server 7000 >/dev/null 2>&1")
    lab.inventory(cluster={"port": 7000})
    assert "fail: port 7000 is in use" in findings(lab)["port", "n1"]
    error = lab.run("up", code=1).stderr
    assert "n2: n1 cannot reach n2" in error
    assert "n1: port 7000 is in use" in error
    assert lab["n2"].leftovers() == {}


def test_software_and_accelerators(make_lab):
    lab = make_lab(4)
    n1, n2, n3, n4 = lab.hosts.values()
    versions = {"ray": "2.61.0", "aiohttp": "3", "torch": "2.13.0", "deepspeed": "0.20.3", "vllm": "0.35.0"}
    fake_runtime(n1, versions, cuda="13.0")
    fake_runtime(n2, versions | {"ray": "2.60.0", "vllm": "0.29.0"}, cuda="13.0")
    fake_runtime(n3, versions, cuda=None)
    fake_runtime(n4, versions, cuda="13.0")
    theirs = n1.sh(
        "setsid -f sleep 999 >/dev/null 2>&1; sleep 0.2; pgrep -nx sleep", user="bob"
    ).stdout.strip()
    nvidia(n1, 4, driver="580.65", users={1: theirs})
    nvidia(n2, 2, driver="535.104")
    nvidia(n3, 1, driver="580.65")
    n4.install("npu-smi", "#!/bin/sh\necho '  Total Count : 4'\n")
    ahead = (
        "import time; real = time.time; time.time = lambda: real() + 90"  # namespaces share the wall clock
    )
    n4.install("python3", f'#!/bin/sh\nexec /usr/bin/python3 "$1" "$2" "{ahead}; $3"\n')
    nodes = {
        "n2": {"gpus": 8, "gpu_memory": "141GiB"},
        "n3": {"env": {"CXX": "no-such-c++"}},
        "n4": {"npus": 8},
    }
    lab.inventory(runtime={"python": "~/env/bin/python"}, nodes=nodes)
    found = findings(lab)
    assert "fail: its ray is 2.60.0 and n1's is 2.61.0" in found["runtime", "n2"]
    assert "fail: its vllm is 0.29.0 and n1's is 0.35.0" in found["packages", "n2"]
    assert "needs driver 580 or later, and the node has 535" in found["driver", "n2"]
    assert "its torch is a CPU build" in found["driver", "n3"]
    assert ("driver", "n1") not in found
    assert "no C++ compiler" in found["compiler", "n3"]
    assert "its clock is 90 s ahead of n1's" in found["clock", "n4"]
    assert "gpus = 8 is declared, but 2 were found" in found["gpus", "n2"]
    assert "a GPU has 80 GiB" in found["gpu memory", "n2"]
    assert "npus = 8 is declared, but 4 were found" in found["npus", "n4"]
    assert "GPU 1 is used by bob" in found["gpus in use", "n1"]
    assert "gpus = [0, 2, 3]" in found["gpus in use", "n1"]


def test_hosts_and_storage(lab):
    n1, n2, n3 = lab.hosts.values()
    n1.sh(
        "mount -o remount,size=64m /dev/shm && mkdir /mnt/small && mount -t tmpfs -o size=9m x /mnt/small",
        user="root",
    )
    n1.sh(
        "echo 'MemAvailable: 900000 kB' > /run/meminfo && mount --bind /run/meminfo /proc/meminfo",
        user="root",
    )
    n2.write(".bashrc", "ulimit -n 1024 -l 64\n")
    n2.sh(
        "mount -t tmpfs x /mnt/shared && mount -t tmpfs x /sys/class && mkdir -p "
        "/sys/class/infiniband/mlx5_0",
        user="root",
    )
    n3.sh(
        "mount -t tmpfs -o mode=755 x /mnt/shared && mkdir -p /run/systemd/seats /run/systemd/logind.conf.d"
        " && printf '[Login]\\nKillUserProcesses=yes\\n' > /run/systemd/logind.conf.d/site.conf",
        user="root",
    )
    lab.inventory(cluster={"storage": "/mnt/shared"}, nodes={"n1": {"data_dir": "/mnt/small/ada"}})
    found = findings(lab)
    assert (
        "fail: /dev/shm has 64 MiB free, and Ray's object store wants 200 MiB" in found["shared memory", "n1"]
    )
    assert "fail: /mnt/small/ada has 9 MiB free" in found["disk", "n1"]
    assert "only 879 MiB of memory is free" in found["memory", "n1"]
    assert "may open 1024 files" in found["open files", "n2"]
    assert "NCCL over RDMA" in found["locked memory", "n2"]
    assert "KillUserProcesses" in found["logout", "n3"]
    assert "RemoveIPC" in found["logout", "n3"]
    assert "fail: its /mnt/shared is not the same folder as n1's" in found["storage", "n2"]
    assert "fail: cannot write in /mnt/shared: Permission denied" in found["storage", "n3"]


def test_a_running_cluster_passes_and_its_bundle_holds_no_secret(make_lab):
    lab = make_lab(1)
    lab.inventory(env={"WANDB_API_KEY": "from-the-inventory"})
    lab["n1"].write(".bashrc", "ulimit -n 4096\n")
    assert "warning: n1: a process may open 4096 files" in lab.run("up").stderr  # and it started all the same
    lab.write(
        "job.toml", {"engine": "command", "command": "env", "env": {"A": "from-the-job"}, "secrets": ["S"]}
    )
    lab.run("submit", "job.toml", env={"S": "from-the-laptop"})
    lab.run("doctor", "--bundle", "bug.zip")
    with zipfile.ZipFile(lab.home / "bug.zip") as bundle:
        assert {"findings.json", "nodes.json", "logs/n1/raylet.out"} <= set(bundle.namelist())
        text = b"".join(map(bundle.read, bundle.namelist())).decode()
    assert '"WANDB_API_KEY"' in text
    assert "from-the-" not in text
    assert (lab["n1"].home / ".clusterctl/lab/token").read_text() not in text


@pytest.mark.slow
def test_sixty_four_hosts(make_lab):
    lab = make_lab(64)
    report = lab.json("doctor", code=None)
    assert [check for check in report["checks"] if check["level"] == "fail"] == []
    assert sum(map(len, report["links"].values())) == 64 * 63
