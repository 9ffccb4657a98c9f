"""The laptop sends a large file once, and the nodes pass it on."""

import hashlib
import os
import time

import pytest

from tests.control.playbook.test_exec import metered, reading
from tests.lab.machine import run

MIB = 1 << 20
BLOCK = (
    "nft add table ip wall; nft add chain ip wall in '{ type filter hook input priority 0; }'; "
    "nft add rule ip wall in iifname ib0 drop"
)


@pytest.fixture(scope="module")
def lab(make_module_lab):
    return make_module_lab(4, runtime=None)


def large(lab, name, mebibytes):
    block = os.urandom(MIB)
    with lab.write(name, "").open("wb") as file:
        file.writelines(number.to_bytes(4) + block[4:] for number in range(mebibytes))
    return digest(lab.home / name)


def digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def play(lab, name, to):
    """Returns the MiB that left the laptop."""
    lab.write("book.toml", {"steps": [{"copy": name, "to": to}]})
    before = lab.laptop.sent("eth0")
    lab.run("play", "book.toml")
    return (lab.laptop.sent("eth0") - before) / MIB


def test_a_file_leaves_the_laptop_once_and_not_again_for_a_node_that_lost_it(lab):
    wanted = large(lab, "once", 20)
    assert 20 < play(lab, "once", "~/once") < 23
    assert sum(node.sent("ib0") for node in lab.hosts.values()) > 60 * MIB
    (lab["n1"].home / "once").unlink()
    assert play(lab, "once", "~/once") < 3
    assert [digest(node.home / "once") for node in lab.hosts.values()] == [wanted] * 4
    assert not any(node.leftovers() for node in lab.hosts.values())


def test_a_shared_folder_is_written_once(lab):
    wanted, before = large(lab, "shared", 20), sum(node.sent("ib0") for node in lab.hosts.values())
    assert play(lab, "shared", "/mnt/shared/file") < 23
    assert sum(node.sent("ib0") for node in lab.hosts.values()) - before < MIB
    assert digest(lab.shared / "file") == wanted


def test_a_node_whose_file_has_rotted_does_not_spread_it(lab):
    wanted = large(lab, "rot", 17)
    play(lab, "rot", "~/rot")
    (lab["n1"].home / "rot").unlink()
    for name in ("n2", "n3", "n4"):
        lab[name].sh("touch -r rot time; echo damage | dd of=rot conv=notrunc; touch -r time rot")
    assert 17 < play(lab, "rot", "~/rot") < 20
    assert digest(lab["n1"].home / "rot") == wanted


@pytest.mark.parametrize(
    ("walled", "uploads"),
    [
        ("n1", 2),
        pytest.param("n2", 2, marks=pytest.mark.slow),
        pytest.param("n1 n2 n3 n4", 4, marks=pytest.mark.slow),
    ],
)
def test_only_nodes_that_the_others_cannot_reach_cost_the_laptop_more(lab, walled, uploads):
    name = walled.replace(" ", "-")
    wanted = large(lab, name, 20)
    for node in walled.split():
        lab[node].sh(BLOCK, user="root")
    try:
        assert 20 * uploads < play(lab, name, f"~/{name}") < 22 * uploads
    finally:
        for node in walled.split():
            lab[node].sh("nft delete table ip wall", user="root")
    assert [digest(node.home / name) for node in lab.hosts.values()] == [wanted] * 4


def test_no_port_outlasts_the_step_that_opened_it(lab):
    """The nodes' sessions go on in the second step."""
    large(lab, "port", 17)
    steps = [{"copy": "port", "to": "~/port"}, {"run": "ss -Hltn > ports"}]
    lab.write("book.toml", {"steps": steps})
    before = [node.sh("ss -Hltn").stdout for node in lab.hosts.values()]
    passed = lab["n1"].sent("ib0")
    lab.run("play", "book.toml")
    assert lab["n1"].sent("ib0") - passed > 17 * MIB
    assert [(node.home / "ports").read_text() for node in lab.hosts.values()] == before


@pytest.mark.slow
def test_an_input_of_2_gib_reaches_3_nodes_with_one_upload(make_lab):
    """`-s` shows the figures. The nodes' addresses are those that `up` chose."""
    lab = make_lab(3)
    lab.inventory(nodes={name: {"ip": None} for name in lab.hosts})
    lab.run("up")
    wanted = large(lab, "model/weights", 2048)
    lab.write("data.jsonl", '{"prompt": "a"}\n')
    lab.write("reward.py", "def score(prompt, response, answer):\n    return 0\n")
    job = {"model": {"path": "model"}, "data": {"train": "data.jsonl"}}
    lab.write("job.toml", job | {"reward": {"function": "reward.py:score"}})

    def measured(name, command):
        before, began = lab.laptop.sent("eth0"), time.monotonic()
        output = run(command, timeout=900).stdout
        sent = (lab.laptop.sent("eth0") - before) / MIB
        print(f"{name}: {sent:.0f} MiB from the laptop in {time.monotonic() - began:.1f} s")
        return sent, output

    sent, output = measured("submit", metered(lab, "submit", "job.toml", "--no-wait"))
    print(f"in {reading(output)[0]:.0f} MiB of memory")
    assert sent <= 2.1 * 1024 and reading(output)[0] <= 150
    assert measured("a second submit", lab.argv("submit", "job.toml", "--no-wait"))[0] < 5
    lab.run("down", "--force")
    for node in lab.hosts.values():
        [file] = node.home.glob(".clusterctl/lab/inputs/*/model/weights")
        assert digest(file) == wanted
