"""Asks the nodes who is using their GPUs.

For `status` and `watch`, it never prompts for a login and never waits long.
"""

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
FRESH_SECONDS = 10  # for which a node's answer is reused
RETRY_SECONDS = 120  # after a failed login, since sshd bans clients that fail often

Answer = tuple[list[GpuUse], str]  # the state of a node's GPUs, or the reason why it is not known


def ask(
    inventory: Inventory, host: Host, count: int | None, seconds: float = gpu_health.SECONDS
) -> gpu_use.NodeGpuUse:
    """Returns the health and the users of one node's GPUs.

    `count` is the number of GPUs that Ray has there, if known.
    """
    env = inventory.env | inventory.nodes[host.name].env
    cluster = inventory.cluster
    ignore = env.get(gpu_health.IGNORE, gpu_health.IGNORED)
    return host.remote(gpu_use.look)(cluster.name, cluster.address or cluster.name, count, ignore, seconds)


@dataclass
class GpuPoller:
    """Polls the nodes for the state of their GPUs, and caches the answers.

    Each node is asked in its own thread and SSH session, so that a slow node does not hold up a command.
    """

    inventory: Inventory
    _answers: dict[str, Answer] = field(default_factory=dict)
    _due: dict[str, float] = field(default_factory=dict)

    def poll(self, counts: dict[str, int]) -> dict[str, Answer]:
        """Returns each node's latest answer about its GPUs, and asks again where that answer is old.

        `counts` holds the number of GPUs that Ray has on each node. Only a node's first answer is waited for.
        """
        now = time.monotonic()
        first_requests = []
        for name, count in counts.items():
            if name not in self.inventory.managed:
                self._answers[name] = ([], "clusterctl does not log in to it")
            elif self._due.get(name, now) <= now:
                thread = threading.Thread(target=self._ask, args=(name, count), daemon=True)
                if name not in self._due:
                    first_requests.append(thread)
                self._due[name] = float("inf")  # until the thread has its answer
                thread.start()

        for thread in first_requests:
            thread.join(max(0, now + WAIT_SECONDS - time.monotonic()))

        no_answer: Answer = ([], f"no answer in {WAIT_SECONDS} s")
        return {name: self._answers.get(name, no_answer) for name in counts}

    def _ask(self, name: str, count: int) -> None:
        """Asks one node about its GPUs in a new SSH session, and stores the answer and the
        time of the next poll.
        """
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


def describe(gpu: GpuUse) -> str:
    """Returns a GPU's state as `status` shows it: for example who holds the GPU, or why it has failed."""
    users = ", ".join(map(_user, gpu["users"]))
    descriptions = {
        gpu_use.FAILED: f"failed: {gpu['fault']}",
        gpu_use.LEASED: gpu["holder"],
        gpu_use.OUTSIDE: f"outside clusterctl: {users}",
        gpu_use.OURS: f"ours, shared with {users}" if users else "ours",
    }
    description = descriptions.get(gpu["state"], gpu["state"])
    if gpu["warning"] and not gpu["fault"]:
        return f"{description}, {gpu['warning']}"
    return description
