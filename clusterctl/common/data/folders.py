"""Refuses a data folder whose file names do not clearly show which split each file belongs to.

The `datasets` library would silently put all such files in "train", or leave some out.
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
_HASH = re.compile(r"[-_]([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,})")  # a UUID or a hash
_NUMBER = re.compile(r"(?<!\d)(?<!\bv)(?<!_v)\d+")  # a number, unless it is a version such as v2


def checked(splits: SplitFiles, folder: Path, within: str, name: str, column: str) -> SplitFiles:
    """Returns the splits without their metadata files, such as stats.json, after checking the folder.

    Raises BadInput unless every data file under the subfolder `within` belongs to exactly one split.
    """
    splits = {split: _without_metadata(files, name, column) or files for split, files in splits.items()}
    placed = [file.name for files in splits.values() for file in files]
    known = set(placed)
    others = [file for file in _data_files(folder, within) if file.name not in known]
    left_out = _without_metadata(others, name, column)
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
    """Lists the data files under the subfolder `within`, except hidden files and those of `datasets`."""
    found = []
    for path in sorted((folder / within).rglob("*")):
        name = path.relative_to(folder).as_posix()
        if not is_hidden(name) and path.name not in LIBRARY_FILES and not path.is_dir():
            found += [file for file in files_in(path, name) if file.format]
    return found


def _without_metadata(files: list[DataFile], name: str, column: str) -> list[DataFile]:
    return [file for file in files if not _is_metadata(file, name, column)]


def _is_metadata(file: DataFile, name: str, column: str) -> bool:
    """Returns whether a file holds a single JSON object that is not a data row, as stats.json does."""
    if file.format != ".json":
        return False
    try:
        first = list(itertools.islice(read_file(file, name, column), 2))
        return len(first) < 2 and all(cells.find(row, column) is cells.ABSENT for _, row in first)
    except (BadInput, cells.BadRow):
        return False


def _share_a_folder(names: list[str], split: str) -> bool:
    """Returns whether all the files are inside one folder that is named after the split."""
    parents = PurePosixPath(names[0]).parents
    named = [parent for parent in parents if parent.name.lower() == split]
    return any(all(one.startswith(f"{parent}/") for one in names) for parent in named)


def _are_shards(names: list[str]) -> bool:
    """Returns whether the file names differ only in a shard number.

    Shard numbers are told from years by including 1, or a number that starts with a zero.
    """
    stems = [_HASH.sub("", _ENDINGS.sub("", name.lower())) for name in names]
    patterns = {_NUMBER.sub("#", stem) for stem in stems}
    has_duplicates = len(set(stems)) < len(stems)
    if len(patterns) > 1 or has_duplicates:
        return False

    # The shard number is the first number in the names that is not the same in all of them.
    columns = zip(*map(_NUMBER.findall, stems), strict=False)
    count = next((numbers for numbers in columns if len(set(numbers)) > 1), ())
    return any(number == "1" or number.startswith("0") for number in count)


def _unclear(name: str, files: list[str], problem: str) -> BadInput:
    """Returns the error for files whose split is unclear, with advice on how to name the files."""
    return BadInput(
        f"{name}: {_shown(files)} {problem}; name the files themselves in data.train, which takes a list, "
        "and in data.eval, or put them in folders called train and test"
    )


def _shown(names: list[str]) -> str:
    more = f" and {len(names) - MOST_SHOWN} more" if len(names) > MOST_SHOWN else ""
    return ", ".join(sorted(names)[:MOST_SHOWN]) + more
