"""Expandable segments for a learner's GPU memory, which hand back every page that is free.

Without them, passes of changing size fragment the memory, and transformers loads a model into one segment, of
which parking would free nothing while any small tensor lies in it.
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
    """Leaves it to the job, if its `env` names them."""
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
    """Takes new tensors from plain segments. CUDA IPC opens expandable ones slowly, if at all."""
    if _is_on:
        _switch(False)
    try:
        yield
    finally:
        if _is_on:
            _switch(True)


def _users_settings() -> str:
    return next(filter(None, map(os.environ.get, VARIABLES)), "")


def _switch(on: bool) -> None:
    """torch resets each setting that the text leaves out."""
    settings = ",".join(filter(None, [_users_settings(), f"{KEY}:{on}"]))
    private.require("torch", "cuda.memory._set_allocator_settings")(settings)
