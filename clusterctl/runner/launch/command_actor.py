"""A Ray actor that holds resources on its node, and runs one command there."""

import os
import select
import sys
import time
from pathlib import Path
from signal import SIGKILL
from typing import TypedDict

import ray

from clusterctl.node.host import net
from clusterctl.node.jobs import subreaper
from clusterctl.runner import secrets

VISIBLE = {"GPU": "CUDA_VISIBLE_DEVICES", "NPU": "ASCEND_RT_VISIBLE_DEVICES"}
POLL_SECONDS = 0.5
KILL_SECONDS = 40
MAX_OUTPUT = 1 << 20  # in one reply


class ActorLocation(TypedDict):
    """Where Ray has placed a CommandActor, and which devices the actor holds."""

    node: str  # Ray's ID
    head: bool
    ip: str
    port: int  # a free port, for the ranks' rendezvous
    devices: dict[str, list[str]]  # the IDs that the actor holds, by kind


class CommandActor:
    """A Ray actor that holds one bundle's resources, runs one command with them, and relays its output."""

    def __init__(self) -> None:
        self._process: subreaper.Command | None = None
        self._rest = b""

    def locate(self) -> ActorLocation:
        """Returns the actor's node and devices, and a free port on that node."""
        context = ray.get_runtime_context()
        node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        return {
            "node": node["NodeID"],
            "head": "node:__internal_head__" in node["Resources"],
            "ip": node["NodeManagerAddress"],
            "port": net.free_port(),
            "devices": context.get_accelerator_ids(),
        }

    def start(self, command: list[str], variables: dict[str, str]) -> None:
        """Starts the command with the job's secrets and `variables`. The word `python` means Ray's Python."""
        secrets.load()
        env = _network() | os.environ | variables
        env["PATH"] = f"{Path(sys.executable).parent}:{env.get('PATH', os.defpath)}"
        program = sys.executable if command[0] == "python" else command[0]
        self._process = subreaper.Command([program, *command[1:]], env)

    def poll(self) -> tuple[bytes, int | None]:
        """Returns the whole lines that the command printed since the last call, and its exit status.

        The status is None until the command has ended and all of its output has been returned.
        """
        assert self._process
        pipe = self._process.output.fileno()
        deadline = time.monotonic() + POLL_SECONDS
        code = self._process.wait(0)
        output = self._rest

        while len(output) < MAX_OUTPUT:
            wait = 0 if code is not None else max(0, deadline - time.monotonic())
            if not select.select([pipe], [], [], wait)[0]:
                break
            piece = os.read(pipe, 1 << 16)
            if not piece:
                code = self._process.wait(wait)
                break
            output += piece
        else:
            code = None  # there may be more

        last_line_end = max(output.rfind(b"\n"), output.rfind(b"\r")) + 1
        end = last_line_end if code is None else len(output)
        if not end and len(output) >= MAX_OUTPUT:  # one very long line
            end = len(output)
        self._rest = output[end:]
        return output[:end], code

    def send(self, signal: int) -> None:
        """Sends a signal to the command's processes. After SIGKILL, it waits until they are gone."""
        if self._process:
            self._process.send(signal)
            self._process.wait(KILL_SECONDS if signal == SIGKILL else 0)


def _network() -> dict[str, str]:
    """Returns the variables that tell Gloo and NCCL to use the network interface of Ray's address.

    On a cluster that was started by hand, they might otherwise pick loopback.
    """
    ip = ray.util.get_node_ip_address()
    names = [interface["name"] for interface in net.interfaces() if interface["ip"] == ip]
    return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), names[0]) if names else {}
