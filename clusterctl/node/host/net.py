"""A node's addresses and ports, and probes of the links between nodes."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import describe
from ..records import Interface

_listeners: list[socket.socket] = []


def interfaces() -> list[Interface]:
    return [_interface(socket.if_indextoname(index), ip, prefix) for index, ip, prefix in _addresses()]


def _interface(name: str, ip: str, prefix: int) -> Interface:
    speed = _number(name, "speed")
    mtu = _number(name, "mtu")
    carrier = _number(name, "carrier", unknown=1)
    return Interface(name=name, ip=ip, prefix=prefix, speed=speed, mtu=mtu, up=carrier == 1)


def _addresses() -> Iterator[tuple[int, str, int]]:
    """Yields every IPv4 address. It asks the kernel over netlink, since `ip` is not on every node."""
    get_addresses = 22
    dump_request = 0x301
    new_address = 20
    local_address = 2
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as link:
        link.settimeout(5)
        link.send(struct.pack("=IHHIIB7x", 24, get_addresses, dump_request, 1, 0, socket.AF_INET))
        while True:
            messages = link.recv(1 << 16)
            while messages:
                length, kind = struct.unpack_from("=IH", messages)
                if kind != new_address:
                    return
                prefix, index = struct.unpack_from("=xBxxI", messages, 16)
                fields = messages[24:length]
                messages = messages[(length + 3) & ~3 :]
                while fields:
                    size, field = struct.unpack_from("=HH", fields)
                    if field == local_address:
                        yield index, socket.inet_ntoa(fields[4:8]), prefix
                    fields = fields[(size + 3) & ~3 :]


def _number(interface: str, fact: str, unknown: int = 0) -> int:
    try:
        return max(0, int(Path("/sys/class/net", interface, fact).read_text()))
    except (OSError, ValueError):
        return unknown


def _bind(port: int) -> socket.socket:
    server = socket.socket()
    try:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.bind(("", port))
    except OSError:
        server.close()
        raise
    return server


def free_port() -> int:
    with _bind(0) as server:
        return server.getsockname()[1]


def reserve(ports: list[int | None]) -> tuple[int, socket.socket] | None:
    """Returns the first free port, and a socket that keeps other clusters off it while Ray starts."""
    for port in filter(None, ports):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0clusterctl port {port}")
            _bind(port).close()
            return port, claim
        except OSError:
            claim.close()
    return None


def listen(ports: list[int]) -> dict[str, Any]:
    """Answers `dial` on each port (0 for a high one) until `hang_up`. A port in use comes back as None.

    The greeting is random, so a caller can tell this node from another that has the same address.
    """
    greeting = os.urandom(8).hex()
    opened: list[int | None] = []
    for port in ports:
        try:
            server = _bind(port)
        except OSError:
            opened.append(None)
            continue
        server.listen(256)
        _listeners.append(server)
        opened.append(server.getsockname()[1])
        threading.Thread(target=_greet, args=(server, greeting.encode()), daemon=True).start()
    return {"greeting": greeting, "ports": opened}


def hang_up() -> None:
    while _listeners:
        with _listeners.pop() as server:
            server.shutdown(socket.SHUT_RDWR)


def _greet(server: socket.socket, greeting: bytes) -> None:
    with contextlib.suppress(OSError):
        while True:
            threading.Thread(target=_discard_input, args=(server.accept()[0], greeting), daemon=True).start()


def _discard_input(peer: socket.socket, greeting: bytes) -> None:
    with peer, contextlib.suppress(OSError):
        peer.settimeout(10)
        peer.sendall(greeting)
        while peer.recv(1 << 20):
            pass


def dial(targets: list[dict[str, Any]], seconds: float) -> list[dict[str, Any]]:
    """Connects to all {ip, port, greeting} at once. Each answer has `error`, or `delay` in seconds.

    With `flood`, a target is also sent data for that many seconds, and the answer has `rate` in bit/s.
    """
    answers: list[dict[str, Any]] = [{} for _ in targets]

    def attempt(index: int) -> None:
        try:
            answers[index] = _dial(seconds=seconds, **targets[index])
        except OSError as error:
            answers[index] = {"error": describe(error)}

    threads = [threading.Thread(target=attempt, args=(index,)) for index in range(len(targets))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return answers


def _dial(ip: str, port: int, greeting: str | None, seconds: float, flood: float = 0) -> dict[str, Any]:
    with socket.socket() as peer:
        peer.settimeout(seconds)
        began = time.perf_counter()
        peer.connect((ip, port))
        answer = {"delay": time.perf_counter() - began}
        if greeting and peer.recv(64) != greeting.encode():
            raise OSError("another machine answered")
        if flood:
            began = time.perf_counter()
            sent = 0
            block = bytes(1 << 17)
            try:
                while time.perf_counter() - began < flood:
                    sent += peer.send(block)
                peer.shutdown(socket.SHUT_WR)
                peer.recv(1)  # the other side closes when it has read everything
            except socket.timeout:
                return {**answer, "rate": 0}
            answer["rate"] = 8 * sent / (time.perf_counter() - began)
        return answer
