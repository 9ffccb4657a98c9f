"""Makes an evaluation of a training job's file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clusterctl.common.config import sources
from clusterctl.common.config.load import override
from clusterctl.control.jobs import inputs, load
from clusterctl.control.submit import submit
from clusterctl.errors import BadInput

# What the built-in trainer takes of a job for OpenRLHF or verl.
PORTABLE = ("format", "name", "working_dir", "env", "secrets", "pip", "model", "data", "reward", "rollout")


def read(path: Path, model: str | None, settings: Sequence[str], inputs_dir: str | None) -> load.LoadedJob:
    """The run is named NAME-eval, so that the job's name still means the run that trained."""
    document = submit.read_document(path)
    if document.get("engine") in ("openrlhf", "verl"):
        width = isinstance(layout := document.get("placement"), dict) and layout.get("tensor_parallel")
        document = {key: document[key] for key in PORTABLE if key in document}
        document |= {"placement": {"tensor_parallel": width}} if width else {}
    if isinstance(name := document.get("name", "job"), str) and document.get("task") != "eval":
        document["name"] = f"{name[:35]}-eval"
    for setting in settings:
        override(document, setting)
    if "data" not in document:
        raise BadInput(
            f"{path}: `eval` needs a job with data.eval; to score another job's model, "
            "name such a job and add --model run:ID"
        )
    if document.get("task") == "sft":  # its rows are sampled from, and the keys of its loss mean nothing
        document.pop("checkpoint", None)
        if isinstance(data := document["data"], dict):
            data.pop("max_tokens", None)
    if model is not None:
        document["model"] = {"path": from_here(model)}  # the file's other keys are of another model
        for setting in (one for one in settings if one.startswith("model.quantization")):
            override(document, setting)
    loaded = load.make(document | {"task": "eval"}, (), path.parent, str(path), inputs_dir, file=path)
    return replace(loaded, settings=[*settings, *([f"model.path={model}"] if model else [])])


def from_here(model: str) -> str:
    """A folder on the command line counts from the current one, and not from the job's."""
    return str(sources.user_path(model).absolute()) if inputs.local(model, Path()) else model
