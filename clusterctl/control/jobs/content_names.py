"""Names a large input by a digest of its content, so that the nodes store each version exactly once."""

from collections.abc import Mapping
from pathlib import Path

from clusterctl.control import console
from clusterctl.node.files import digests


def version_of(name: str, files: Mapping[str, Path]) -> str:
    """Returns a short digest of the files' names and content, which names their folder on the nodes.

    The keys of `files` are paths relative to that folder. `name` only labels the progress bar.
    """
    sizes = {inner: file.stat().st_size for inner, file in files.items()}
    found = {}
    with console.bytes_bar(f"Reading {name}", sum(sizes.values())) as advance:
        for inner, file in files.items():
            found[inner] = digests.sha256(file)
            advance(sizes[inner])
    return digests.combined(found)[:12]
