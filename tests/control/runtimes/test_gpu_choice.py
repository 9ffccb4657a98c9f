"""What nvidia-smi's answers are read as, and which GPUs are then chosen."""

import os
import subprocess
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.cli import watch
from clusterctl.common.config.inventory import Inventory
from clusterctl.control.cluster.usage import Device, NodeUsage
from clusterctl.control.jobs import load
from clusterctl.control.plan import live_capacity
from clusterctl.control.ray.ray_api import RayNode
from clusterctl.control.runtimes import gpu_choice
from clusterctl.control.submit import submit
from clusterctl.node.gpus import detection, gpu_health
from tests.control.engines import kit
from tests.lab import vendors
from tests.lab.vendors import A100, DGX_STATION, DISPLAY, GB10, H100, MIG, T4, V100, gpu_uuid, saying, smi
from tests.node.test_job_variables import worker_variables


@pytest.fixture
def detect(tmp_path, monkeypatch):
    def with_tool(script, on_bus=1):
        (tmp_path / "nvidia-smi").write_text(script)
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr(gpu_health, "on_bus", lambda: on_bus)
        return detection.detect()

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return with_tool


def inventory(**node):
    return Inventory.model_validate({"nodes": {"n": node}})


def choose(found, built=True, **node):
    return gpu_choice.choose(inventory(**node), "n", found, built)


@pytest.mark.parametrize(
    ("script", "cause", "fix"),
    [
        (saying(*vendors.MISMATCH), "version mismatch. NVML library version: 580.178", "reboot"),
        (saying(*vendors.NOT_LOADED), "couldn't communicate with the NVIDIA driver", "load the driver"),
        (saying(*vendors.NO_DEVICES), "No devices were found", "load the driver"),
        (saying(255, vendors.LOST), "device handle for GPU1", "Xid"),
        (saying(0, "0, GPU-1, 81559"), "0, GPU-1, 81559", "load the driver"),
        ("#!/no/such/loader", "cannot be run", "install"),
    ],
)
def test_a_broken_driver_is_not_a_node_without_gpus(detect, script, cause, fix):
    refusal = choose(detect(script)).refusal
    assert cause in refusal.cause and fix in refusal.fix and "nodes.n.gpus = 0" in refusal.fix


@pytest.mark.parametrize("driver", ["580.65.06", "535.104.05"])
def test_a_gpu_off_the_bus_is_named_with_a_way_to_go_on(detect, driver):
    found = detect(smi([H100] * 3, driver, faults={1: "lost"}))
    for node in ({}, {"gpus": 2}, {"gpus": [0, 2]}, {"env": {"CUDA_VISIBLE_DEVICES": gpu_uuid(1)}}):
        refusal = choose(found, **node).refusal
        assert refusal.cause == "GPU 1 is off the bus" and "reboot the node" in refusal.fix
    advised = choose(found).refusal.fix.split('"')[1]
    for node, cards in (({"env": {"CUDA_VISIBLE_DEVICES": advised}}, [0, 2]), ({"gpus": [0]}, [0])):
        choice = choose(found, **node)
        assert (choice.refusal, [card["index"] for card in choice.selected]) == (None, cards)
        assert "GPU 1 is off the bus" in choice.warnings[0].cause


def test_a_hung_tool_that_outlives_sigkill_is_not_waited_for(detect, monkeypatch):
    hung = []
    monkeypatch.setattr(gpu_health, "SECONDS", 0.2)
    monkeypatch.setattr(subprocess.Popen, "kill", lambda child: hung.append(child))
    refusal = choose(detect("#!/bin/sh\nexec sleep 999\n")).refusal
    assert hung[0].poll() is None
    hung[0].terminate()
    hung[0].communicate()
    assert "nvidia-smi did not answer" in refusal.cause


@pytest.mark.parametrize("answer", [vendors.NOT_LOADED, vendors.NO_DEVICES])
def test_the_tool_on_a_node_with_no_gpu_is_no_fault(detect, answer):
    assert choose(detect(saying(*answer), on_bus=0)) == gpu_choice.GpuChoice(None)


def test_values_that_a_driver_cannot_give(detect):
    old, unified = choose(detect(smi([V100], "470.256.02"))), choose(detect(smi([GB10])))
    assert (old.driver, old.capabilities, old.memory) == (470, (), 32 << 30)
    assert (unified.driver, unified.capabilities, unified.memory) == (580, (12.1,), None)


