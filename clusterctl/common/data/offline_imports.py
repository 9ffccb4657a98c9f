"""Imports bitsandbytes, and peft which imports it, with no request to a hub.

On some CPUs, bitsandbytes downloads a kernel as it is imported, unless `kernels` seems to be missing. Only
its own layers use that kernel.
"""

import importlib
import logging
import sys
from importlib.util import find_spec
from typing import Any


def bitsandbytes() -> Any:
    """Returns None if it is not installed."""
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
    bitsandbytes()
    return importlib.import_module("peft")
