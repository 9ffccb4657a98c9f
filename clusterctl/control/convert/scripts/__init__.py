"""Reads trainers' launch scripts and Ray Train YAML files, without running them, for `plan` and `import`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from clusterctl.common.config.load import read_text, read_toml
from clusterctl.control.convert.scripts import given_values, launch, ray_train, translate
from clusterctl.control.convert.scripts.bash.children import SUFFIXES
from clusterctl.control.convert.scripts.imported import Imported
from clusterctl.errors import BadInput


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def is_script(path: Path) -> bool:
    """True if a file is a shell script. If its suffix does not tell, any text that is not TOML counts."""
    suffix = path.suffix.lower()
    if suffix in SUFFIXES:
        return True
    if suffix == ".toml" or is_yaml(path):
        return False

    read_text(path)  # raises if the file cannot be read as text
    with contextlib.suppress(BadInput):
        read_toml(path)
        return False
    return True


def to_job(path: Path, engine: str | None = None, settings: Sequence[str] = ()) -> Imported:
    """Converts a launch script or a Ray Train YAML file into a job. `settings` are the --set values."""
    if not is_yaml(path):
        script = launch.read(path, settings)
        with given_values.explained(script):
            return translate.convert(script, engine)
    if settings:
        raise BadInput(
            f"--set {settings[0]}: {path} is not a script, and has no variables; edit the job afterwards"
        )
    if engine:
        raise BadInput(f"{path} describes a Ray Train program, which {engine} cannot run; leave --engine out")
    return ray_train.convert(path)
