"""Refuses a folder whose files cannot be sorted into splits by their names.

`datasets` would put such files all in "train", or leave some out, and say nothing.
"""

import itertools
import re
from pathlib import Path, PurePosixPath

from clusterctl.common.data import cells
from clusterctl.common.data.files import COMPRESSIONS, FORMATS, DataFile, files_in, is_hidden, read_file
from clusterctl.errors import BadInput

SplitFiles = dict[str, list[DataFile]]

MOST_SHOWN = 8  # files in a message
LIBRARY_FILES = ("config.json", "dataset_info.json", "dataset_infos.json")
_ENDINGS = re.compile(f"({'|'.join(map(re.escape, FORMATS + COMPRESSIONS))})+$")
_HASH = re.compile(r"[-_]([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,})")  # a writer's, in a name
_NUMBER = re.compile(r"(?<!\d)(?<!\bv)(?<!_v)\d+")  # but not a version


def checked(splits: SplitFiles, folder: Path, within: str, name: str, column: str) -> SplitFiles:
    """Returns the splits without any notes, if each data file under `within` has its one clear place."""
    splits = {split: _without_notes(files, name, column) or files for split, files in splits.items()}
    placed = [file.name for files in splits.values() for file in files]
    known = set(placed)
    others = [file for file in _data_files(folder, within) if file.name not in known]
    left_out = _without_notes(others, name, column)
    if left_out:
        raise _unclear(name, [file.name for file in left_out], f"would be left out, beside {_shown(placed)}")
    if len(known) < len(placed):
        twice = [one for one in known if placed.count(one) > 1]
        raise _unclear(name, twice, "would be read twice, or in two splits")
    for split, files in splits.items():
        _check_one_split(files, name, split)
    return splits


def _check_one_split(files: list[DataFile], name: str, split: str) -> None:
    """Refuses files that are neither numbered shards nor all in one folder that is named after the split."""
    names = [file.name for file in files]
    if len(names) > 1 and not _share_a_folder(names, split) and not _are_shards(names):
        raise _unclear(name, names, "are not numbered as shards of one split, and would be read as one")


def _data_files(folder: Path, within: str) -> list[DataFile]:
    found = []
    for path in sorted((folder / within).rglob("*")):
        name = path.relative_to(folder).as_posix()
        if not is_hidden(name) and path.name not in LIBRARY_FILES and not path.is_dir():
            found += [file for file in files_in(path, name) if file.format]
    return found


def _without_notes(files: list[DataFile], name: str, column: str) -> list[DataFile]:
    return [file for file in files if not _is_note(file, name, column)]


def _is_note(file: DataFile, name: str, column: str) -> bool:
    """Whether the file is one JSON object that is no row, such as stats.json."""
    if file.format != ".json":
        return False
    try:
        first = list(itertools.islice(read_file(file, name, column), 2))
        return len(first) < 2 and all(cells.find(row, column) is cells.ABSENT for _, row in first)
    except (BadInput, cells.BadRow):
        return False


def _share_a_folder(names: list[str], split: str) -> bool:
    parents = PurePosixPath(names[0]).parents
    named = [parent for parent in parents if parent.name.lower() == split]
    return any(all(one.startswith(f"{parent}/") for one in names) for parent in named)


def _are_shards(names: list[str]) -> bool:
    """Whether the names differ only in a count. Unlike a year, that starts at 0 or 1, or with a zero."""
    stems = [_HASH.sub("", _ENDINGS.sub("", name.lower())) for name in names]
    if len({_NUMBER.sub("#", stem) for stem in stems}) > 1 or len(set(stems)) < len(stems):
        return False
    columns = zip(*map(_NUMBER.findall, stems), strict=False)
    count = next((numbers for numbers in columns if len(set(numbers)) > 1), ())
    return any(number == "1" or number.startswith("0") for number in count)


def _unclear(name: str, files: list[str], problem: str) -> BadInput:
    return BadInput(
        f"{name}: {_shown(files)} {problem}; name the files themselves in data.train, which takes a list, "
        "and in data.eval, or put them in folders called train and test"
    )


def _shown(names: list[str]) -> str:
    more = f" and {len(names) - MOST_SHOWN} more" if len(names) > MOST_SHOWN else ""
    return ", ".join(sorted(names)[:MOST_SHOWN]) + more
