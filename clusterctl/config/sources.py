"""How a resolved job spells the place of a model, a data set or a reward file."""

import os
from pathlib import Path

SHIPPED = "./"  # travelled with the job; counted from the working folder of every process of the job
ON_NODE = "node:"  # lies on the nodes
MODELSCOPE = "modelscope:"  # an id on ModelScope; anything else is an id on Hugging Face


def user_path(text: str | Path) -> Path:
    """With `~` expanded. Where that names no user, as in ~data.csv, it stays; Path.expanduser would raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def local_path(source: str) -> Path | None:
    """Where `source` lies on this node, or None for a hub id."""
    if source.startswith(SHIPPED):
        return Path(source).absolute()
    if source.startswith(ON_NODE):
        return user_path(source.removeprefix(ON_NODE))
    return None
