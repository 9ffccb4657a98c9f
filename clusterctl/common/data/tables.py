"""Reads the rows of a data source: a text file, a Parquet file, a data set's folder or a hub's data set."""

from collections.abc import Iterator

from clusterctl.common.config.data import Data
from clusterctl.common.config.sources import local_path
from clusterctl.common.data import files, rows, templates
from clusterctl.common.data.data_sets import open_data_set
from clusterctl.common.data.splits import read_split
from clusterctl.errors import BadInput


def read_table(data: Data, source: str, name: str, split: str) -> Iterator[rows.Row]:
    """Returns the rows of a data source, each with its place in the source, such as "line 7".

    `split` is ignored for a single file. `name` names the source in messages.
    """
    path = local_path(source)
    column = templates.main_column(data)
    if path is None or path.is_dir():
        data_set = open_data_set(source, name, data.subset, column)
        return read_split(data_set, data, source, name, split)

    if not path.exists():
        raise BadInput(f"{name}: there is no {path} on this node; correct the path")
    found = files.files_in(path, path.name)
    if not found[0].format or path.suffix.lower() not in files.FORMATS + files.COMPRESSIONS:
        raise BadInput(
            f"{name}: {path.suffix or 'a file with no suffix'} is not a format that is read; "
            f"save it as {', '.join(rows.SUFFIXES)} or .parquet"
        )
    if len(found) > 1:
        raise BadInput(f"{name} holds {len(found)} data files; unpack it, and name the folder or the files")
    return files.read_file(found[0], name, column)
