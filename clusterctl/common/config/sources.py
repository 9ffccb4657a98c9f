"""The prefixes by which a resolved job locates a model, a data set or a reward file."""

import os
from pathlib import Path

SHIPPED = "./"  # uploaded with the job; relative to the working folder of each of its processes
ON_NODE = "node:"  # a path on the nodes
RUN = "run:"  # a run's model; `submit` replaces it with a path on the nodes
MODELSCOPE = "modelscope:"  # an id on ModelScope; anything else is an id on Hugging Face


def user_path(text: str | Path) -> Path:
    """Returns the path with `~` expanded, unless it names no user.

    For such a path, like ~data.csv, Path.expanduser would raise.
    """
    return Path(os.path.expanduser(text))  # noqa: PTH111


def local_path(source: str) -> Path | None:
    """Returns the path of `source` on this node, or None for a hub id."""
    if source.startswith(SHIPPED):
        return Path(source).absolute()
    if source.startswith(ON_NODE):
        return user_path(source.removeprefix(ON_NODE))
    return None


def is_on_a_hub(source: str) -> bool:
    """Whether the source of a resolved job is an id on Hugging Face or ModelScope."""
    return not source.startswith((SHIPPED, ON_NODE, RUN))


def split_revision(source: str) -> tuple[str, str | None]:
    """Returns a source without its revision, and that revision or None.

    A running job spells a hub's id as ID@REVISION; see `pinned_job` in common/runfolder/record.py.
    """
    if not is_on_a_hub(source):
        return source, None
    name, _, revision = source.partition("@")
    return name, revision or None
