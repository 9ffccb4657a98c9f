"""Finds the inventory when none is named."""

import os
from pathlib import Path

INVENTORY = "inventory.toml"


def nearest_inventory() -> str:
    """Returns the path of inventory.toml in the current folder, or else in the nearest folder above it.

    An inventory names hosts and programs, so another user's, as in /tmp, is not picked up from above.
    """
    if os.path.lexists(INVENTORY):
        return INVENTORY

    for depth in range(1, len(Path.cwd().parts)):
        steps_up = [".."] * depth
        file = Path(*steps_up, INVENTORY)
        if os.access(file, os.R_OK) and _belongs_to_user(file):
            return str(file)
    return INVENTORY


def _belongs_to_user(file: Path) -> bool:
    """Whether the current user owns the file and, if it is a link, also its target."""
    user = os.getuid()
    return file.lstat().st_uid == user and file.stat().st_uid == user
