"""Ray's own scheduler lays GPU jobs out on nodes that only claim to have GPUs."""

import itertools
import json
import subprocess
import sys
import tomllib
from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from ray.exceptions import RayTaskError

from clusterctl.common.config.placement import Placement
from clusterctl.trainer.workers import actors
from clusterctl.trainer.workers.gpu_shares import assign_gpus
from clusterctl.trainer.workers.slot import locate
from tests.lab import REPO

SCRIPT = """
import json, os, time
from functools import partial
import ray
from clusterctl.common.config.ppo import PpoJob
from clusterctl.errors import Error
from clusterctl.trainer.workers.actors import ActorLost
from clusterctl.trainer.workers.placement_group import Slots

class Probe:
    def __init__(self, fails):
        if fails:
            raise Error("bad luck")

    def where(self):
        ip = ray.util.get_node_ip_address()
        return [f"{ip} {gpu}" for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]

    def wait(self, seconds):
        time.sleep(seconds) if seconds else os._exit(1)

def failure(pending):
    try:
        pending()
    except (Error, ActorLost) as error:
        return f"{type(error).__name__}: {error}"

ray.init()
found = {}
for mode, layout in json.loads(os.environ["LAYOUTS"]).items():
    layout |= {"mode": mode, "device": "cuda", "cpus": 1}
    job = {"model": {"path": "m"}, "data": {"train": "t"}, "reward": {"rule": "math"}, "placement": layout}
    slots = Slots(PpoJob.model_validate(job))
    roles = ("learners", "critics", "engines")
    groups = {role: slots.start(role, Probe, getattr(slots, role)) for role in roles}
    found[mode] = {role: group.run(Probe.where) for role, group in groups.items()}
    if mode == "shared":
        found["error"] = failure(groups["learners"].construct([partial(Probe, False), partial(Probe, True)]))
        found["lost"] = failure(groups["learners"].scatter(Probe.wait, [600, 0]))
        groups["engines"].timeout = 0.5
        found["late"] = failure(groups["engines"].start(Probe.wait, seconds=600))
    ray.util.remove_placement_group(slots.group)
print("found", json.dumps(found))
"""
LAYOUTS = {
    "shared": {"learners": 3, "critics": 1, "engines": 1, "tensor_parallel": 2},
    "split": {"learners": 1, "critics": 1, "engines": 1, "tensor_parallel": 2},
}
STARTS = """
import json, os
import ray
from clusterctl.common.config.ppo import PpoJob
from clusterctl.trainer.workers.placement_group import Slots

ray.init()
found = []
for layout in json.loads(os.environ["LAYOUTS"]):
    layout |= {"device": "cuda", "cpus": 1}
    job = {"model": {"path": "m"}, "data": {"train": "t"}, "reward": {"rule": "math"}, "placement": layout}
    slots = Slots(PpoJob.model_validate(job))
    roles = (slots.learners, slots.critics, slots.engines)
    found.append([[(slot.node, *slot.gpus) for slot in role] for role in roles])
    ray.util.remove_placement_group(slots.group)
print("found", json.dumps(found))
"""


def run_script(lab, gpus, script, layouts):
    lab.inventory(nodes={name: {"gpus": gpus, "cpus": gpus} for name in lab.hosts})
    lab.write("job/slots.py", script)
    variables = {"LAYOUTS": json.dumps(layouts)}
    job = {"engine": "command", "command": "python slots.py", "working_dir": ".", "env": variables}
    lab.write("job/job.toml", job | {"needs": {"workers": len(lab.hosts), "gpus": gpus}})
    lab.run("up")
    log = (lab.run_dir(lab.json("submit", "job/job.toml")["id"]) / "log.txt").read_text()
    return json.loads(log.partition("found ")[2].splitlines()[0])


@pytest.fixture(scope="module")
def found(make_module_lab):
    return run_script(make_module_lab(2), 2, SCRIPT, LAYOUTS)


@pytest.mark.slow
@pytest.mark.alone
def test_simplerls_learners_share_one_node_and_its_critics_another(make_lab):
    layout = tomllib.loads((REPO / "examples/simplerl-7b.toml").read_text())["placement"]
    starts = run_script(make_lab(4), 8, STARTS, [layout] * 10)
    assert [[len({node for node, _ in role}) for role in start] for start in starts] == [[1, 1, 2]] * 10
    assert [len({tuple(slot) for role in start for slot in role}) for start in starts] == [32] * 10


def test_locating_a_bundle_does_not_import_torch():
    code = f"import sys, {locate.__module__}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "False\n"


def test_the_driver_does_not_import_the_code_of_models():
    code = "import sys, clusterctl.trainer.loop; print('transformers.modeling_utils' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120) == "False\n"


def held(nodes):
    """A slot for each bundle, from the widths of the bundles on each node."""
    slots = []
    for node, widths in enumerate(nodes):
        gpus = map(str, itertools.count(7))
        for width in widths:
            own = tuple(itertools.islice(gpus, width))
            slots.append(actors.Slot(len(slots), "one hostname", "one address", own, node_id=str(node)))
    return slots


