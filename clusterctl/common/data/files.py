"""Reads the rows of one text or Parquet file, which may be compressed or lie in an archive."""

import bz2
import contextlib
import gzip
import json
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from clusterctl.common.config.text import BOM, open_text
from clusterctl.common.data import csv_rows, json_rows, rows
from clusterctl.errors import BadInput

FORMATS = (*rows.SUFFIXES, ".parquet")
COMPRESSIONS = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip", ".tar", ".tgz")
# How to decompress a file, by its first bytes. The standard library lacks zstd and lz4, which pyarrow has.
OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
ARROW_CODECS = {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)


@dataclass(frozen=True)
class DataFile:
    """One data file, either directly on disk or inside an archive."""

    path: Path
    name: str  # within its data set; a hub's cache may store it under another
    member: str | None = None  # of the ZIP or tar archive at `path`

    @property
    def format(self) -> str | None:
        """The suffix of the format in which it is read, such as ".csv" for a.csv.gz."""
        suffixes = reversed(PurePosixPath(self.name.lower()).suffixes)
        return next((suffix for suffix in suffixes if suffix in FORMATS), None)


def is_hidden(name: str) -> bool:
    """Returns whether a path is clutter that tools leave beside data, like .git/config or __MACOSX/a.csv."""
    path = PurePosixPath(name)
    return path.name.startswith(".") or any(part.startswith((".", "__")) for part in path.parent.parts)


def files_in(path: Path, name: str) -> list[DataFile]:
    """Returns the data files in an archive, or else just the file itself."""
    members = [DataFile(path, f"{name}/{member}", member) for member in sorted(_members(path, name))]
    data_files = [member for member in members if member.format and not is_hidden(member.name)]
    return data_files or [DataFile(path, name)]


def _members(path: Path, name: str) -> list[str]:
    """Lists the files in a ZIP or tar archive. Returns an empty list for any other file.

    A tar archive is listed only if its name includes a data format, as a.csv.tar.gz does.
    """
    suffixes = set(PurePosixPath(name.lower()).suffixes)
    with contextlib.suppress(*DAMAGE):  # `read_file` reports the damage later
        if ".zip" in suffixes:
            with zipfile.ZipFile(path) as archive:
                return [one.filename for one in archive.infolist() if not one.is_dir()]
        if suffixes & {".tar", ".tgz"} and suffixes & set(FORMATS):
            with tarfile.open(path) as tar:
                return [one.name for one in tar if one.isfile()]
    return []


def read_file(file: DataFile, name: str, column: str) -> Iterator[rows.Row]:
    """Yields the rows of a data file, each with its place in the file, such as "line 7".

    `column` is the column by which a CSV header is recognized. `name` names the file in messages.
    """
    try:
        with contextlib.ExitStack() as stack:
            stream = _open(file, name, stack)
            if file.format == ".parquet":
                yield from numbered(_parquet(stream, name))
            else:
                yield from read_stream(stream, str(file.format), name, column)
    except DAMAGE as error:
        cause = getattr(error, "strerror", None) or f"{error}; write or copy it again"
        raise BadInput(f"{name} cannot be read: {cause}") from None


def read_stream(raw: Any, suffix: str, name: str, column: str) -> Iterator[rows.Row]:
    """Lazily yields the non-blank rows of a JSON, JSON Lines or CSV stream.

    `raw` is a binary file that can seek and peek. `column` is the column by which a CSV header is recognized.
    `name` names the file in messages.
    """
    try:
        if suffix in rows.JSON_SUFFIXES:
            yield from json_rows.read(_lines(raw, name, rows.PIECE), name, column)
        else:
            yield from csv_rows.read(_lines(raw, name, rows.LONGEST_ROW + 1), name, column)
    except MemoryError:  # a row within the limit, but of millions of parts
        raise BadInput(f"{name} has a row that does not fit in memory; shorten or remove it") from None


