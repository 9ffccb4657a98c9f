"""The paths of a launch, from the folder in which the script runs it to the one in which a job is written."""

import os
import re
from pathlib import Path
from typing import Any

from clusterctl.control.convert.scripts.bash.state import ShellCommand
from clusterctl.control.convert.scripts.script import Script
from clusterctl.control.jobs.inputs import local


def file(name: str, *folders: str | Path) -> Path | None:
    found = (local(name, Path(os.path.expanduser(folder))) for folder in folders)  # noqa: PTH111  (never raises)
    return next((path for path in found if path and path.is_file()), None)


def from_here(path: str, folder: str) -> str:
    """Spells a path that the script wrote in `folder`. It is relative if it lies under the current folder."""
    if (
        path.startswith(("~", "$"))
        or "://" in path
        or (folder == str(Path.cwd()) and not path.startswith("/"))
    ):
        return path
    whole = Path(os.path.normpath(Path(folder, path)))
    return str(whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole)


def make_relative(script: Script, launch: ShellCommand, written: str) -> None:
    """Makes what the script computed from $PWD or $0 relative to the job's folder, which travels.

    After a `cd`, the job's folder is the one in which the launch finds its files. A path that is `written` in
    full stays.
    """
    values = [str(value) for value in [*script.start, *script.written.values()]]
    names = [
        name for value in values for name in re.findall(r"[\w.][\w./-]*", value) if f"/{name}" not in value
    ]
    moved = launch.folder != str(Path.cwd()) and "working_dir" not in script.submit
    if moved and any(file(name, launch.folder) for name in names):
        script.submit["working_dir"] = from_here(".", launch.folder)
    root = os.path.normpath(Path.cwd() / script.submit.get("working_dir", "."))
    if root == "/" or root in written:
        return
    prefix = re.compile(rf"(?<![\w./-]){re.escape(root)}(?![\w.-])")

    def relative(value: Any) -> Any:
        if isinstance(value, list):
            return [relative(item) for item in value]
        return prefix.sub(".", value) if isinstance(value, str) else value

    script.start = relative(script.start)
    script.written = {name: relative(value) for name, value in script.written.items()}
    script.env = {name: relative(value) for name, value in script.env.items()}
