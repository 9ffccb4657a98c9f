"""Ray's lists hold only what exists now."""

import json

import pytest

from tests.lab.machine import run, until

JOB = """
import pathlib, time, ray
ray.init()
actor = ray.remote(num_cpus=0)(type("Kept", (), {}))
kept, ended = actor.options(name="kept").remote(), actor.options(name="ended").remote()
groups = [ray.util.placement_group([{"CPU": 0.1}], name=name) for name in ("kept", "ended")]
ray.get([kept.__ray_ready__.remote(), ended.__ray_ready__.remote()])
assert all(group.wait(120) for group in groups)
ray.kill(ended)
ray.util.remove_placement_group(groups[1])
pathlib.Path("/home/ada/made").touch()
time.sleep(999)
"""
LIST = """
import json
from clusterctl.api import Cluster
with Cluster() as cluster:
    api = cluster.target().api
    print(json.dumps([[row["name"] for row in api.state(kind)] for kind in ("actors", "placement_groups")]))
"""


@pytest.mark.slow
def test_ended_actors_and_groups_are_not_listed(make_lab):
    lab = make_lab(1)
    lab["n1"].write("job.py", JOB)
    lab.run("up")
    lab.write("job.toml", {"engine": "command", "command": "python ~/job.py"})
    lab.run("submit", "job.toml", "--no-wait")
    until((lab["n1"].home / "made").exists, 180)

    def listed():
        names = json.loads(run(lab.laptop.argv(lab.control / "bin/python", "-c", LIST)).stdout)
        return [{"kept", "ended"} & set(kind) for kind in names]

    until(lambda: listed() == [{"kept"}, {"kept"}])