@st.composite
def jobs(draw):
    """A layout, and its bundles on uneven nodes in any order."""
    mode, width = draw(st.sampled_from(["shared", "split"])), draw(st.integers(1, 3))
    engines, critics = draw(st.integers(1, 3)), draw(st.integers(0, 5))
    learners = draw(st.integers(0, 5)) + (engines * width if mode == "shared" else 1)
    layout = Placement(
        mode=mode, learners=learners, critics=critics, engines=engines, tensor_parallel=width, cpus=1
    )
    nodes = [[], [], [], []]
    for bundle in layout.bundles():
        nodes[draw(st.integers(0, 3))].append(bundle["GPU"])
    return layout, draw(st.permutations(held(nodes)))


def fewest_nodes(layout, slots):
    """For the learners, the critics and the engines, by trying every way."""
    sizes = [sum(len(slot.gpus) for slot in slots if slot.node_id == node) for node in "0123"]

    def ways(count):
        every = itertools.product(*(range(min(size, count) + 1) for size in sizes))
        return [way for way in every if sum(way) == count]

    spans = []
    for engines, critics in itertools.product(ways(layout.engines), ways(layout.critics)):
        rest = [size - count for size, count in zip(sizes, critics, strict=True)]
        free = [left - count * layout.tensor_parallel for left, count in zip(rest, engines, strict=True)]
        if min(free) >= 0:
            learners = rest if layout.mode == "shared" else free
            spans.append([sum(map(bool, role)) for role in (learners, critics, engines)])
    return min(spans)


@given(jobs())
@example((Placement(learners=10, critics=8, engines=10), held([[1] * 8, [1] * 5, [1] * 5])))
@example((Placement(mode="split", learners=2, engines=1, tensor_parallel=2), held([[2, 1], [1]])))
@example((Placement(mode="split", learners=4, engines=2, tensor_parallel=2), held([[2, 1, 1], [2, 1, 1]])))
def test_each_role_lies_on_as_few_nodes_as_it_can(job):
    layout, slots = job
    roles = learners, critics, engines = assign_gpus(slots, layout)
    assert [len(role) for role in roles] == [layout.learners, layout.critics, layout.engines]
    assert {len(slot.gpus) for slot in learners + critics} == {1}
    assert {len(slot.gpus) for slot in engines} == {layout.tensor_parallel}

    def gpus(role):
        return sorted((slot.node_id, gpu) for slot in role for gpu in slot.gpus)

    if layout.mode == "shared":
        assert gpus(learners + critics) == gpus(slots)
        assert len(set(gpus(engines)) & set(gpus(learners))) == layout.engines * layout.tensor_parallel
    else:
        assert gpus(learners + critics + engines) == gpus(slots)
    homes = {slot.bundle: slot.node_id for slot in slots}
    assert all(homes[slot.bundle] == slot.node_id for role in roles for slot in role)
    neighbours = [len(list(itertools.groupby(slot.node_id for slot in role))) for role in roles]
    assert neighbours == fewest_nodes(layout, slots)


def test_an_engine_gets_neighbouring_gpus():
    layout = Placement(learners=4, engines=2, tensor_parallel=2)
    [slot] = held([[1]])
    slots = [replace(slot, gpus=("10", "8")), replace(slot, gpus=("9", "11"))]
    assert [engine.gpus for engine in assign_gpus(slots, layout)[2]] == [("8", "9"), ("10", "11")]


@pytest.mark.slow
def test_in_shared_mode_an_engine_has_the_gpus_of_the_first_learners(found):
    learners, critics, [engine] = found["shared"].values()
    assert len({gpu for [gpu] in learners + critics}) == 4
    assert engine == learners[0] + learners[1]
    assert len({gpu.split()[0] for gpu in engine}) == 1


@pytest.mark.slow
def test_in_split_mode_no_gpu_is_shared(found):
    [[learner]], [[critic]], [engine] = found["split"].values()
    assert len({learner, critic, *engine}) == 4
    assert len({gpu.split()[0] for gpu in engine}) == 1


@pytest.mark.slow
def test_a_failure_names_the_worker_and_does_not_wait_for_the_others(found):
    assert found["error"].startswith("Error: learners 1 on n") and found["error"].endswith("bad luck")
    assert found["lost"].startswith("ActorLost: learners 1 on n") and "was lost" in found["lost"]
    assert "did not finish `wait` within train.timeout = 0.5 s" in found["late"]


@pytest.mark.parametrize(
    ("text", "kind"),
    [("GPU driver error: out of memory", actors.OutOfMemory), ("connection reset", actors.ActorLost)],
)
def test_a_lack_of_memory_is_not_worth_another_try(text, kind):
    error = RayTaskError("update", "a traceback", RuntimeError(text), proctitle="worker", pid=1, ip="ip")
    assert type(actors._explain(error, "learner", "learner 0")) is kind
