"""Lists a node's addresses, reserves ports, and tests the network links between nodes."""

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
    """Returns each IPv4 address of this node, with its network interface's name, speed, MTU and state."""
    return [_interface(socket.if_indextoname(index), ip, prefix) for index, ip, prefix in _addresses()]


def _interface(name: str, ip: str, prefix: int) -> Interface:
    speed = _number(name, "speed")
    mtu = _number(name, "mtu")
    carrier = _number(name, "carrier", unknown=1)
    return Interface(name=name, ip=ip, prefix=prefix, speed=speed, mtu=mtu, up=carrier == 1)


def _addresses() -> Iterator[tuple[int, str, int]]:
    """Yields the interface index, address and prefix length of every IPv4 address of this node.

    It asks the kernel over netlink, since the `ip` program is not on every node.
    """
    get_addresses = 22  # RTM_GETADDR
    dump_request = 0x301  # NLM_F_REQUEST | NLM_F_DUMP
    new_address = 20  # RTM_NEWADDR
    local_address = 2  # IFA_LOCAL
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
                messages = messages[(length + 3) & ~3 :]  # netlink pads to multiples of 4 bytes
                while fields:
                    size, field = struct.unpack_from("=HH", fields)
                    if field == local_address:
                        yield index, socket.inet_ntoa(fields[4:8]), prefix
                    fields = fields[(size + 3) & ~3 :]


def _number(interface: str, fact: str, unknown: int = 0) -> int:
    """Reads a number about a network interface from /sys/class/net. Returns `unknown` if that fails."""
    try:
        return max(0, int(Path("/sys/class/net", interface, fact).read_text()))
    except (OSError, ValueError):
        return unknown


def _bind(port: int) -> socket.socket:
    """Returns a TCP socket that is bound to `port` on all addresses. Raises OSError if the port is in use."""
    server = socket.socket()
    try:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.bind(("", port))
    except OSError:
        server.close()
        raise
    return server


def free_port() -> int:
    """Returns a TCP port that is free at this moment."""
    with _bind(0) as server:
        return server.getsockname()[1]


def reserve(ports: list[int | None]) -> tuple[int, socket.socket] | None:
    """Reserves the first free one of `ports`. Returns the port and its reservation, or None if all are taken.

    The reservation is a Unix socket. While it is open, other clusters do not choose the port, so Ray has time
    to start.
    """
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
    """Opens test listeners on `ports`, for other nodes to `dial` until `hang_up`. Port 0 means any free port.

    Returns the opened ports, with None for a port in use, and the greeting that each listener sends. The
    greeting is random, so that a caller can tell this node from another that has the same address.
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
    """Closes all the test listeners that `listen` has opened."""
    while _listeners:
        with _listeners.pop() as server:
            server.shutdown(socket.SHUT_RDWR)


def _greet(server: socket.socket, greeting: bytes) -> None:
    """Accepts connections on a test listener until it closes, and serves each in its own thread."""
    with contextlib.suppress(OSError):
        while True:
            peer, _ = server.accept()
            threading.Thread(target=_discard_input, args=(peer, greeting), daemon=True).start()


def _discard_input(peer: socket.socket, greeting: bytes) -> None:
    """Sends the greeting on a test connection, and then reads and discards all that the peer sends."""
    with peer, contextlib.suppress(OSError):
        peer.settimeout(10)
        peer.sendall(greeting)
        while peer.recv(1 << 20):
            pass


def dial(targets: list[dict[str, Any]], seconds: float) -> list[dict[str, Any]]:
    """Tests connections to other nodes' listeners, all at once. Each target has `ip`, `port` and `greeting`.

    Each answer has either an `error`, or the `delay` of connecting in seconds. A target with `flood` is also
    sent data for that many seconds, and its answer has the `rate` in bit/s.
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
    """Tests one connection for `dial`. Raises OSError if it fails, or if the greeting is not the expected
    one.
    """
    with socket.socket() as peer:
        peer.settimeout(seconds)
        began = time.perf_counter()
        peer.connect((ip, port))
        answer = {"delay": time.perf_counter() - began}
        if greeting and peer.recv(64) != greeting.encode():
            raise OSError("another machine answered")
        if flood:
            answer["rate"] = _measure_rate(peer, flood)
        return answer


def _measure_rate(peer: socket.socket, seconds: float) -> float:
    """Sends data to `peer` for `seconds`, and returns the throughput in bit/s, or 0 if the link stalls."""
    began = time.perf_counter()
    sent = 0
    block = bytes(1 << 17)
    try:
        while time.perf_counter() - began < seconds:
            sent += peer.send(block)
        peer.shutdown(socket.SHUT_WR)
        peer.recv(1)  # the other side closes when it has read everything
    except socket.timeout:
        return 0
    return 8 * sent / (time.perf_counter() - began)