def _lines(raw: Any, name: str, limit: int) -> Iterator[str]:
    """Yields a text file's lines. A line of more than `limit` characters is yielded in several pieces."""
    with open_text(raw, errors="surrogateescape") as file:
        if raw.peek(4).startswith((b"PK\x03\x04", b"PAR1", b"\x1f\x8b")):
            raise BadInput(
                f"{name} is a spreadsheet, an archive or Parquet, not text; export it as CSV or JSON"
            )
        number = 1
        at_start = True
        try:
            while line := file.readline(limit):
                stray = re.search("[\udc80-\udcff]", line)
                if stray:
                    raise BadInput(
                        f"{name}, line {number}: the byte {ord(stray[0]) & 0xFF:#x} is not UTF-8; "
                        'save the file as UTF-8 ("CSV UTF-8" in Excel)'
                    )
                yield line.lstrip(BOM) if at_start else line
                at_start = line.endswith("\n")
                if at_start:
                    number += 1
        except UnicodeError as error:
            raise BadInput(f"{name} is not whole {file.encoding} ({error}); save it again as UTF-8") from None


def numbered(table: Iterable[dict[str, Any]]) -> Iterator[rows.Row]:
    """Pairs each row of a table with its place for messages: "row 1", "row 2" and so on."""
    return ((f"row {number}", row) for number, row in enumerate(table, 1))


def _open(file: DataFile, name: str, stack: contextlib.ExitStack) -> Any:
    """Returns the file's bytes, unpacked, as a stream that can seek."""
    raw = stack.enter_context(file.path.open("rb"))
    if file.member and not zipfile.is_zipfile(file.path):
        tar = stack.enter_context(tarfile.open(fileobj=raw))  # noqa: SIM115
        return tar.extractfile(file.member)
    if file.member:
        try:
            return stack.enter_context(zipfile.ZipFile(raw).open(file.member))
        except RuntimeError as error:  # it has a password, or a compression that Python lacks
            raise BadInput(f"{name} cannot be unpacked ({error}); unpack it yourself") from None
    start = raw.peek()
    for mark, opener in OPENERS.items():
        if start.startswith(mark):
            return stack.enter_context(opener(raw))
    codec = ARROW_CODECS.get(start[:4])
    if codec:
        import pyarrow

        unpacked = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115  # its streams cannot seek
        shutil.copyfileobj(pyarrow.CompressedInputStream(raw, codec), unpacked)
        unpacked.seek(0)
        return unpacked
    return raw


def _parquet(stream: Any, name: str) -> Iterator[dict[str, Any]]:
    """Yields the rows of a Parquet file, with the cells of Parquet's JSON type parsed."""
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(stream) as file:
            with_json = [field for field in file.schema_arrow if "arrow.json" in str(field.type)]
            for batch in file.iter_batches(1024):
                for row in without_filled_arguments(batch.to_pylist(), batch.schema):
                    yield row | {field.name: _parsed(row[field.name], field.type) for field in with_json}
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise BadInput(f"{name} cannot be read as Parquet ({error}); write or copy it again") from None


def without_filled_arguments(table: Iterable[dict[str, Any]], schema: Any) -> Iterator[dict[str, Any]]:
    """Yields an Arrow table's rows without the null arguments that Arrow adds to tool calls.

    Arrow gives all objects of a column the same keys, so each call gets the other tools' arguments as nulls.
    """
    columns = [field.name for field in schema if "arguments: struct" in str(field.type)]
    for row in table:
        yield row | {column: _without_nulls(row[column], False) for column in columns}


def _without_nulls(value: Any, in_arguments: bool) -> Any:
    """Returns a copy of a cell without the null values that are nested under a key `arguments`."""
    if isinstance(value, list):
        return [_without_nulls(item, in_arguments) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: item for key, item in value.items() if item is not None or not in_arguments}
    return {key: _without_nulls(item, in_arguments or key == "arguments") for key, item in kept.items()}


def _parsed(value: Any, kind: Any) -> Any:
    """Parses the parts of a cell that have Parquet's type JSON, in which `datasets` stores uneven chats."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_parsed(one, kind.value_type) for one in value]
    if isinstance(value, dict):
        return {key: _parsed(one, kind.field(key).type) for key, one in value.items()}
    return value
