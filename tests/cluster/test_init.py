import ipaddress
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.cluster.network import candidates
from clusterctl.config import hosts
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
    assert [command for command in lab.laptop.processes().values() if not command.startswith("[")] == []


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
    assert list(hosts.parse(words)) == expected


@pytest.mark.parametrize("word", ["gpu[4-1]", "gpu[a-c]", "g[1-999999999]", "no/hostfile", ""])
def test_bad_host_lists(word):
    with pytest.raises(BadInput):
        hosts.parse([word])


card = st.tuples(st.integers(0, 3), st.integers(1, 4), st.sampled_from([0, 1000, 100000]))


@given(st.lists(st.lists(card, max_size=3, unique_by=lambda card: card[0]), min_size=1, max_size=4))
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
        str(i): {"interfaces": [interface(*card) for card in cards], "ssh_ip": None}
        for i, cards in enumerate(nodes)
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
        if len({host for cards in nodes for n, host, _ in cards if n == net}) == len(nodes)
    ]
    assert len(speeds) == len(usable)
