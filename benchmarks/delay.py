"""`delay.py HOST PORT MS`: an SSH ProxyCommand that adds MS to each round trip, the TCP handshake's too."""

import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable


def carry(read: Callable[[], bytes], write: Callable[[bytes], object], seconds: float) -> None:
    held: queue.Queue[tuple[float, bytes]] = queue.Queue()

    def take() -> None:
        for data in iter(read, b""):
            held.put((time.monotonic() + seconds, data))
        held.put((0, b""))

    threading.Thread(target=take, daemon=True).start()
    while True:
        due, data = held.get()
        if not data:
            os._exit(0)
        time.sleep(max(0, due - time.monotonic()))
        write(data)


if __name__ == "__main__":
    round_trip = int(sys.argv[3]) / 1000
    time.sleep(round_trip)
    peer = socket.create_connection((sys.argv[1], int(sys.argv[2])))
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    outward = (lambda: os.read(0, 1 << 16), peer.sendall, round_trip / 2)
    threading.Thread(target=carry, args=outward, daemon=True).start()
    carry(lambda: peer.recv(1 << 16), lambda data: os.write(1, data), round_trip / 2)
