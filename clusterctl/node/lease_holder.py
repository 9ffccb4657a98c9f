"""Holds one cluster's leases and claims on this node. It runs as an actor of the GPU broker."""

from __future__ import annotations

import math
import socket
import threading
import time
from pathlib import Path
from typing import Any

from . import Refusal, boot, gpu_health, leases
from .gpu_health import CardHealth

SURVEY_SECONDS = 2


class LeaseHolder:
    """Names each card as Ray does: by its entry in the raylet's CUDA_VISIBLE_DEVICES, or by its index."""

    def __init__(self, cluster: str, count: int) -> None:
        self._holder = leases.holder_for(cluster)
        self._ids = (_visible_devices() or [str(index) for index in range(count)])[:count]
        self._names = {card: card for card in self._ids}  # its UUID, once the driver has told it
        self._leases: dict[str, list[socket.socket]] = {}
        self._claims: dict[str, socket.socket] = {}
        self._survey()
        self._thread = threading.Thread()

    def update(self, wanted: list[str], claimed: list[str], queued: int, oldest: float) -> dict[str, Any]:
        """Lease the `wanted` cards and no others, claim the `claimed` ones, and report on all.

        The driver is asked in the background, and not at all if its `oldest` report will do.
        """
        due = oldest < math.inf and time.monotonic() - self._surveyed > min(oldest, SURVEY_SECONDS)
        if due and not self._thread.is_alive():
            self._thread = threading.Thread(target=self._survey, daemon=True)
            self._thread.start()
        names, claim = self._names, leases.CardClaim(queued, self._holder)
        # Claims first, so that nobody takes a card between its lease and its claim. A dropped socket closes.
        claims = {card: leases.claim(names[card], claim) or self._claims.get(card) for card in claimed}
        self._claims = {card: held for card, held in claims.items() if held}
        kept = [names[card] for card in wanted]
        taken = {name: self._leases.get(name) or leases.take(name, self._holder) for name in kept}
        self._leases = {name: held for name, held in taken.items() if held}
        holders, waiting = leases.survey()
        cards = []
        for card, name in names.items():
            key, ours = leases.key(name), name in self._leases
            others = [other for other in waiting.get(key, []) if other.holder != self._holder]
            first = min(others, default=None)
            facts: dict[str, Any] = {
                "id": card,
                "leased": ours,
                "holder": "" if ours else str(holders.get(key, "")),
            }
            facts["claim"] = first and (first.queued, str(first.holder))
            cards.append({**facts, **self._health[card]})
        return {"cards": cards, "holder": str(self._holder), "age": time.monotonic() - self._surveyed}

    def _survey(self) -> None:
        began, names = time.monotonic(), dict(self._names)
        try:
            listed = gpu_health.survey()
            health = {card: _health(card, listed) for card in self._ids}
            for card in self._ids:
                names.update((card, one["uuid"]) for one in _find(card, listed) if one["uuid"])
        except Refusal as error:
            health = {card: {"fault": str(error), "stranger": ""} for card in self._ids}
        self._names, self._health, self._surveyed = names, health, began


def _find(card: str, listed: list[CardHealth]) -> list[CardHealth]:
    return [one for one in listed if card == str(one["index"]) or one["uuid"].startswith(card)]


def _health(card: str, listed: list[CardHealth]) -> dict[str, str]:
    """A card that the driver does not list is taken for well, unless another is lost: it may be logical."""
    found, lost = _find(card, listed), [one["index"] for one in listed if one["fault"] == gpu_health.LOST]
    fault = found[0]["fault"] if found else gpu_health.LOST * bool(lost)
    if lost and card.isdigit() and int(card) > lost[0]:  # CUDA counts only the cards that it finds
        fault = fault or f"GPU {lost[0]} is off the bus, so this number may now mean another card"
    users = [f"{user['user']}'s process {user['pid']}" for one in found for user in one["users"]]
    return {"fault": fault, "stranger": ", ".join(users)}


def _visible_devices() -> list[str]:
    """This process's own variable may have been emptied by Ray, since it holds no GPU."""
    for entry in Path(f"/proc/{boot.raylet()}/environ").read_text(errors="replace").split("\0"):
        name, _, value = entry.partition("=")
        if name == "CUDA_VISIBLE_DEVICES":
            return value.split(",")
    return []
