"""Finds the models that a run has saved, and makes snapshots of them for other runs to use as input.

A job reads a snapshot and not the original, so the source run can be resumed, or its checkpoints deleted,
without harm. A snapshot is deleted together with its source run.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path
from typing import TypedDict

from .. import Refusal
from ..files import copier, file_io
from . import progress

SNAPSHOTS = ".run-models"  # holds a folder for each source run, with a subfolder for each of its models
FINAL = "model"
BEST = "checkpoints/best"
SCORE = "score.json"
ADAPTER = "adapter"
NF4_BASE = "nf4/base.safetensors"  # in a model's folder: the 4-bit base weights that the run trained on
SETTINGS = ("config.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")


class SavedModel(TypedDict):
    """A model that a run has saved: its final model, or one of its best checkpoints."""

    folder: str  # below the run folder
    step: int | None
    score: float | None  # of a best checkpoint
    files: dict[str, list[int]]  # each file's size and modification time


def saved(path: str) -> list[SavedModel]:
    """Returns the best checkpoints and the final model in a run folder, if transformers can load them."""
    run = Path(path).expanduser()
    last_step = progress.latest(str(run.parent), [run.name])[run.name].get("step")

    models = []
    for name, record in file_io.documents(str(run / BEST), SCORE).items():
        if "." not in name:
            folder = f"{BEST}/{name}"
            files = _files(run / folder)
            models.append(
                SavedModel(folder=folder, step=record.get("step"), score=record.get("score"), files=files)
            )
    models.append(SavedModel(folder=FINAL, step=last_step, score=None, files=_files(run / FINAL)))
    return [model for model in models if "config.json" in model["files"]]


def adapter_of(model: Path) -> Path | None:
    """Returns the folder of a model's LoRA adapter, or None if the model has no adapter.

    The adapter lies inside the model's folder, or, for a run's final model, beside that folder.
    """
    places = [model / ADAPTER]
    if model.name == FINAL and (model.parent / "job.json").exists():
        places.append(model.parent / ADAPTER)
    return next((place for place in places if (place / "adapter_config.json").is_file()), None)


def nf4_base_of(model: Path) -> Path | None:
    """Returns the file with a model's NF4-quantized base weights, or None if the model has no such file."""
    return model / NF4_BASE if (model / NF4_BASE).is_file() else None


def _files(model: Path) -> dict[str, list[int]]:
    """Lists a model's files by the names that they have in a snapshot, where the adapter is a subfolder."""
    found = {name: facts for name, facts in file_io.tree(model).items() if name != SCORE}
    adapter = adapter_of(model)
    if adapter:
        found.update({f"{ADAPTER}/{name}": facts for name, facts in file_io.tree(adapter).items()})
    return found


def _source(model: Path, name: str) -> Path:
    """Returns the path of the original file that has this `name` in a snapshot of the model."""
    adapter = adapter_of(model) if name.startswith(f"{ADAPTER}/") else None
    return (adapter.parent if adapter else model) / name


def snapshot(path: str, model: SavedModel, to: str, link: bool) -> None:
    """Copies a model of the run in `path` to the snapshot folder `to`, unless that folder exists.

    With `link`, the files are hard-linked where possible, so that the snapshot takes no extra disk space.
    """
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
            with contextlib.suppress(OSError):  # another submit has just made the same snapshot
                Path(scratch, FINAL).rename(target)
    except FileNotFoundError:
        raise changed from None


def _duplicate(source: Path, target: Path, link: bool) -> None:
    """Copies a file. With `link`, it first tries to make a hard link instead."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if link:
        with contextlib.suppress(OSError):  # the source is on another disk, or is another user's
            os.link(source.resolve(), target)
            return
    copier.copy_file(source, target)


def settings(path: str, folder: str) -> dict[str, str]:
    """Returns the text of a model's config, tokenizer config and chat template, which `plan` reads.

    `folder` is the model's folder within the run folder `path`, or the absolute path of a snapshot.
    """
    model = Path(path).expanduser() / Path(folder).expanduser()
    texts = {}
    for name in SETTINGS:
        text = file_io.contents(model / name).decode(errors="replace")
        if text:
            texts[name] = text
    return texts
