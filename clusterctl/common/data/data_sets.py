"""Finds the splits of a data set in a folder or on a hub.

The `datasets` library is only asked which files belong to each split. Our `files` module reads the files,
because `datasets` would guess the types of the cells.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from clusterctl.common.config.sources import MODELSCOPE, local_path, split_revision
from clusterctl.common.data import folders, hub
from clusterctl.common.data.files import DataFile, files_in, numbered, read_file, without_filled_arguments
from clusterctl.common.data.rows import DELIMITERS, Row
from clusterctl.errors import BadInput, Error

Reader = Callable[[], Iterator[Row]]
Paths = dict[str, dict[str, str]]  # for each split, the path on this node of each file, by the file's name

# If a data set's README.md sets one of these options, only `datasets` can read the files correctly.
READING_OPTIONS = (
    "field",
    "names",
    "column_names",
    "skiprows",
    "quoting",
    "escapechar",
    "comment",
    "filters",
)


@dataclass(frozen=True)
class DataSet:
    """An opened data set: for each split, a function that reads the split's rows."""

    splits: dict[str, Reader]
    undivided: bool = False  # a folder with a single table, so the name of its only split means little


def open_data_set(source: str, name: str, subset: str | None, column: str) -> DataSet:
    """Finds the splits of a data set, and downloads their files if they are not cached.

    `column` is the column by which headers and rows are recognized. `name` names the data set in messages.
    """
    _set_up_library(name)
    folder = hub.modelscope_data_folder(source) if source.startswith(MODELSCOPE) else local_path(source)
    try:
        if folder is None:
            return _on_hugging_face(source, name, subset, column)
        if any((folder / mark).exists() for mark in ("state.json", "dataset_dict.json")):
            return _saved(folder)
        return _in_folder(folder.resolve(), name, subset, column, is_own=not source.startswith(MODELSCOPE))
    except Error:
        raise
    except (ValueError, KeyError) as error:  # the error's text lists the subsets that exist
        fix = "Check data.subset, or name the files themselves" if folder else "Check data.subset"
        raise BadInput(f"{name} cannot be loaded: {error}\n{fix}") from None
    except Exception as error:  # datasets passes on the exceptions of many libraries
        if folder is None:
            raise hub.hub_failure(f"the data set {source}", error) from None
        raise BadInput(f"{name} cannot be read as a data set: {error.__cause__ or error}") from None


def _read_files(files: list[DataFile], name: str, column: str) -> Iterator[Row]:
    """Yields the rows of several files. Each row's place in messages starts with the name of its file."""
    for file in files:
        for place, row in read_file(file, f"{name.rstrip('/')}/{file.name}", column):
            yield f"{file.name}, {place}", row


def _set_up_library(name: str) -> None:
    """Checks that the `datasets` library is installed, and turns off its progress bars and usage reports."""
    try:
        import datasets
    except ImportError:
        raise BadInput(
            f"{name} is a data set, which needs a library here; run `pip install datasets`"
        ) from None

    datasets.disable_progress_bars()
    if not hasattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS"):  # a private switch
        raise BadInput(
            "this datasets lacks config.HF_UPDATE_DOWNLOAD_COUNTS, by which clusterctl turns off its usage "
            "reports; install the tested datasets 5.2"
        )
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a usage report, sent even for a folder


def _saved(folder: Path) -> DataSet:
    """Opens a data set that was written by `datasets.save_to_disk`."""
    import datasets

    saved = datasets.load_from_disk(str(folder))
    if isinstance(saved, dict):
        return DataSet(_table_readers(saved))
    split = str(saved.split) if re.fullmatch(r"\w+", str(saved.split or "")) else "train"
    return DataSet(_table_readers({split: saved}), undivided=True)


def _in_folder(folder: Path, name: str, subset: str | None, column: str, is_own: bool) -> DataSet:
    """Opens a data set in a folder. `is_own` is true for the user's folder, and false for a download.

    The user's folder must have file names that clearly show the splits, unless its README.md lists the files
    of each split.
    """
    import datasets

    config = datasets.load_dataset_builder(str(folder), subset).config
    split_paths: Paths = {}
    for split, paths in config.data_files.items():
        split_paths[str(split)] = {os.path.relpath(path, folder): path for path in paths}
    splits = _files(split_paths)

    is_guessed = is_own and not _readme_lists_files(folder, config.name)
    if is_guessed:
        splits = folders.checked(splits, folder, config.data_dir or "", name, column)
    undivided = is_guessed and len(splits) == 1
    if _are_readable(splits) and not _has_reading_options(config):
        return DataSet(_file_readers(splits, name, column), undivided)
    return DataSet(_table_readers(datasets.load_dataset(str(folder), subset)), undivided)


def _readme_lists_files(folder: Path, subset: str) -> bool:
    """Returns whether the folder's README.md (its dataset card) lists the data files of `subset`."""
    from huggingface_hub import DatasetCard

    if not (folder / "README.md").is_file():
        return False
    configs = DatasetCard.load(folder / "README.md").data.get("configs") or []
    return any(str(one.get("config_name")) == subset and "data_files" in one for one in configs)


