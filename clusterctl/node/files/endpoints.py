"""The two ends of a copy, `CopySource` and `CopyTarget`, each of which may be on any machine.

They call copy_source.py and copy_target.py through a `Remote`: a function that binds a function of this
package to a machine, as `Host.remote` does. copier.py decides what to send between them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import GeneratorType
from typing import Any, Callable, Dict, Generator, Tuple

from . import copy_source, copy_target, listing
from .copy_source import Range
from .copy_target import FileRequest, Outcome
from .listing import Entry

Remote = Callable[[Callable[..., Any]], Callable[..., Any]]
Entries = Dict[str, Entry]  # as listing.py describes them
Progress = Generator[Tuple[int, Dict[str, Outcome]], None, None]


def here(function: Callable[..., Any]) -> Callable[..., Any]:
    """The `Remote` for the local machine: returns `function` unchanged, so that it is called directly."""
    return function


def collected(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function`, and collects a generator's output in a list, since Ray calls cannot stream."""
    result = function(*args)
    return list(result) if isinstance(result, GeneratorType) else result


class CopySource:
    """The source of a copy: the folder `root`, on the machine that `remote` reaches.

    With `ahead`, that many batches are read ahead at once, each in its own thread.
    """

    def __init__(self, root: str | Path, remote: Remote = here, ahead: int = 0) -> None:
        self.root = str(root)
        self.remote = remote
        self._ahead = ahead

    def entries(self, only: Sequence[str] = ()) -> Entries:
        """Lists the source's files, folders and links, without the partial files of unfinished copies.

        `only` limits the listing to these top-level names.
        """
        found = self.remote(listing.entries)(self.root, list(only))
        return {
            name: entry for name, entry in found.items() if not copy_target.PART.fullmatch(Path(name).name)
        }

    def describe(self, names: Sequence[str]) -> Entries:
        """Returns the size, modification time and mode of each of `names` that is a file in the source."""
        return self.remote(copy_source.describe)(self.root, list(names))

    def digests(self, sizes: dict[str, list[int]], times: dict[str, int]) -> dict[str, list[str]]:
        """Returns the SHA-256 of prefixes of the source's files. See `copy_source.digests`."""
        return self.remote(copy_source.digests)(self.root, sizes, times)

    def read(self, batches: list[list[Range]]) -> Generator[bytes, None, None]:
        """Yields the bytes of each range in `batches`, in order."""
        if not self._ahead:
            for batch in batches:
                yield from self._read(batch)
            return

        with ThreadPoolExecutor(self._ahead) as pool:
            asked: deque[Future[list[bytes]]] = deque()
            for batch in batches:
                asked.append(pool.submit(self._read, batch))
                if len(asked) > self._ahead:
                    yield from asked.popleft().result()
            while asked:
                yield from asked.popleft().result()

    def _read(self, batch: list[Range]) -> list[bytes]:
        return list(self.remote(copy_source.read)(self.root, batch))


class Files(CopySource):
    """A copy source made of separate local files. `paths` maps each name in the copy to its file."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        super().__init__("/")
        self.paths = {name: str(path.absolute()) for name, path in paths.items()}

    def entries(self, only: Sequence[str] = ()) -> Entries:
        names = [name for name in self.paths if not only or name.partition("/")[0] in only]
        return self.describe(names)

    def describe(self, names: Sequence[str]) -> Entries:
        found = super().describe([self.paths[name] for name in names])
        return {name: found[self.paths[name]] for name in names if self.paths[name] in found}

    def digests(self, sizes: dict[str, list[int]], times: dict[str, int]) -> dict[str, list[str]]:
        found = {}
        for name, ends in sizes.items():
            path = self.paths[name]
            expected_time = {path: times[name]} if name in times else {}
            sums = super().digests({path: ends}, expected_time)
            if sums:
                found[name] = sums[path]
        return found

    def _read(self, batch: list[Range]) -> list[bytes]:
        return super()._read([(self.paths[name], offset, length) for name, offset, length in batch])


class CopyTarget:
    """The destination of a copy: the folder `root`, on the machine that `remote` reaches.

    With `follow_links`, a symbolic link to a file with the right content is left in place.
    """

    def __init__(self, root: str | Path, remote: Remote = here, follow_links: bool = False) -> None:
        self.root = str(root)
        self.remote = remote
        self._follow_links = follow_links

    def look(self, names: Iterable[str]) -> Entries:
        """Returns the size, modification time and mode of each of `names` that the target already has."""
        return self.remote(copy_target.look)(self.root, list(names), self._follow_links)

    def receive(self, source: CopySource, batches: list[list[FileRequest]]) -> Progress:
        """Reads each batch of pieces from `source`, and writes it to this target.

        After each batch, it yields the number of bytes sent and the outcomes of the files that are finished.
        """
        with closing(source.read([ranges(batch) for batch in batches])) as items:
            for batch in batches:
                read = [next(items) for _ in batch]
                pieces = [{**piece, "read": len(data)} for piece, data in zip(batch, read)]
                outcomes = self.remote(copy_target.write)(self.root, pieces, b"".join(read))
                yield sum(map(len, read)), outcomes
            next(items, None)  # exhaust the stream, since closing it early would end its SSH session


def ranges(pieces: list[FileRequest]) -> list[Range]:
    """Returns the file name, offset and length that must be read for each piece."""
    return [(piece["name"], piece["offset"], piece["length"]) for piece in pieces]
