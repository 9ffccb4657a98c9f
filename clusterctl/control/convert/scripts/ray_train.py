"""Turns a Ray Train YAML file into a `command` job. The training keys stay in the file, for the program."""

import shlex
from pathlib import Path
from typing import Any

from clusterctl.control.convert.scripts.imported import Imported
from clusterctl.control.convert.scripts.launch import address_advice, read_yaml
from clusterctl.errors import BadInput


def convert(path: Path) -> Imported:
    """Converts a Ray Train YAML file into a `command` job that asks for the same workers."""
    document = read_yaml(path)

    def table(name: str, within: dict[str, Any] = document) -> dict[str, Any]:
        if not isinstance(within.get(name) or {}, dict):
            raise BadInput(f"{path}: {name} must be a table of settings; correct it")
        return within.get(name) or {}

    scaling = table("scaling")
    if "num_workers" not in scaling:
        raise BadInput(
            f"{path}: there is no scaling.num_workers, so this is not a Ray Train job; check the path"
        )
    resources = dict(table("resources_per_worker", scaling))
    workers = scaling["num_workers"]
    on_gpus = scaling.get("use_gpu", "GPU" in resources)

    result = Imported(notes=address_advice(table("cluster").get("ray_address")))
    result.name(document.get("experiment_id", path.stem))
    result.job |= {"engine": "command", "working_dir": str(path.parent)}
    result.set("command", shlex.join(["python", "train.py", "--config", path.name]))
    result.set("needs.workers", workers[0] if isinstance(workers, list) and workers else workers)
    result.set("needs.cpus", resources.pop("CPU", 0 if on_gpus else 1))
    gpus = resources.pop("GPU", 1)
    result.set("needs.gpus", gpus if on_gpus else 0)
    result.set("needs.resources", resources or None)
    result.set("recovery.max_failures", table("fault_tolerance").get("max_failures"))

    result.notes += [
        "the YAML names no program: put yours in `command`, in place of train.py",
        f"its other keys stay in {path.name}, for that program to read",
    ]
    output = str(document.get("output_dir", "/"))
    if not output.startswith(("/", "~")) and "://" not in output:
        result.notes.append(
            "output_dir is relative, but Ray Train needs a path that all nodes share; set cluster.storage "
            "in the inventory, and write to $CLUSTERCTL_RUN_DIR"
        )
    return result
