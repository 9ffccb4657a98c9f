import ipaddress
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.common.config import hosts
from clusterctl.common.config.host_entry import HostEntry
from clusterctl.control.cluster.init import _node_tables
from clusterctl.control.cluster.network import candidates
from clusterctl.errors import BadInput
from tests.lab import REPO
from tests.lab.vendors import fake_runtime, nvidia

COMPLETE = dict.fromkeys(("ray", "aiohttp", "torch", "deepspeed", "transformers"), "9.0")


def read(lab, name="inventory.toml"):
    return tomllib.loads((lab.home / name).read_text())


def test_init_finds_the_fast_network_and_the_gpus_and_overwrites_nothing(lab):
    assert "overwrites nothing" in lab.run("init", "n1", code=2).stderr
    (lab.home / "inventory.toml").unlink()
    nvidia(lab["n2"], 8)
    lab.run("init", "n[1-2]", "ada@n3:22")
    inventory = read(lab)
    assert inventory["runtime"] == {"preset": "builtin"}
    assert inventory["nodes"] == {
        "n1": {"ip": lab["n1"].ip},
        "n2": {"ip": lab["n2"].ip, "gpus": 8, "gpu_memory": "80GiB"},
        "n3": {"user": "ada", "port": 22, "ip": lab["n3"].ip},
    }
    assert (lab.home / read(lab, "ppo.toml")["data"]["train"]).is_file()
    assert (lab.home / "grpo" / read(lab, "grpo/job.toml")["data"]["train"]).is_file()

    lab.write("ppo.toml", "mine")
    lab.write("hostfile", "# DeepSpeed\nn2 slots=4\n\nn3 slots=4\n")
    for node in lab.hosts.values():
        fake_runtime(node, COMPLETE, "13.0")
    lab["n3"].sh(
        "nft -f -",
        user="root",
        input="table ip w { chain i { type filter hook input priority 0; iifname ib0 reject; }; }",
    )
    assert lab.json("init", "hostfile", "-i", "two.toml")["written"] == ["two.toml"]
    inventory = read(lab, "two.toml")
    assert inventory["runtime"] == {"python": "~/env/bin/python"}
    assert inventory["nodes"]["n2"] == {
        "ip": lab["n2"].ssh_ip,
        "gpus": 4,
        "gpu_memory": "80GiB",
    }  # ib0 is cut
    assert (lab.home / "ppo.toml").read_text() == "mine"


def test_init_adds_nodes_and_keeps_what_the_file_holds(lab):
    n1, n2, n3 = lab.hosts.values()
    file = lab.home / "inventory.toml"
    before = (
        f'# ours\r\n[nodes.n1]  # the head\r\nip = "{n1.ssh_ip}"\r\n\r\n[runtime]\r\npython = "/opt/none"'
    )
    file.write_bytes(before.encode("utf-16"))
    assert "n9: its host name cannot be resolved" in lab.run("init", "n2", "n9", code=1).stderr
    assert "same machine as n1" in lab.run("init", n1.ssh_ip, code=1).stderr
    assert "describes the cluster default" in lab.run("init", "n2", "--name", "other", code=2).stderr
    assert file.read_text("utf-16") == before.replace("\r", "")

    nvidia(n3, 2)
    done = lab.run("init", "n[1-3]", "--python", "/usr/bin/python3")
    assert (
        "Added n2, n3" in done.stdout and "n2: the runtime's Python '/opt/none' is not there" in done.stderr
    )
    after = file.read_bytes().decode("utf-16")
    assert after.startswith(before) and after.count("\n") == after.count("\r\n")
    own = {"ssh_python": "/usr/bin/python3"}
    assert list(tomllib.loads(after)["nodes"].items()) == [  # on the head's network, though ib0 is faster
        ("n1", {"ip": n1.ssh_ip}),
        ("n2", own | {"ip": n2.ssh_ip}),
        ("n3", own | {"ip": n3.ssh_ip, "gpus": 2, "gpu_memory": "80GiB"}),
    ]
    assert not (lab.home / "ppo.toml").exists()

    lab.write("inventory.toml", f'[nodes.n1]\nip = "{n1.ssh_ip}"\ndata_dir = "~/scratch"\n')
    lab.run("init", "n2")
    assert read(lab, "inventory.toml")["nodes"]["n2"]["data_dir"] == "~/scratch"

    lab.write("inventory.toml", "nodes = { n1 = {} }\n")
    assert "add these by hand:\n[nodes.n2]" in lab.run("init", "n2", code=2).stderr


@given(st.lists(st.sampled_from(["a", "a.x", "a.y", "a-2", "a-3", "b"]), unique=True), st.integers(0, 6))
def test_every_added_host_gets_a_name_of_its_own(words, count):
    taken = _node_tables([HostEntry(word) for word in words[:count]], {})
    added = _node_tables([HostEntry(word) for word in words[count:]], {}, taken)
    assert [table.get("host", name) for name, table in (taken | added).items()] == words