def _on_hugging_face(source: str, name: str, subset: str | None, column: str) -> DataSet:
    """Opens a data set on Hugging Face, at the commit that `source` names, if it names one."""
    import datasets

    splits = _files(_downloaded(source, subset))
    if _are_readable(splits):
        return DataSet(_file_readers(splits, name, column))
    repo, commit = split_revision(source)
    builder = datasets.load_dataset_builder(repo, subset, revision=commit)
    if commit and not builder.config.data_files and commit not in str(builder.cache_dir):
        raise ConnectionError("the cached copy is of another commit")
    return DataSet(_table_readers(datasets.load_dataset(repo, subset, revision=commit)))


def _downloaded(source: str, subset: str | None) -> Paths:
    """Downloads a Hugging Face data set's files and returns their paths.

    If the hub cannot be reached, returns the paths of the last download. Returns no paths if only the
    `datasets` library can read the files.
    """
    import datasets

    repo, commit = split_revision(source)
    try:
        config = datasets.load_dataset_builder(repo, subset, revision=commit).config
    except Exception:
        paths = _recorded(source, subset)
        if paths:
            return paths
        raise
    if not config.data_files:  # the hub is unreachable, and `datasets` fell back on its Arrow cache
        return _recorded(source, subset)
    if _has_reading_options(config):
        return {}

    urls = {}
    for split, split_urls in config.data_files.items():
        urls[str(split)] = {_name_of(url): url for url in split_urls}
    paths = datasets.DownloadManager().download(urls)
    with contextlib.suppress(OSError):  # the cache may be read-only
        for record in {_record_of(source, subset), _record_of(repo, subset)}:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps(paths))
    return paths


def _record_of(source: str, subset: str | None) -> Path:
    """Returns the path of the JSON file in which we record where a data set's files were downloaded."""
    import datasets

    key = hashlib.sha256(json.dumps([source, subset]).encode()).hexdigest()
    return Path(datasets.config.HF_DATASETS_CACHE, "clusterctl", f"{key}.json")


def _recorded(source: str, subset: str | None) -> Paths:
    """Returns the paths of a data set's earlier download, or no paths if any of the files is gone.

    A download that was recorded without a commit counts only if its paths contain the wanted commit, as paths
    in the hub's cache do.
    """
    repo, commit = split_revision(source)
    for name, mark in ((source, ""), (repo, commit or "")):
        with contextlib.suppress(OSError, ValueError):
            paths: Paths = json.loads(_record_of(name, subset).read_bytes())
            every_path = (path for files in paths.values() for path in files.values())
            if all(mark in path and Path(path).exists() for path in every_path):
                return paths
    return {}


def _name_of(url: str) -> str:
    """Returns the file's name in an address like hf://datasets/owner/set@commit/name."""
    return re.sub(r"^hf://[^@]*@[^/]*/", "", url)


def _files(paths: Paths) -> folders.SplitFiles:
    """Returns the data files of each split. An archive is replaced by the data files inside it."""
    splits: folders.SplitFiles = {}
    for split, path_by_name in paths.items():
        splits[split] = []
        for name, path in path_by_name.items():
            splits[split] += files_in(Path(path), name)
    return splits


def _are_readable(splits: folders.SplitFiles) -> bool:
    """Returns whether there are splits, and all their files have a format that our own readers know."""
    return bool(splits) and all(file.format for files in splits.values() for file in files)


def _has_reading_options(config: Any) -> bool:
    """Returns whether a data set's config has parser options that only `datasets` can apply."""
    encoding = getattr(config, "encoding", None) or "utf-8"
    if not encoding.lower().startswith("utf") or getattr(config, "sep", ",") not in DELIMITERS:
        return True
    return any(getattr(config, key, None) for key in READING_OPTIONS)


def _file_readers(splits: folders.SplitFiles, name: str, column: str) -> dict[str, Reader]:
    return {split: partial(_read_files, files, name, column) for split, files in splits.items()}


def _table_readers(tables: dict[str, Any]) -> dict[str, Reader]:
    """Returns a row reader for each split that the `datasets` library has loaded as an Arrow table."""
    for table in tables.values():
        _keep_media_raw(table.info.features)
    return {str(split): partial(_table_rows, table) for split, table in tables.items()}


def _table_rows(table: Any) -> Iterator[Row]:
    return numbered(without_filled_arguments(table, table.features.arrow_schema))


def _keep_media_raw(feature: Any) -> None:
    """Turns off the decoding of images, sound and the like, which needs libraries that we lack."""
    if isinstance(feature, dict):
        for inner in feature.values():
            _keep_media_raw(inner)
    elif hasattr(feature, "feature"):  # a list
        _keep_media_raw(feature.feature)
    elif hasattr(feature, "decode") and type(feature).__name__ != "Json":
        feature.decode = False
