"""A run's models as the input of other runs.

A job reads a snapshot, which the source run's resumes and pruning leave alone. It goes when that run does.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path
from typing import TypedDict

from .. import Refusal
from ..files import copier
from ..files import file_io as files
from . import progress

SNAPSHOTS = ".run-models"  # has a folder for each source run, and in that one for each of its models
FINAL = "model"
BEST = "checkpoints/best"
SCORE = "score.json"
ADAPTER = "adapter"
NF4_BASE = "nf4/base.safetensors"  # in a model's folder: the matrices of 4 bits that a run trained on
SETTINGS = ("config.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")


class SavedModel(TypedDict):
    folder: str  # below the run folder
    step: int | None
    score: float | None  # of a best checkpoint
    files: dict[str, list[int]]  # each one's size and modification time


def saved(path: str) -> list[SavedModel]:
    """Returns the models in a run folder that transformers can load."""
    run = Path(path).expanduser()
    last = progress.latest(str(run.parent), [run.name])[run.name].get("step")
    scores = {
        name: found for name, found in files.documents(str(run / BEST), SCORE).items() if "." not in name
    }
    places = [(f"{BEST}/{name}", found.get("step"), found.get("score")) for name, found in scores.items()]
    models = [
        SavedModel(folder=folder, step=step, score=score, files=_files(run / folder))
        for folder, step, score in [*places, (FINAL, last, None)]
    ]
    return [model for model in models if "config.json" in model["files"]]


def adapter_of(model: Path) -> Path | None:
    """Returns the folder of a model's LoRA adapter. It lies in the model's, or beside a run's final one."""
    places = [model / ADAPTER]
    if model.name == FINAL and (model.parent / "job.json").exists():
        places.append(model.parent / ADAPTER)
    return next((place for place in places if (place / "adapter_config.json").is_file()), None)


def nf4_base_of(model: Path) -> Path | None:
    return model / NF4_BASE if (model / NF4_BASE).is_file() else None


def _files(model: Path) -> dict[str, list[int]]:
    """Lists a model's files by their names in a snapshot, which has the adapter within it."""
    found = {name: facts for name, facts in files.tree(model).items() if name != SCORE}
    adapter = adapter_of(model)
    if adapter:
        found.update({f"{ADAPTER}/{name}": facts for name, facts in files.tree(adapter).items()})
    return found


def _source(model: Path, name: str) -> Path:
    adapter = adapter_of(model) if name.startswith(f"{ADAPTER}/") else None
    return (adapter.parent if adapter else model) / name


def snapshot(path: str, model: SavedModel, to: str, link: bool) -> None:
    """Keep a model of the run in `path` as the folder `to`. With `link`, it takes no room of its own."""
    run = Path(path).expanduser()
    target = Path(to).expanduser()
    if target.is_dir():
        return
    changed = Refusal(f"{run.name} has just replaced or deleted its {model['folder']}; try again")
    try:
        mode = run.stat().st_mode & 0o777
        target.parent.mkdir(mode, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
            for name in model["files"]:
                _duplicate(_source(run / model["folder"], name), Path(scratch, FINAL, name), link)
            if _files(run / model["folder"]) != model["files"]:
                raise changed
            with contextlib.suppress(OSError):  # another submit was quicker
                Path(scratch, FINAL).rename(target)
    except FileNotFoundError:
        raise changed from None


def _duplicate(source: Path, target: Path, link: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if link:
        with contextlib.suppress(OSError):  # it is on another disk, or another user's
            return os.link(source.resolve(), target)
    copier.copy_file(source, target)


def settings(path: str, folder: str) -> dict[str, str]:
    """Returns the small files that a plan reads, of a snapshot or of a `folder` of the run in `path`."""
    model = Path(path).expanduser() / Path(folder).expanduser()
    return {
        name: text for name in SETTINGS if (text := files.contents(model / name).decode(errors="replace"))
    }
