"""Finds the inventory when none is named."""

import os
from pathlib import Path

INVENTORY = "inventory.toml"


def nearest_inventory() -> str:
    """The one in this folder, or else in the nearest above it.

    An inventory names hosts and programs, so another user's, as in /tmp, is not picked up from above.
    """
    if not os.path.lexists(INVENTORY):
        for depth in range(1, len(Path.cwd().parts)):
            file = Path(*[".."] * depth, INVENTORY)
            if os.access(file, os.R_OK) and {file.lstat().st_uid, file.stat().st_uid} == {os.getuid()}:
                return str(file)
    return INVENTORY
