"""Turns on expandable segments in a learner's CUDA allocator, which lets it release every free page.

Without them, passes of changing size fragment the memory. Also, transformers loads a model into a single
segment, so moving the weights to the host would free nothing while any small tensor lies in that segment.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from clusterctl.trainer import fast_paths, private

NAME = "expandable segments"
KEY = "expandable_segments"
VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
CHECKED_BYTES = 64 << 20  # more than a page, and than any block that is cached by then

_is_on = False


def use_expandable_segments(device: torch.device) -> None:
    """Turns on the CUDA allocator's expandable segments, if they pass a short test on this GPU.

    Does nothing on a CPU, or if the job's environment already sets `expandable_segments`.
    """
    global _is_on
    if device.type != "cuda" or KEY in _users_settings():
        return

    def plain() -> list[Tensor]:
        return [torch.arange(CHECKED_BYTES // 8, device=device).sum()]

    def expandable() -> list[Tensor]:
        torch.cuda.empty_cache()
        _switch(True)
        return plain()

    _is_on = fast_paths.verify(NAME, expandable, plain, fast_paths.EXACT)
    if not _is_on:
        _switch(False)


@contextmanager
def shareable() -> Iterator[None]:
    """Allocates GPU tensors in ordinary segments inside the `with` block, so that CUDA IPC can share them.

    CUDA IPC opens expandable segments slowly, if at all.
    """
    if _is_on:
        _switch(False)
    try:
        yield
    finally:
        if _is_on:
            _switch(True)


def _users_settings() -> str:
    """Returns the settings for torch's allocator that the user has put in the environment, or ""."""
    for variable in VARIABLES:
        settings = os.environ.get(variable)
        if settings:
            return settings
    return ""


def _switch(on: bool) -> None:
    """Turns the CUDA allocator's expandable segments on or off.

    The user's other settings are passed again, since torch resets each setting that is left out.
    """
    settings = f"{KEY}:{on}"
    users_settings = _users_settings()
    if users_settings:
        settings = f"{users_settings},{settings}"
    set_allocator_settings = private.require("torch", "cuda.memory._set_allocator_settings")
    set_allocator_settings(settings)
