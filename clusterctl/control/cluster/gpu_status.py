"""Asks the nodes who has their GPUs. For `status` and `watch` it never prompts, and never waits long."""

import threading
import time
from dataclasses import dataclass, field

from clusterctl.common.config.inventory import Inventory
from clusterctl.control.ssh import openssh
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node.gpus import gpu_health, gpu_use
from clusterctl.node.gpus.gpu_use import GpuUse

WAIT_SECONDS = 8  # for the nodes' first answers
DRIVER_SECONDS = 6  # for one call of nvidia-smi
FRESH_SECONDS = 10
RETRY_SECONDS = 120  # after a failed login, since sshd bans those who fail often

Answer = tuple[list[GpuUse], str]  # the cards, or why they are not known


def ask(
    inventory: Inventory, host: Host, count: int | None, seconds: float = gpu_health.SECONDS
) -> gpu_use.NodeGpuUse:
    env = inventory.env | inventory.nodes[host.name].env
    cluster = inventory.cluster
    ignore = env.get(gpu_health.IGNORE, gpu_health.IGNORED)
    return host.remote(gpu_use.look)(cluster.name, cluster.address or cluster.name, count, ignore, seconds)


@dataclass
class GpuPoller:
    """Each node is asked in a thread and a session of its own, so that none holds up a command."""

    inventory: Inventory
    _answers: dict[str, Answer] = field(default_factory=dict)
    _due: dict[str, float] = field(default_factory=dict)

    def poll(self, counts: dict[str, int]) -> dict[str, Answer]:
        """Returns the latest answer of each node, given how many GPUs Ray has there."""
        now = time.monotonic()
        first = []
        for name, count in counts.items():
            if name not in self.inventory.managed:
                self._answers[name] = [], "clusterctl does not log in to it"
            elif self._due.get(name, now) <= now:
                thread = threading.Thread(target=self._ask, args=(name, count), daemon=True)
                first += [thread] * (name not in self._due)
                self._due[name] = float("inf")
                thread.start()
        for thread in first:
            thread.join(max(0, now + WAIT_SECONDS - time.monotonic()))
        return {name: self._answers.get(name, ([], f"no answer in {WAIT_SECONDS} s")) for name in counts}

    def _ask(self, name: str, count: int) -> None:
        host = Host(name, openssh.connect(self.inventory.login(name)))
        pause = FRESH_SECONDS
        try:
            use = ask(self.inventory, host, count, DRIVER_SECONDS)
            self._answers[name] = (use["cards"], use["fault"])
        except Error as error:
            self._answers[name] = ([], str(error).partition("\n")[0])
            pause = RETRY_SECONDS
        finally:
            host.close()
            self._due[name] = time.monotonic() + pause


def _user(user: gpu_health.GpuUser) -> str:
    if not user["pid"]:
        return "a hidden process"
    return f"{user['user']}'s {user['name']} (process {user['pid']})"


def describe(card: GpuUse) -> str:
    """Returns the card's state in words."""
    users = ", ".join(map(_user, card["users"]))
    words = {
        gpu_use.FAILED: f"failed: {card['fault']}",
        gpu_use.LEASED: card["holder"],
        gpu_use.OUTSIDE: f"outside clusterctl: {users}",
        gpu_use.OURS: f"ours, shared with {users}" if users else "ours",
    }.get(card["state"], card["state"])
    return f"{words}, {card['warning']}" if card["warning"] and not card["fault"] else words
