"""Exports an inventory and a job as KubeRay manifests."""

import base64
import hashlib
import io
import json
import re
import shlex
import zipfile
from dataclasses import replace
from typing import Any

import yaml

from clusterctl.common.config.inventory import Inventory, Node
from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.spec import RunSpec
from clusterctl.control import console
from clusterctl.control.cluster.spec import count
from clusterctl.control.jobs.load import LoadedJob
from clusterctl.control.plan import capacity, planner, render
from clusterctl.control.submit import submit
from clusterctl.errors import BadInput
from clusterctl.node.runs import ray_packages

Manifest = dict[str, Any]

RAY_VERSION = "2.55.0"  # the oldest that we support; KubeRay only asks which features it may use
PACKAGE_BYTES = 4 << 20  # ConfigMaps are kept in etcd, which is not meant for more
PART_BYTES = 180 << 10  # in base64, for `kubectl apply`, which copies an object into an annotation of 256 KiB
FS_GROUP = 1000  # Kubernetes gives the volume to this group, and adds it to the pod's user, whoever that is
NAME_LENGTH = 47  # KubeRay's limit for a RayJob
_FILES = "/mnt/job"


def export(inventory: Inventory, image: str | None, loaded: LoadedJob | None) -> list[Manifest]:
    """Returns the KubeRay manifests for an inventory and, if a job is given, for running that job.

    The same inputs give the same manifests, so applying them twice starts only one run.
    """
    image = image or inventory.runtime.image
    if not image:
        raise BadInput(f"{inventory.path}: pods need an image; set [runtime] image, or give --image")

    cluster = ray_cluster(inventory, image, loaded.job.secrets if loaded else [])
    if not loaded:
        return [cluster]

    plan = planner.for_job(loaded, replace(capacity.declared(inventory), has_names=False))
    if not plan.fits or not plan.launch:
        raise BadInput(f"{loaded.place}: {render.refusal(plan)}")
    for warning in plan.warnings:
        console.warn(warning)
    if not inventory.cluster.storage:
        console.warn("with no cluster.storage, the results are lost with the head's pod")

    digest = hashlib.sha256(loaded.package + plan.launch.job.model_dump_json().encode()).hexdigest()
    run_id = f"{name_of(loaded.job.name, NAME_LENGTH - 7)}-{digest[:6]}"
    run_spec = submit.run_spec(loaded, plan.launch, run_id, inventory.runs_dir, inventory.cluster.name)
    run_spec["readers"] = inventory.cluster.run_readers

    package = io.BytesIO(loaded.package)
    # Ray has one working folder for each distinct package, so the run's id makes this package unique.
    with zipfile.ZipFile(package, "a") as archive:
        archive.comment = run_id.encode()
    return [cluster, *ray_job(inventory, image, run_spec, package.getvalue())]


def as_yaml(manifests: list[Manifest]) -> str:
    """Returns Kubernetes manifests as one YAML stream, for `kubectl apply`."""

    class Dumper(yaml.SafeDumper):
        def represent_str(self, text: str) -> yaml.ScalarNode:
            """Quotes words such as y and 1e3, which Kubernetes would read as a boolean or a number."""
            if "\n" in text:
                style = "|"
            elif re.fullmatch(r"[A-Za-z/][\w./:-]+", text):
                style = ""
            else:
                style = "'"
            return self.represent_scalar("tag:yaml.org,2002:str", text, style)

        def ignore_aliases(self, data: object) -> bool:
            return True

    Dumper.add_representer(str, Dumper.represent_str)
    return yaml.dump_all(manifests, Dumper=Dumper, sort_keys=False, width=1 << 30)


def name_of(text: str, length: int = NAME_LENGTH) -> str:
    """Converts text into a valid Kubernetes name, which is in lower case and begins with a letter."""
    name = re.sub(r"[^a-z0-9]+", "-", text.lower())
    if not name[0].isalpha():
        name = f"x{name}"
    return name[:length].rstrip("-")


def ray_cluster(inventory: Inventory, image: str, secrets: list[str]) -> Manifest:
    """Returns the RayCluster manifest for an inventory. Identical workers share one worker group."""
    if not inventory.nodes:
        raise BadInput(f"{inventory.path}: there is no node to make a pod of; add some under [nodes]")

    groups = {name: _group(inventory, name, image, secrets) for name in inventory.nodes}
    head = groups.pop(inventory.head)
    head["rayStartParams"] |= {"dashboard-host": "0.0.0.0", "disable-usage-stats": "true"}

    workers: list[Manifest] = []
    for group in groups.values():
        if any(group.items() <= known.items() for known in workers):
            continue
        replicas = list(groups.values()).count(group)
        sizes = dict.fromkeys(["replicas", "minReplicas", "maxReplicas"], replicas)
        workers.append({"groupName": f"workers-{len(workers) + 1}", **sizes, **group})

    spec = {
        "rayVersion": RAY_VERSION,
        "authOptions": {"mode": "token"},
        "headGroupSpec": head,
        "workerGroupSpecs": workers,
    }
    return _manifest("ray.io/v1", "RayCluster", name_of(inventory.cluster.name), spec=spec)


