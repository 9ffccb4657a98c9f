"""A Ray actor that holds resources on its node, and runs one command there."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import ray

from clusterctl.node import net
from clusterctl.runner import secrets

VISIBLE = {"GPU": "CUDA_VISIBLE_DEVICES", "NPU": "ASCEND_RT_VISIBLE_DEVICES"}
POLL_SECONDS = 0.5
MAX_OUTPUT = 1 << 20  # in one reply


class Seat:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._rest = b""

    def locate(self) -> dict[str, Any]:
        context = ray.get_runtime_context()
        with socket.create_server(("", 0)) as probe:
            port = probe.getsockname()[1]
        node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        return {
            "node": node["NodeID"],
            "head": "node:__internal_head__" in node["Resources"],
            "ip": node["NodeManagerAddress"],
            "port": port,
            "devices": context.get_accelerator_ids(),
        }

    def start(self, command: list[str], variables: dict[str, str]) -> None:
        secrets.load()
        env = _network() | os.environ | variables
        env["PATH"] = f"{Path(sys.executable).parent}:{env.get('PATH', os.defpath)}"
        self._process = subprocess.Popen(
            [sys.executable if command[0] == "python" else command[0], *command[1:]],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        # However this actor ends, the pipe closes, and the command's processes go too.
        guard = f"(read -r _ <&3; kill -9 -{self._process.pid}) & exit"
        self._guard = subprocess.Popen(
            ["sh", "-c", f"exec 3<&0; {guard}"], stdin=subprocess.PIPE, start_new_session=True
        )

    def poll(self) -> tuple[bytes, int | None]:
        """The whole lines that it has printed since the last call, and its status once it has ended."""
        assert self._process and self._process.stdout
        pipe, deadline = self._process.stdout.fileno(), time.monotonic() + POLL_SECONDS
        code, output = self._process.poll(), self._rest
        while len(output) < MAX_OUTPUT:
            wait = 0 if code is not None else max(0, deadline - time.monotonic())
            if not select.select([pipe], [], [], wait)[0]:
                break
            if not (piece := os.read(pipe, 1 << 16)):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    code = self._process.wait(wait)
                break
            output += piece
        else:
            code = None  # there may be more
        end = len(output) if code is not None else max(output.rfind(b"\n"), output.rfind(b"\r")) + 1
        end = end or len(output) * (len(output) >= MAX_OUTPUT)
        self._rest = output[end:]
        return output[:end], code

    def send(self, signal: int) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal)


def _network() -> dict[str, str]:
    """On a cluster started by hand these are not set, and the host's name may resolve to loopback."""
    ip = ray.util.get_node_ip_address()
    names = [interface["name"] for interface in net.interfaces() if interface["ip"] == ip]
    return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), names[0]) if names else {}
