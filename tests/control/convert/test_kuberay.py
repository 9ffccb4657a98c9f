"""`export kuberay`. KUBERAY_CRDS names the folder of KubeRay's CRDs, which are not part of this project."""

import base64
import json
import os
import re
import subprocess
from pathlib import Path

import jsonschema
import pytest
import tomlkit
import yaml

from tests.lab.lab import CONTROL, REPO

NASTY = "$(id) `id` $HOME 'a' \"b\" ü"
NODES = {
    "Head": {"cpus": 4, "resources": {"driver": 1}, "object_store_memory": "1GiB"},
    "a": {"cpus": 8, "gpus": [0, 1], "labels": {"rack": "y"}},
    "npu": {"cpus": 8, "npus": 8},
    "b": {"cpus": 8, "gpus": 2, "labels": {"rack": "y"}},
}
INVENTORY = {
    "cluster": {"name": "7_Lab", "storage": "/shared"},
    "env": {"A": "$(B)", "N": "1e3"},
    "nodes": NODES,
}
JOB = {"name": "My_Job", "engine": "command", "command": "true", "secrets": ["HF_TOKEN"]}


def export(folder, *arguments, code=0):
    command = [CONTROL / "bin/clusterctl", "export", "kuberay", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == code, done.stderr
    return done.stderr if code else done.stdout


def written(folder, inventory=INVENTORY, job=JOB):
    (folder / "inventory.toml").write_text(tomlkit.dumps(inventory))
    (folder / "job.toml").write_text(tomlkit.dumps(job))
    return folder


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    mixed = export(written(tmp_path_factory.mktemp("mixed")), "job.toml", "--image", "org/image:1")
    return {"mixed": mixed, "example": export(REPO / "examples/kuberay", "job.toml")}


def strict(schema):
    """As `kubectl apply` reads a CRD's schema: a field that it does not name is an error."""
    if isinstance(schema, dict):
        schema = {key: strict(value) for key, value in schema.items()}
        if schema.get("type") == "object" and "properties" in schema:
            schema.setdefault("additionalProperties", False)
    return schema


@pytest.mark.long
def test_the_manifests_validate_against_kuberays_own_schema(texts):
    if not (folder := os.environ.get("KUBERAY_CRDS")):
        pytest.skip("set KUBERAY_CRDS to ray-operator/config/crd/bases of a KubeRay checkout")
    for kind in ("RayCluster", "RayJob"):
        crd = yaml.load(Path(folder, f"ray.io_{kind.lower()}s.yaml").read_text(), yaml.CSafeLoader)
        [schema] = [v["schema"]["openAPIV3Schema"] for v in crd["spec"]["versions"] if v["name"] == "v1"]
        validator = jsonschema.Draft4Validator(strict(schema))
        for text in texts.values():
            [manifest] = [found for found in yaml.safe_load_all(text) if found["kind"] == kind]
            validator.validate(manifest)
            assert not validator.is_valid(manifest | {"spec": manifest["spec"] | {"misspelt": 1}})


def test_nodes_become_groups_of_pods(texts, tmp_path):
    cluster, *files, job = manifests = list(yaml.safe_load_all(texts["mixed"]))
    assert (
        manifests
        == json.loads(export(written(tmp_path), "job.toml", "--image", "org/image:1", "--json"))["items"]
    )
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{,45}[a-z0-9]", each["metadata"]["name"]) for each in manifests)
    assert job["spec"]["clusterSelector"] == {"ray.io/cluster": cluster["metadata"]["name"]}
    [volume] = job["spec"]["submitterPodTemplate"]["spec"]["volumes"]
    assert volume["projected"]["sources"] == [
        {"configMap": {"name": one["metadata"]["name"]}} for one in files
    ]
    assert max(len(json.dumps(each)) for each in manifests) < 256 << 10  # what `kubectl apply` takes
    assert cluster["spec"]["headGroupSpec"]["template"]["spec"]["securityContext"]["fsGroup"] == 1000
    gpus, npus = cluster["spec"]["workerGroupSpecs"]
    [container] = gpus["template"]["spec"]["containers"]
    assert (gpus["replicas"], gpus["labels"]) == (2, {"rack": "y"})
    assert container["resources"] == {
        "requests": {"cpu": 8, "nvidia.com/gpu": 2},
        "limits": {"nvidia.com/gpu": 2},
    }
    assert container["env"][0] == {"name": "A", "value": "$$(B)"}
    assert container["env"][2]["valueFrom"] == {"secretKeyRef": {"name": "x7-lab-secrets", "key": "HF_TOKEN"}}
    assert npus["rayStartParams"] == {"num-cpus": "8", "num-gpus": "0", "resources": "'{\"NPU\": 8}'"}
    assert "rack: 'y'" in texts["mixed"] and "value: '1e3'" in texts["mixed"]


@pytest.mark.long
def test_what_kubernetes_cannot_take_is_refused(tmp_path):
    assert "pods need an image" in export(written(tmp_path), code=2)
    assert "add cpus to nodes.a" in export(written(tmp_path, {"nodes": {"a": {}}}), "--image", "i", code=2)
    assert "job.toml" in export(
        written(tmp_path), "job.toml", "--image", "i", "--set", "needs.gpus=3", code=2
    )
    (tmp_path / "large").write_bytes(os.urandom(4 << 20))
    assert "ConfigMap" in export(tmp_path, "job.toml", "--image", "i", "--set", "working_dir=.", code=2)


def test_the_submitters_command_runs_the_job_on_real_ray(make_lab):
    """The test plays KubeRay: it mounts the ConfigMaps, and starts the pod's command with its variables."""
    lab = make_lab(1)
    node = lab["n1"]
    lab.run("up")
    lab.write("job.toml", {"engine": "command", "command": 'echo "$TEXT"', "env": {"TEXT": NASTY}})
    _, settings, *parts, job = yaml.safe_load_all(
        lab.run("export", "kuberay", "job.toml", "--image", "i").stdout
    )
    node.write("map/runtime-env.yaml", settings["data"]["runtime-env.yaml"])
    for name, data in (item for part in parts for item in part["binaryData"].items()):
        node.write(f"map/{name}", base64.b64decode(data))
    [container] = job["spec"]["submitterPodTemplate"]["spec"]["containers"]
    node.sh(f"ln -s /home/ada/map {container['volumeMounts'][0]['mountPath']}", user="root")
    env = {
        "RAY_DASHBOARD_ADDRESS": "127.0.0.1:8265",
        "PATH": f"{lab.runtime}/bin:/usr/bin",
        "RAY_AUTH_MODE": "token",
    }
    env["RAY_AUTH_TOKEN"] = (node.home / ".clusterctl/lab/token").read_text()
    done = subprocess.run(
        node.argv(*container["command"], env=env), capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert [(run["id"], run["status"]) for run in lab.json("jobs")["jobs"]] == [
        (job["spec"]["jobId"], "SUCCEEDED")
    ]
    assert (lab.run_dir(job["spec"]["jobId"]) / "log.txt").read_text() == NASTY + "\n"
