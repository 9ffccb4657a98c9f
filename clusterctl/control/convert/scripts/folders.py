"""Rewrites a launch script's paths, which are relative to where it runs, for use in a job file."""

import os
import re
from pathlib import Path
from typing import Any

from clusterctl.control.convert.scripts.bash.state import ShellCommand
from clusterctl.control.convert.scripts.script import Script
from clusterctl.control.jobs.inputs import local


def file(name: str, *folders: str | Path) -> Path | None:
    """Returns the file `name` in the first of `folders` that has it on this machine, or None."""
    found = (local(name, Path(os.path.expanduser(folder))) for folder in folders)  # noqa: PTH111  (never raises)
    return next((path for path in found if path and path.is_file()), None)


def from_here(path: str, folder: str) -> str:
    """Rewrites a path that a script used while in `folder`, so that it is valid from the current folder.

    The result is relative if it is inside the current folder, and otherwise absolute.
    """
    if path.startswith(("~", "$")) or "://" in path:
        return path
    if folder == str(Path.cwd()) and not path.startswith("/"):
        return path

    absolute = Path(os.path.normpath(Path(folder, path)))
    if absolute.is_relative_to(Path.cwd()):
        return str(absolute.relative_to(Path.cwd()))
    return str(absolute)


def make_relative(script: Script, launch: ShellCommand, written: str) -> None:
    """Makes the paths that a script computed from $PWD or $0 relative to the job's working folder.

    That folder is uploaded with the job, so absolute paths into it would be wrong on the nodes. If the script
    ran `cd` and the launch uses files there, that becomes the working folder. Paths are left alone if the
    script's text, `written`, spells out the folder's absolute path.
    """
    values = [str(value) for value in [*script.start, *script.written.values()]]
    names = []  # whatever may be a relative path
    for value in values:
        names += [name for name in re.findall(r"[\w.][\w./-]*", value) if f"/{name}" not in value]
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
