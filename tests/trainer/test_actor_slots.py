"""Ray's own scheduler lays GPU jobs out on nodes that only claim to have GPUs."""

import json

import pytest
from ray.exceptions import RayTaskError

from clusterctl.errors import Error
from clusterctl.trainer import actors

SCRIPT = """
import json, os, time
import ray
from clusterctl.config.ppo import PpoJob
from clusterctl.errors import Error
from clusterctl.trainer.actors import Lost, Site

class Probe:
    def __init__(self, fails):
        if fails:
            raise Error("bad luck")

    def where(self):
        ip = ray.util.get_node_ip_address()
        return [f"{ip} {gpu}" for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]

    def wait(self, seconds):
        time.sleep(seconds) if seconds else os._exit(1)

def failure(group, *call, each):
    try:
        group.call(*call, each=each)
    except (Error, Lost) as error:
        return f"{type(error).__name__}: {error}"

ray.init()
found = {}
for mode, layout in json.loads(os.environ["LAYOUTS"]).items():
    layout |= {"mode": mode, "device": "cuda", "cpus": 1}
    job = {"model": {"path": "m"}, "data": {"train": "t"}, "reward": {"rule": "math"}, "placement": layout}
    site = Site(PpoJob.model_validate(job), lambda: None)
    roles = ("learners", "critics", "engines")
    groups = {role: site.start(role, Probe, getattr(site, role)) for role in roles}
    found[mode] = {role: group.call("where") for role, group in groups.items()}
    if mode == "shared":
        found["error"] = failure(groups["learners"], "construct", each=[(False,), (True,)])
        found["lost"] = failure(groups["learners"], "wait", each=[600, 0])
        groups["engines"].timeout = 0.5
        found["late"] = failure(groups["engines"], "wait", each=[600])
    ray.util.remove_placement_group(site.group)
print("found", json.dumps(found))
"""
LAYOUTS = {
    "shared": {"learners": 3, "critics": 1, "engines": 1, "tensor_parallel": 2},
    "split": {"learners": 1, "critics": 1, "engines": 1, "tensor_parallel": 2},
}


@pytest.fixture(scope="module")
def found(make_module_lab):
    lab = make_module_lab(2)
    lab.inventory(nodes={name: {"gpus": 2} for name in lab.hosts})
    lab.write("job/slots.py", SCRIPT)
    variables = {"LAYOUTS": json.dumps(LAYOUTS)}
    job = {"engine": "command", "command": "python slots.py", "working_dir": ".", "env": variables}
    lab.write("job/job.toml", job)
    lab.run("up")
    log = (lab.run_dir(lab.json("submit", "job/job.toml")["id"]) / "log.txt").read_text()
    return json.loads(log.partition("found ")[2].splitlines()[0])


def test_in_shared_mode_an_engine_has_the_gpus_of_the_first_learners(found):
    learners, critics, [engine] = found["shared"].values()
    assert len({gpu for [gpu] in learners + critics}) == 4
    assert engine == learners[0] + learners[1]
    assert len({gpu.split()[0] for gpu in engine}) == 1


def test_in_split_mode_no_gpu_is_shared(found):
    [[learner]], [[critic]], [engine] = found["split"].values()
    assert len({learner, critic, *engine}) == 4
    assert len({gpu.split()[0] for gpu in engine}) == 1


def test_a_failure_names_the_worker_and_does_not_wait_for_the_others(found):
    assert found["error"].startswith("Error: learners 1 on n") and found["error"].endswith("bad luck")
    assert found["lost"].startswith("Lost: learners 1 on n") and "was lost" in found["lost"]
    assert "did not finish `wait` within train.timeout = 0.5 s" in found["late"]


@pytest.mark.parametrize(
    ("text", "kind"), [("GPU driver error: out of memory", Error), ("connection reset", actors.Lost)]
)
def test_a_lack_of_memory_is_not_worth_another_try(text, kind):
    error = RayTaskError("update", "a traceback", RuntimeError(text), proctitle="worker", pid=1, ip="ip")
    assert type(actors._explain(error, "learner 0")) is kind