@pytest.mark.parametrize(
    ("present", "node", "for_ray", "chosen"),
    [
        ([H100] * 4, {}, None, [0, 1, 2, 3]),
        ([H100] * 4, {"gpus": 2}, 2, [0, 1]),
        (DGX_STATION, {}, [0, 1, 2, 4], [0, 1, 2, 4]),
        (DGX_STATION, {"gpus": 4}, [0, 1, 2, 4], [0, 1, 2, 4]),
        (DGX_STATION, {"gpus": [3]}, [3], [3]),
        ([DISPLAY], {}, None, [0]),
        ([T4, A100], {}, None, [0, 1]),
        ([MIG, A100], {"gpus": 1}, [1], [1]),
        ([MIG], {}, 0, []),
        (DGX_STATION, {"env": {"CUDA_VISIBLE_DEVICES": f"1,{gpu_uuid(4)[:12]}"}}, None, [1, 4]),
    ],
)
def test_which_gpus_are_chosen(detect, present, node, for_ray, chosen):
    choice = choose(detect(smi(present)), **node)
    assert (choice.gpus, [card["index"] for card in choice.selected], choice.refusal) == (
        for_ray,
        chosen,
        None,
    )


@pytest.mark.parametrize("node", [{"gpus": 2}, {"gpus": [1]}, {"env": {"CUDA_VISIBLE_DEVICES": "MIG-4f1b"}}])
def test_a_gpu_split_by_mig_is_refused_when_it_is_asked_for(detect, node):
    refusal = choose(detect(smi([A100, MIG])), **node).refusal
    assert "GPU 1 is split by MIG, which clusterctl does not support" in refusal.cause


@given(
    st.lists(st.sampled_from([H100, A100, MIG, V100, DISPLAY, GB10]), min_size=1, max_size=6),
    st.none() | st.integers(1, 6),
)
def test_ray_is_given_the_very_gpus_that_were_judged(present, declared):
    rows = [
        {"index": str(index), "uuid": "", "name": card.name, "memory.total": str(card.mib)}
        | {"compute_cap": card.capability, "mig.mode.current": card.mig}
        for index, card in enumerate(present)
    ]
    choice = choose({"gpus": list(map(detection._gpu, rows)), "driver": "580.65", "fault": ""}, gpus=declared)
    judged = [card["index"] for card in choice.selected]
    if choice.refusal:
        assert declared > sum(card != MIG for card in present)
    elif isinstance(choice.gpus, list) or choice.gpus == 0:
        assert (choice.gpus or []) == judged
    else:  # Ray takes any, in CUDA's order
        assert len(judged) == len(present) or len(set(present)) == 1


@pytest.mark.parametrize(
    ("declared", "count", "gib"), [(None, 5, 4), (4, 4, 80), ([0, 4], 2, 80), ([3], 1, 4)]
)
def test_a_plan_sizes_only_the_gpus_that_ray_was_given(declared, count, gib):
    read = [{"index": index, "memoryTotal": card.mib} for index, card in enumerate(DGX_STATION)]
    api = SimpleNamespace(node_summaries=lambda: [{"raylet": {"nodeId": "id"}, "gpus": read}])
    node = RayNode("id", "n", "198.18.1.1", True, True, 0, {"GPU": count}, {})
    assert round(live_capacity._gpu_memory(api, inventory(gpus=declared), [node])["id"] / 2**30) == gib


def test_the_live_view_shows_the_gpus_that_a_count_takes():
    used = NodeUsage(0, 0, 0, [Device(index, 0, 0, card.mib) for index, card in enumerate(DGX_STATION)])
    shown = watch._with_cluster_gpus(inventory(gpus=4), SimpleNamespace(name="n"), used)
    assert [gpu.index for gpu in shown.gpus] == [0, 1, 2, 4]


def test_a_plan_warns_of_amds_gpus_in_a_cluster_that_others_started():
    resources = {"CPU": 8, "GPU": 8, "accelerator_type:AMD-Instinct-MI300X-OAM": 1}
    node = RayNode("id", "n", "198.18.1.1", True, True, 0, resources, {})
    api = SimpleNamespace(nodes=lambda: [node], node_summaries=list, state=lambda _: [])
    capacity = live_capacity.live(SimpleNamespace(inventory=inventory(), live_api=api, store=None))
    assert capacity.warnings == ["n: the GPUs are AMD's, which clusterctl does not support"]


@pytest.mark.parametrize("engine", ["openrlhf", "verl"])
@pytest.mark.parametrize(("env", "expected"), [({}, "0"), ({"VLLM_USE_FLASHINFER_SAMPLER": "1"}, "1")])
def test_other_trainers_compile_no_sampler_unless_the_job_asks(tmp_path, engine, env, expected):
    made = load.make(kit.JOB | {"engine": engine, "env": env}, (), tmp_path, "job.toml", ship=False)
    launch = made.engine.prepare(made.job, kit.capacity_of(kit.inventory(8)).nodes)
    variables = worker_variables(submit.run_spec(made, launch, "run", "/runs", None), tmp_path)
    assert variables["VLLM_USE_FLASHINFER_SAMPLER"] == expected
