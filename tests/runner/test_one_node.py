"""A command on one node listens on loopback alone. tests/trainer has the same for the built-in trainer."""

import pytest

from clusterctl.runner.launch import one_node
from tests.control.runs import kit
from tests.lab.machine import until
from tests.runner import ports

RANK = """import os, pathlib, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(1))
print("ranks", total.item(), flush=True)
while not pathlib.Path("/mnt/shared/seen").exists():
    time.sleep(0.1)
"""
TORCHRUN = "python -m torch.distributed.run --nproc-per-node 2"


@pytest.fixture(scope="module")
def lab(make_module_lab):
    lab = make_module_lab(1)
    lab.run("up")
    lab.write("src/rank.py", RANK)
    return lab


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        ("python rank.py", {"per_worker": True, "needs": {"workers": 2}}),
        pytest.param(f"{TORCHRUN} --standalone rank.py", {"needs": {"cpus": 2}}, marks=pytest.mark.slow),
    ],
    ids=["per_worker", "torchrun"],
)
def test_ranks_on_one_node_open_no_port_to_the_lab(lab, command, keys):
    (lab.shared / "seen").unlink(missing_ok=True)
    run = kit.submit(lab, command, "--no-wait", working_dir="src", **keys)["id"]
    kit.await_log(lab, run, "ranks 2")
    addresses = ports.listening(lab["n1"])
    kit.open_gate(lab, "seen")
    assert len(addresses) >= 3 and set(addresses) == {"127.0.0.1"}  # the store, and Gloo in each rank
    until(lambda: kit.listed(lab)[run]["status"] == "SUCCEEDED", 120, "the end of the run")


@pytest.mark.parametrize(
    ("bundles", "cards", "is_confined"),
    [
        ([{"CPU": 4}], "", True),
        ([{"GPU": 1}, {"GPU": 1}], "0,1", True),
        ([{"GPU": 1}, {"GPU": 1}], "0", False),
        ([{"GPU": 2}], "", False),
        ([{"CPU": 1}, {"CPU": 1}], "", False),
        ([], "", True),
    ],
)
def test_a_command_that_may_use_other_nodes_keeps_the_labs_interface(bundles, cards, is_confined):
    spec = {"job": {"engine": "command", "env": {"NCCL_SOCKET_IFNAME": "ib0"}}, "bundles": bundles}
    found = one_node.head_variables(spec, {"CUDA_VISIBLE_DEVICES": cards})
    assert found.get("GLOO_SOCKET_IFNAME") == ("lo" if is_confined else None)
    assert "NCCL_SOCKET_IFNAME" not in found
