"""Guards each use of a dependency's private parts, which a new release may rename or drop without notice."""

from importlib.metadata import version
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

from clusterctl.errors import Error

TESTED = {
    "deepspeed": "0.20.3",
    "peft": "0.22.0",
    "torch": "2.13.0",
    "transformers": "5.27.1",
    "vllm": "0.35.0",
}


def require(package: str, path: str, owner: object = None) -> Any:
    """Returns the attribute at a dotted path below `owner`, or else below the package. It must exist."""
    try:
        if owner is None:
            return resolve_name(f"{package}.{path}")
        return attrgetter(path)(owner)
    except (AttributeError, ImportError) as error:
        raise missing(package, path) from error


def missing(package: str, path: str) -> Error:
    """Returns the error for a private part that the installed version lacks."""
    return Error(
        f"{package} {version(package)} has no `{path}`, a private part that the trainer needs; "
        f"install the tested version, {package}=={TESTED[package]}"
    )
