"""Names a large input by its content, so that the nodes keep one copy of it and no other takes its place."""

from collections.abc import Mapping
from pathlib import Path

from clusterctl.control import console
from clusterctl.node.files import digests


def version_of(name: str, files: Mapping[str, Path]) -> str:
    """Returns the name of the folder in `inputs` for these files, whose names are counted from it."""
    sizes = {inner: file.stat().st_size for inner, file in files.items()}
    found = {}
    with console.bytes_bar(f"Reading {name}", sum(sizes.values())) as advance:
        for inner, file in files.items():
            found[inner] = digests.sha256(file)
            advance(sizes[inner])
    return digests.combined(found)[:12]
