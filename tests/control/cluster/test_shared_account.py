"""Two people who share one account, each with a copy of the inventory."""

import json

import pytest

from tests.control.cluster.test_up_and_down import daemons

GRACE, ALAN = {"env": {"CLUSTERCTL_USER": "grace"}}, {"env": {"CLUSTERCTL_USER": "alan"}}


@pytest.mark.slow
def test_an_old_inventory_drops_a_colleagues_node_only_with_force(make_lab):
    lab = make_lab(2)
    n1, n2 = lab.hosts.values()
    lab.inventory(["n1"], nodes={"n1": {"cpus": 3}})
    lab.inventory(file="alan.toml", ssh={"python": "/usr/bin/python3"})
    lab.run("up", "-i", "alan.toml", **ALAN)
    lab.run("up", "-i", "alan.toml", **GRACE)  # using a node does not make it hers
    record = json.loads((n1.home / ".clusterctl/lab/members.json").read_text())
    assert (record["format"], record["nodes"]) == (
        1,
        {"n1": {"host": "n1"}, "n2": {"host": "n2"}},
    )  # as in 0.1

    before = daemons(n1), daemons(n2)
    assert "inventory.toml lacks n2 (added by alan)" in lab.run("up", code=1, **GRACE).stderr
    assert (daemons(n1), daemons(n2)) == before

    lab.write("job.toml", {"engine": "command", "command": "sleep 9999"})
    run = lab.json("submit", "job.toml", "--no-wait", **ALAN)["id"]
    assert f"{run} (alan's)" in lab.run("down", code=1, **GRACE).stderr
    lab.run("stop", run, "--timeout", "0", **ALAN)

    lab.inventory(["n1"])
    assert "Stopped n2" in lab.run("up", "--force", **GRACE).stdout
    assert n2.leftovers() == {}


@pytest.mark.parametrize(
    ("details", "refused"),
    [({}, False), ({"n2": {"owner": "grace"}}, False), ({"n2": {"owner": "alan"}}, True)],
    ids=["recorded by 0.1", "her own", "his"],
)
def test_whose_node_it_is_counts_only_while_it_may_be_running(make_lab, details, refused):
    lab = make_lab(2)
    lab.inventory(["n1"], runtime={"python": "/opt/none"})  # so that `up` ends just after the check
    record = {"format": 1, "nodes": {"n2": {"host": "n2"}}} | ({"details": details} if details else {})
    lab["n1"].write(".clusterctl/lab/members.json", json.dumps(record))
    lab["n2"].stop_sshd()
    assert ("added by alan" in lab.run("up", code=1, **GRACE).stderr) == refused
    lab["n2"].sshd()
    assert "'/opt/none' is not there" in lab.run("up", code=1, **GRACE).stderr
