"""Other people's launch scripts and Ray Train files: read, judged and turned into jobs, but never run."""

import contextlib
from pathlib import Path

from clusterctl.config.load import read_text, read_toml
from clusterctl.errors import BadInput
from clusterctl.jobs.scripts import convert, launch, ray_train
from clusterctl.jobs.scripts.imported import Imported


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def is_script(path: Path) -> bool:
    """By its suffix; else whatever is not TOML."""
    if path.suffix.lower() in (".toml", ".sh", ".bash") or is_yaml(path):
        return path.suffix.lower() in (".sh", ".bash")
    read_text(path)
    with contextlib.suppress(BadInput):
        read_toml(path)
        return False
    return True


def to_job(path: Path, engine: str | None = None) -> Imported:
    if not is_yaml(path):
        return convert.convert(launch.read(path), engine)
    if engine:
        raise BadInput(f"{path} describes a Ray Train program, which {engine} cannot run; leave --engine out")
    return ray_train.convert(path)
