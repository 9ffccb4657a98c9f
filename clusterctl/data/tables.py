"""Reads the rows of a data source: a text file, a Parquet file, a data set's folder or a hub's data set."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from clusterctl.config.ppo import Data
from clusterctl.config.sources import MODELSCOPE, local_path
from clusterctl.data import hub, rows, templates
from clusterctl.errors import BadInput


def read_table(data: Data, source: str, name: str, split: str) -> Iterator[rows.Row]:
    path = local_path(source)
    if path is None or path.is_dir():
        return _numbered(_data_set(source, path, name, data.subset, split))
    if not path.exists():
        raise BadInput(f"{name}: there is no {path} on this node; correct the path")
    if path.suffix.lower() == ".parquet":
        return _numbered(_parquet(path, name))
    if path.suffix.lower() in rows.SUFFIXES:
        return rows.read_rows(path, name, templates.main_column(data))
    raise BadInput(
        f"{name}: {path.suffix or 'a file with no suffix'} is not a format that is read; "
        f"save it as {', '.join(rows.SUFFIXES)} or .parquet"
    )


def _numbered(table: Iterable[dict[str, Any]]) -> Iterator[rows.Row]:
    return ((f"row {number}", row) for number, row in enumerate(table, 1))


def _parquet(path: Path, name: str) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(1024):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise BadInput(f"{name} cannot be read as Parquet ({error}); write or copy it again") from None


def _data_set(
    source: str, folder: Path | None, name: str, subset: str | None, split: str
) -> Iterable[dict[str, Any]]:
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
    if source.startswith(MODELSCOPE):
        folder = hub.modelscope_data_folder(source)
    try:
        if folder and any((folder / mark).exists() for mark in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(str(folder))
            return saved[split] if isinstance(saved, dict) else saved
        return datasets.load_dataset(str(folder or source), subset, split=split)
    except (ValueError, KeyError) as error:  # its text lists the subsets or splits that there are
        raise BadInput(
            f"{name}: cannot load the split {split!r}: {error}\n"
            "Check data.subset, data.train_split and data.eval_split"
        ) from None
    except Exception as error:  # datasets passes on the exceptions of many libraries
        if folder is None:
            raise hub.hub_failure(f"the data set {source}", error) from None
        raise BadInput(f"{name} cannot be read as a data set: {error.__cause__ or error}") from None
