"""The lab's users do not own the checkout, and its owner may have closed it and all that was made in it."""

import shutil
from pathlib import Path

from tests.lab.machine import run

_CLOSED = ["!", "-type", "l", "(", "!", "-perm", "-o=r", "-o", "-perm", "-u=x", "!", "-perm", "-o=x", ")"]


def open_to_all(path):
    """Let everyone read `path` and what is in it. The folders above it stay as they are."""
    run(["find", "-H", path, *_CLOSED, "-exec", "chmod", "go+rX", "{}", "+"])


def copy_for_all(source, folder):
    """Copy a file or a folder into `folder`, where every user can read it. Returns the copy."""
    copy = Path(folder, Path(source).name)
    if Path(source).is_dir():  # another test's Python may be writing bytecode under a temporary name
        shutil.copytree(source, copy, ignore=shutil.ignore_patterns("*.pyc.*"))
    else:
        shutil.copy(source, copy)
    open_to_all(copy)
    return copy


def is_open(path):
    return bool(path.stat().st_mode & 0o004)
