"""A job as far as it can be read and checked without a cluster."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clusterctl.config.load import override, validate
from clusterctl.engines import Engine, engine_of
from clusterctl.errors import BadInput
from clusterctl.jobs import inputs, pack


@dataclass(frozen=True)
class Draft:
    place: str
    engine: Engine
    shipment: pack.Shipment
    package: bytes
    settings: list[str]
    model: tuple[str, Path | None]  # as the user named it, and its folder on this machine
    problems: list[str]  # with its files


def make(
    document: dict[str, Any],
    settings: Sequence[str],
    folder: Path,
    place: str,
    inputs_dir: str | None = None,
    ship: bool = True,
) -> Draft:
    """Paths count from `folder`. Without `ship`, nothing is packed, and a missing file is no error."""
    for setting in settings:
        override(document, setting)
    engine = engine_of(document, place)
    job = validate(engine.model, document, f"{place} with --set" if settings else place)
    model = job.model.path if hasattr(job, "model") else ""
    with about(place):
        problems = inputs.problems(job, folder)
        try:
            shipment = pack.gather(job, folder, inputs_dir)
        except BadInput as error:
            if ship:
                raise
            shipment, problems = pack.Shipment(job), [str(error), *problems]
        package = pack.archive(shipment.files) if ship else b""
    return Draft(
        place, engine, shipment, package, list(settings), (model, inputs.local(model, folder)), problems
    )


@contextlib.contextmanager
def about(place: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None
    except OSError as error:
        raise BadInput(f"{place}: cannot read {error.filename}: {error.strerror}") from None