def _group(inventory: Inventory, name: str, image: str, secrets: list[str]) -> Manifest:
    """Returns the KubeRay group spec for one node: its labels, its Ray options and its pod template."""
    node = inventory.nodes[name]
    cluster = name_of(inventory.cluster.name)
    if node.cpus is None:
        raise BadInput(f"{inventory.path}: a pod must declare its CPUs; add cpus to nodes.{name}")

    # Kubernetes reads $(NAME) in a value, and $$ as $.
    variables = {key: value.replace("$", "$$") for key, value in (inventory.env | node.env).items()}
    env: list[Manifest] = [{"name": key, "value": value} for key, value in variables.items()]
    for key in secrets:
        env.append({"name": key, "valueFrom": {"secretKeyRef": {"name": f"{cluster}-secrets", "key": key}}})

    devices = {"nvidia.com/gpu": count(node.gpus), "huawei.com/Ascend910": count(node.npus)}
    limits = {kind: number for kind, number in devices.items() if number}
    resources = {"requests": {"cpu": node.cpus} | limits, "limits": limits}
    container = {"name": "ray", "image": image, "env": env, "resources": resources}
    pod: Manifest = {"containers": [container]}

    storage = inventory.cluster.storage
    if storage:
        if not storage.startswith("/"):
            raise BadInput(f'{inventory.path}: cluster.storage is "{storage}"; a volume needs a path from /')
        container["volumeMounts"] = [{"name": "storage", "mountPath": storage}]
        pod["volumes"] = [{"name": "storage", "persistentVolumeClaim": {"claimName": f"{cluster}-storage"}}]
        pod["securityContext"] = {"fsGroup": FS_GROUP, "fsGroupChangePolicy": "OnRootMismatch"}
    return {"labels": node.labels, "rayStartParams": _start_parameters(node), "template": {"spec": pod}}


def _start_parameters(node: Node) -> dict[str, str]:
    """Returns the options of `ray start` for a node, as KubeRay's rayStartParams."""
    resources = node.resources | ({"NPU": count(node.npus)} if node.npus else {})
    options = {
        "num-cpus": node.cpus,
        "num-gpus": count(node.gpus) or 0,
        "object-store-memory": node.object_store_memory,
        # KubeRay puts the options into a shell command without quoting them.
        "resources": shlex.quote(json.dumps(resources)) if resources else None,
    }
    return {key: str(value) for key, value in options.items() if value is not None}


def ray_job(inventory: Inventory, image: str, run_spec: RunSpec, package: bytes) -> list[Manifest]:
    """Returns ConfigMaps with a job's runtime environment and files, and the RayJob that submits them.

    KubeRay's own submitter would pass that environment through a shell, so ours reads it from a file.
    """
    package = ray_packages.with_texts(package, protocol.package_texts(run_spec))
    uploaded = f"gcs://_ray_pkg_{hashlib.sha1(package).hexdigest()}.zip"  # as `ray job submit` will name it
    name = run_spec["id"]
    request = protocol.job_request(run_spec, uploaded)
    runtime_env = json.dumps(request["runtime_env"] | {"working_dir": "/tmp/job.zip"}, ensure_ascii=False)
    files = _config_maps(name, runtime_env, package)

    metadata = json.dumps(request["metadata"])
    options = ["--runtime-env", f"{_FILES}/runtime-env.yaml", "--metadata-json", metadata]
    script = [
        'export RAY_ADDRESS="http://${RAY_DASHBOARD_ADDRESS#http://}"',
        f"cat {_FILES}/job.zip.* >/tmp/job.zip",
        f"ray job status {name} >/dev/null 2>&1 ||",
        f"  ray job submit --no-wait --submission-id {name} {shlex.join(options)} -- {request['entrypoint']}",
        f"ray job logs --follow {name}",
    ]

    submitter = {"name": "submitter", "image": image, "command": ["bash", "-ec", "\n".join(script)]}
    sources = [{"configMap": {"name": one["metadata"]["name"]}} for one in files]
    pod = {
        "restartPolicy": "Never",
        "containers": [submitter | {"volumeMounts": [{"name": "job", "mountPath": _FILES}]}],
        "volumes": [{"name": "job", "projected": {"sources": sources}}],
    }
    spec = {
        "jobId": name,
        "entrypoint": request["entrypoint"],
        "clusterSelector": {"ray.io/cluster": name_of(inventory.cluster.name)},
        "submitterPodTemplate": {"spec": pod},
    }
    return [*files, _manifest("ray.io/v1", "RayJob", name, spec=spec)]


def _config_maps(name: str, runtime_env: str, package: bytes) -> list[Manifest]:
    """Returns the ConfigMaps that carry a job: one for its runtime_env, and its zipped files in parts."""
    otherwise = "export the cluster alone and use `clusterctl submit` with cluster.address"
    if len(package) > PACKAGE_BYTES:
        raise BadInput(
            f"the job's files pack to {len(package) >> 10} KiB; its ConfigMaps hold {PACKAGE_BYTES >> 10}. "
            f'Put the large ones on the storage volume and name them as "node:/path"; or {otherwise}'
        )
    size = len(json.dumps(runtime_env))
    if size > PART_BYTES:
        limit = f"a ConfigMap holds {PART_BYTES >> 10}"
        raise BadInput(
            f"the job's settings take {size >> 10} KiB, and {limit}; shorten [env], or {otherwise}"
        )

    config_maps = [_manifest("v1", "ConfigMap", name, data={"runtime-env.yaml": runtime_env})]
    for number, start in enumerate(range(0, len(package), PART_BYTES), 1):
        part = {f"job.zip.{number:02}": base64.b64encode(package[start : start + PART_BYTES]).decode()}
        config_maps.append(_manifest("v1", "ConfigMap", f"{name}-{number}", binaryData=part))
    return config_maps


def _manifest(version: str, kind: str, name: str, **body: Any) -> Manifest:
    metadata = {"name": name, "labels": {"app.kubernetes.io/managed-by": "clusterctl"}}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}
