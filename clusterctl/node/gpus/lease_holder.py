"""Takes and gives up one cluster's leases and claims on this node. It runs as an actor of the GPU broker.

The leases themselves are held by keepers, so a new holder goes on where the last one died or froze.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import struct
import subprocess
import threading
import time
from typing import Any, TypedDict

from .. import Refusal
from ..host import procs
from ..jobs import boot
from . import gpu_health, lease_keeper, leases
from .gpu_health import CardHealth, GpuUser

SURVEY_SECONDS = 2  # between questions to the driver while a job waits for cards
PATROL_SECONDS = 5  # the same while a job has processes here
IDLE_SECONDS = 120  # the same otherwise, so that plans follow a change of a card's mode


class Orders(TypedDict):
    """A card that is neither to be taken nor to be released stays as it is."""

    take: list[str]
    release: list[str]
    claim: list[str]
    queued: int  # when the job that claims them began to wait
    oldest: float  # the age in seconds that the driver's report may have
    ending: list[str]  # submissions, of which the answer says whether they have a process here
    kill: list[str]  # submissions


class LeaseHolder:
    """Names each card as Ray does: by its entry in the raylet's CUDA_VISIBLE_DEVICES, or by its index."""

    def __init__(self, cluster: str, count: int, sources: dict[str, str]) -> None:
        """`sources` are those of `lease_keeper.start`."""
        self._holder = leases.holder_for(cluster)
        self._sources = sources
        self._post = _take_over(self._holder)
        self._raylet = str(procs.identity(boot.raylet()))
        visible = procs.environment(boot.raylet()).get("CUDA_VISIBLE_DEVICES")
        self._ids = (visible.split(",") if visible else [str(index) for index in range(count)])[:count]
        self._names = {card: card for card in self._ids}  # its UUID, once the driver has told it
        self._kept: set[str] = set()  # the cards that have keepers
        self._claims: dict[str, socket.socket] = {}
        self._survey()
        self._thread = threading.Thread()
        self._patrolled = time.monotonic()

    def update(self, orders: Orders) -> dict[str, Any]:
        """Carry out the orders, and report on all cards. The driver is asked in the background."""
        self._ask_driver(orders["oldest"])
        names = self._names
        claim = leases.CardClaim(orders["queued"], self._holder)
        # Claims first, so that nobody takes a card between its lease and its claim. A dropped socket closes.
        claims = {
            card: leases.claim(names[card], claim) or self._claims.get(card) for card in orders["claim"]
        }
        self._claims = {card: held for card, held in claims.items() if held}
        jobs = _jobs() if orders["ending"] or orders["kill"] else {}
        for submission in orders["kill"]:
            procs.send(jobs.get(submission, ()), signal.SIGKILL)
        self._lease(names, orders["take"], orders["release"])
        return {
            "cards": self._cards(names),
            "holder": str(self._holder),
            "alive": {submission: submission in jobs for submission in orders["ending"]},
            "age": time.monotonic() - self._surveyed,
            "computing": self._computing,
        }

    def _lease(self, names: dict[str, str], take: list[str], release: list[str]) -> None:
        holders = leases.survey()[0]
        for card, name in names.items():
            ours = holders.get(leases.key(name)) == self._holder
            if ours and card not in self._kept and lease_keeper.exist(self._raylet, card):
                self._kept.add(card)
            if card in release and card in self._kept:
                lease_keeper.end(self._raylet, card)
                self._kept.remove(card)
            elif card in take and (lease := leases.take(name, self._holder)):
                with contextlib.suppress(OSError, subprocess.SubprocessError):  # it is then not leased
                    lease_keeper.start(self._sources, self._raylet, card, lease)
                    self._kept.add(card)

    def _cards(self, names: dict[str, str]) -> list[dict[str, Any]]:
        holders, waiting = leases.survey()
        cards = []
        for card, name in names.items():
            holder = holders.get(leases.key(name))
            ours = holder == self._holder and card in self._kept
            others = [other for other in waiting.get(leases.key(name), []) if other.holder != self._holder]
            first = min(others, default=None)
            facts: dict[str, Any] = {"id": card, "leased": ours, "holder": "" if ours else str(holder or "")}
            facts["claim"] = first and (first.queued, str(first.holder))
            cards.append({**facts, **self._health[card]})
        return cards

    def _ask_driver(self, oldest: float) -> None:
        now = time.monotonic()
        due = oldest < math.inf and now - self._surveyed > min(oldest, SURVEY_SECONDS)
        if not due and now - max(self._patrolled, self._surveyed) > PATROL_SECONDS:
            self._patrolled, due = (
                now,
                bool(now - self._surveyed > IDLE_SECONDS or self._computing or _jobs()),
            )
        if due and not self._thread.is_alive():
            self._thread = threading.Thread(target=self._survey, daemon=True)
            self._thread.start()

    def _survey(self) -> None:
        began = time.monotonic()
        names = dict(self._names)
        try:
            listed = gpu_health.survey(models=True)
            health = {card: _health(card, listed) for card in self._ids}
            for card in self._ids:
                names.update((card, one["uuid"]) for one in _find(card, listed) if one["uuid"])
        except Refusal as error:
            listed, health = [], {card: {"fault": str(error), "stranger": ""} for card in self._ids}
        computing = _computing(self._ids, listed)
        self._names = names
        self._health = health
        self._computing = computing
        self._surveyed = began


def _jobs() -> dict[str, set[int]]:
    return procs.jobs(os.environ.get(procs.MARK))


def _computing(ids: list[str], listed: list[CardHealth]) -> list[tuple[str, str, int]]:
    """Returns the submission, the card and the PID of each job's process on a card, Ray's or not."""
    named = {one["index"]: card for card in ids for one in _find(card, listed)}
    users = [(named.get(one["index"], str(one["index"])), user) for one in listed for user in one["users"]]
    jobs = _jobs() if users else {}
    return [(job, card, user["pid"]) for card, user in users for job in jobs if user["pid"] in jobs[job]]


def _take_over(holder: leases.Holder) -> socket.socket | None:
    """Kills this cluster's earlier holder, which might wake up and act on old orders.

    Returns the socket by which the next one finds this process.
    """
    for _ in range(100):
        post = leases.bind("holder", *holder)
        if post:
            post.listen(128)
            return post
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as line:
            line.settimeout(1)
            line.connect(leases.address("holder", *holder))
            pid, uid, _ = struct.unpack("3i", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if uid != os.getuid() or not pid:
                break
            os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)
    return None


def _find(card: str, listed: list[CardHealth]) -> list[CardHealth]:
    return [one for one in listed if card == str(one["index"]) or one["uuid"].startswith(card)]


def _health(card: str, listed: list[CardHealth]) -> dict[str, Any]:
    """A card that the driver does not list is taken for well, unless another is lost: it may be logical."""
    found = _find(card, listed)
    lost = [one["index"] for one in listed if one["fault"] == gpu_health.LOST]
    fault = found[0]["fault"] if found else gpu_health.LOST * bool(lost)
    if lost and card.isdigit() and int(card) > lost[0]:  # CUDA counts only the cards that it finds
        fault = fault or f"GPU {lost[0]} is off the bus, so this number may now mean another card"
    users = [_name(user) for one in found for user in one["users"]]
    exclusive = any(one.get("exclusive") for one in found)
    model = found[0].get("model") if found else None
    return {"fault": fault, "stranger": ", ".join(users), "exclusive": exclusive, "model": model}


def _name(user: GpuUser) -> str:
    return f"{user['user']}'s process {user['pid']}" if user["pid"] else "a hidden process"
