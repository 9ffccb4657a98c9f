"""Finds the splits of a data set in a folder or on a hub.

`datasets` only says which files make a split. It would guess the types of their cells, so `files` reads them.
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
Paths = dict[str, dict[str, str]]  # of each split: its files' names, and where they are on this node

# If a data set's card sets one of these, only `datasets` reads its files as they are meant.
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
    splits: dict[str, Reader]
    undivided: bool = False  # it is a folder with one table, so its one split's name means little


def open_data_set(source: str, name: str, subset: str | None, column: str) -> DataSet:
    """Finds the splits, and downloads them if need be. `column` marks the rows; `name` is for messages."""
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
    except (ValueError, KeyError) as error:  # its text lists the subsets that there are
        fix = "Check data.subset, or name the files themselves" if folder else "Check data.subset"
        raise BadInput(f"{name} cannot be loaded: {error}\n{fix}") from None
    except Exception as error:  # datasets passes on the exceptions of many libraries
        if folder is None:
            raise hub.hub_failure(f"the data set {source}", error) from None
        raise BadInput(f"{name} cannot be read as a data set: {error.__cause__ or error}") from None


def _read_files(files: list[DataFile], name: str, column: str) -> Iterator[Row]:
    """Yields the rows of the files, each with its file's name in its place."""
    for file in files:
        for place, row in read_file(file, f"{name.rstrip('/')}/{file.name}", column):
            yield f"{file.name}, {place}", row


def _set_up_library(name: str) -> None:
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
    import datasets

    saved = datasets.load_from_disk(str(folder))
    if isinstance(saved, dict):
        return DataSet(_table_readers(saved))
    split = str(saved.split) if re.fullmatch(r"\w+", str(saved.split or "")) else "train"
    return DataSet(_table_readers({split: saved}), undivided=True)


def _in_folder(folder: Path, name: str, subset: str | None, column: str, is_own: bool) -> DataSet:
    """Opens a folder. The user's own is checked, unless its card says which files make each split."""
    import datasets

    config = datasets.load_dataset_builder(str(folder), subset).config
    splits = _files(
        {
            str(split): {os.path.relpath(path, folder): path for path in paths}
            for split, paths in config.data_files.items()
        }
    )
    is_guessed = is_own and not _card_lists_files(folder, config.name)
    if is_guessed:
        splits = folders.checked(splits, folder, config.data_dir or "", name, column)
    undivided = is_guessed and len(splits) == 1
    if _are_readable(splits) and not _has_reading_options(config):
        return DataSet(_file_readers(splits, name, column), undivided)
    return DataSet(_table_readers(datasets.load_dataset(str(folder), subset)), undivided)


def _card_lists_files(folder: Path, subset: str) -> bool:
    from huggingface_hub import DatasetCard

    if not (folder / "README.md").is_file():
        return False
    configs = DatasetCard.load(folder / "README.md").data.get("configs") or []
    return any(str(one.get("config_name")) == subset and "data_files" in one for one in configs)


def _on_hugging_face(source: str, name: str, subset: str | None, column: str) -> DataSet:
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
    """Downloads a hub's files, or finds the last download. Returns none if only `datasets` can read them."""
    import datasets

    repo, commit = split_revision(source)
    try:
        config = datasets.load_dataset_builder(repo, subset, revision=commit).config
    except Exception:
        paths = _recorded(source, subset)
        if paths:
            return paths
        raise
    if not config.data_files:  # the hub is out of reach, and `datasets` has a copy of its own making
        return _recorded(source, subset)
    if _has_reading_options(config):
        return {}
    urls = {str(split): {_name_of(url): url for url in found} for split, found in config.data_files.items()}
    paths = datasets.DownloadManager().download(urls)
    with contextlib.suppress(OSError):  # the cache may be read-only
        for record in {_record_of(source, subset), _record_of(repo, subset)}:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps(paths))
    return paths


def _record_of(source: str, subset: str | None) -> Path:
    import datasets

    key = hashlib.sha256(json.dumps([source, subset]).encode()).hexdigest()
    return Path(datasets.config.HF_DATASETS_CACHE, "clusterctl", f"{key}.json")


def _recorded(source: str, subset: str | None) -> Paths:
    """Returns the files of an earlier download. In the hub's cache, their paths name their commit."""
    repo, commit = split_revision(source)
    for name, mark in ((source, ""), (repo, commit or "")):
        with contextlib.suppress(OSError, ValueError):
            paths: Paths = json.loads(_record_of(name, subset).read_bytes())
            if all(
                mark in path and Path(path).exists() for files in paths.values() for path in files.values()
            ):
                return paths
    return {}


def _name_of(url: str) -> str:
    """Returns the file's name in an address like hf://datasets/owner/set@commit/name."""
    return re.sub(r"^hf://[^@]*@[^/]*/", "", url)


def _files(paths: Paths) -> folders.SplitFiles:
    return {
        split: [file for name, path in found.items() for file in files_in(Path(path), name)]
        for split, found in paths.items()
    }


def _are_readable(splits: folders.SplitFiles) -> bool:
    return bool(splits) and all(file.format for files in splits.values() for file in files)


def _has_reading_options(config: Any) -> bool:
    encoding = getattr(config, "encoding", None) or "utf-8"
    if not encoding.lower().startswith("utf") or getattr(config, "sep", ",") not in DELIMITERS:
        return True
    return any(getattr(config, key, None) for key in READING_OPTIONS)


def _file_readers(splits: folders.SplitFiles, name: str, column: str) -> dict[str, Reader]:
    return {split: partial(_read_files, files, name, column) for split, files in splits.items()}


def _table_readers(tables: dict[str, Any]) -> dict[str, Reader]:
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
