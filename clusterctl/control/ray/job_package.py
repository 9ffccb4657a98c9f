"""Builds the zip archive that Ray unpacks as a job's working folder."""

import io
import os
import re
import zipfile
from pathlib import Path

import clusterctl
from clusterctl.common.config import sources
from clusterctl.errors import BadInput

MAX_BYTES = 100 << 20  # Ray's limit for an upload, which no setting lifts
# All else travels with a job. Only an installed wheel has "starter", the demo job that `init` writes.
LAPTOP_ONLY = ("cli", "control", "starter", "api.py", "tasks.py", "__main__.py")

Files = dict[str, Path]  # by their names in the archive


def our_code() -> Files:
    """Returns the source files of clusterctl that are sent with a job, by their names in the archive."""
    root = Path(clusterctl.__file__).parent
    files = {}
    for file in root.rglob("*.py"):
        if file.relative_to(root).parts[0] not in LAPTOP_ONLY:
            files[file.relative_to(root.parent).as_posix()] = file
    return files


def archive(files: Files) -> bytes:
    """Returns a zip archive of the files.

    The same files give the same bytes, so that an archive is uploaded only once.
    """
    sizes = {name: file.stat().st_size for name, file in files.items()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as package:
        for name in sorted(files):
            if sizes[name] > 5 * MAX_BYTES:
                raise _too_large(files, sizes)
            if re.search("[\udc80-\udcff]", name):
                raise BadInput(f"the name of {os.fsencode(files[name])!r} is not UTF-8; rename the file")

            mode = 0o100755 if os.access(files[name], os.X_OK) else 0o100644
            entry = zipfile.ZipInfo(name)
            entry.external_attr = mode << 16
            package.writestr(entry, files[name].read_bytes(), zipfile.ZIP_DEFLATED, 1)
            if buffer.tell() > MAX_BYTES - (1 << 20):
                raise _too_large(files, sizes)
    return buffer.getvalue()


def _too_large(files: Files, sizes: dict[str, int]) -> BadInput:
    """Returns the error for an archive over Ray's upload limit. The error lists the five largest files."""
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
    listing = "".join(f"\n  {sizes[name] / 2**20:8.1f} MiB  {files[name]}" for name in largest)
    return BadInput(
        f"the job's files pack to more than Ray's limit of {MAX_BYTES >> 20} MiB. Put the large ones on the "
        f'nodes and name them as "{sources.ON_NODE}/path", or list them in .rayignore. '
        f"The largest:{listing}"
    )
