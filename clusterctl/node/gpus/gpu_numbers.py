"""Turns the entries of CUDA_VISIBLE_DEVICES into the numbers that nvidia-smi gives their cards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .. import Refusal
from . import gpu_health

VISIBLE = "CUDA_VISIBLE_DEVICES"


def indices(cards: Sequence[str]) -> list[int]:
    """A card is named by its number, or by the start of its UUID."""
    rows = gpu_health.query([])[0]
    found = []
    for card in cards:
        matches = [row["index"] for row in rows if row["uuid"].startswith(card)]
        if not card.isdecimal() and len(matches) != 1:
            raise Refusal(
                f"{VISIBLE} names {card}, which is no single GPU that `nvidia-smi -L` lists. DeepSpeed's "
                "launcher takes only whole GPUs; name those, or use the built-in trainer"
            )
        found.append(int(card if card.isdecimal() else matches[0]))
    return found


def order_for(env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables with which CUDA takes the `indices` of these visible cards for the same cards."""
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if "GPU-" in env.get(VISIBLE, "") else {}