def test_init_reads_other_tools_lists(make_lab):
    lab = make_lab(2)
    one, two = lab["n1"], lab["n2"]
    nvidia(two, 8)
    lab.write("hosts", f"{one.ssh_ip}:4\n{two.ssh_ip}:4\n")
    lab.write("hosts.ini", f"[gpu]\nfirst ansible_host={one.ssh_ip}\nn2\n[gpu:vars]\nansible_user=nobody\n")
    lab.write("ray.yaml", "provider: {type: local, head_ip: n2, worker_ips: [n1]}\nauth: {ssh_user: ada}\n")
    for file in ("hosts", "hosts.ini", "ray.yaml"):
        lab.run("init", file, "-i", f"{file}.toml", *(["--user", "ada"] if file != "ray.yaml" else []))
        assert read(lab, f"{file}.toml")["ssh"] == {"user": "ada"}
    assert read(lab, "hosts.toml")["nodes"][two.ssh_ip]["gpus"] == 4
    assert read(lab, "hosts.ini.toml")["nodes"]["first"] == {"host": one.ssh_ip, "ip": one.ip}
    assert list(read(lab, "ray.yaml.toml")["nodes"]) == ["n2", "n1"]


def test_init_writes_nothing_if_a_host_fails(make_lab):
    lab = make_lab(1)
    assert "nothing was written" in lab.run("init", "n1", "n9", "-i", "new.toml", code=1).stderr
    assert not (lab.home / "new.toml").exists()


def test_the_shipped_inventory_needs_no_ssh_and_no_network(make_lab):
    lab = make_lab(0)
    lab.laptop.sh("ip link set eth0 down", user="root")
    lab.laptop.install("ssh", "#!/bin/sh\nexit 255\n")
    lab.write("inventory.toml", (REPO / "inventory.toml").read_text())
    lab.write("job.toml", {"engine": "command", "command": "echo from $HOME"})
    verbs = " && ".join(f"{lab.runtime}/bin/clusterctl {verb}" for verb in ("up", "submit job.toml", "down"))
    assert "from /home/ada\n" in lab.laptop.sh(verbs).stdout
    # One that has exited, and waits to be reaped, has only its name in brackets.
    assert [command for command in lab.laptop.leftovers().values() if not command.startswith("[")] == []


def test_up_picks_ips_where_the_inventory_gives_none(make_lab):
    lab = make_lab(2)
    lab.inventory(nodes={"n1": {"ip": None}, "n2": {"ip": None}})
    assert f"n2: using {lab['n2'].ip} on ib0" in lab.run("up").stdout
    assert [node["ip"] for node in lab.json("up")["nodes"]] == [lab["n1"].ip, lab["n2"].ip]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["gpu[08-10]"], ["gpu08", "gpu09", "gpu10"]),
        (["r[1,3]n[1-2].lab,x", "x"], ["r1n1.lab", "r1n2.lab", "r3n1.lab", "r3n2.lab", "x"]),
    ],
)
def test_ranges(words, expected):
    assert [entry.address for entry in hosts.entries(words)] == expected


@pytest.mark.parametrize("word", ["gpu[4-1]", "gpu[a-c]", "g[1-999999999]", "no/hostfile", ""])
def test_bad_host_lists(word):
    with pytest.raises(BadInput):
        hosts.entries([word])


nic = st.tuples(st.integers(0, 3), st.integers(1, 4), st.sampled_from([0, 1000, 100000]))


@given(st.lists(st.lists(nic, max_size=3, unique_by=lambda nic: nic[0]), min_size=1, max_size=4))
def test_every_choice_gives_each_node_its_own_ip_in_one_network_and_the_fastest_comes_first(nodes):
    def interface(net, host, speed):
        return {
            "name": f"eth{net}",
            "ip": f"198.18.{net}.{host}",
            "prefix": 24,
            "speed": speed,
            "mtu": 1500,
            "up": True,
        }

    facts = {
        str(i): {"interfaces": [interface(*nic) for nic in nics], "ssh_ip": None}
        for i, nics in enumerate(nodes)
    }
    speeds = []
    for ips in candidates(facts, {}):
        assert len(set(ips.values())) == len(nodes)
        assert len({ipaddress.ip_network(f"{ip}/24", strict=False) for ip in ips.values()}) == 1
        speeds.append(
            min(next(f["speed"] for f in facts[n]["interfaces"] if f["ip"] == ip) for n, ip in ips.items())
        )
    assert speeds == sorted(speeds, reverse=True)
    usable = [
        net
        for net in range(4)
        if len({host for nics in nodes for n, host, _ in nics if n == net}) == len(nodes)
    ]
    assert len(speeds) == len(usable)
