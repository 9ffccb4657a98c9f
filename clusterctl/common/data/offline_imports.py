"""Imports bitsandbytes and peft (which imports bitsandbytes) without any request to a hub.

On some CPUs, importing bitsandbytes downloads a kernel, unless the package `kernels` seems to be missing.
Only bitsandbytes' own layers use that kernel.
"""

import importlib
import logging
import sys
from importlib.util import find_spec
from typing import Any


def bitsandbytes() -> Any:
    """Imports and returns bitsandbytes with no download. Returns None if it is not installed."""
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return sys.modules.get("bitsandbytes")
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def peft() -> Any:
    """Imports and returns peft, without letting bitsandbytes download a kernel."""
    bitsandbytes()
    return importlib.import_module("peft")
