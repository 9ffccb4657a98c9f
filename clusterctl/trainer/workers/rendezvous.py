"""The TCP store at which data-parallel ranks meet. Rank 0 serves it, on its node's address alone."""

import ctypes
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from torch.distributed import TCPStore


def listen(ip: str, timeout: float) -> TCPStore:
    """Serves a store on a free port of this address."""
    listener = socket.create_server((ip, 0))
    with _without_dns():
        return TCPStore(
            ip,
            listener.getsockname()[1],
            is_master=True,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )


def connect(ip: str, port: int, timeout: float) -> TCPStore:
    """Connects to the store that rank 0 serves."""
    with _without_dns():
        return TCPStore(ip, port, timeout=timedelta(seconds=timeout))


@contextmanager
def _without_dns() -> Iterator[None]:
    """Makes this thread's DNS look-ups fail at once, by setting `_res.retry` of resolv.h to 0.

    torch asks DNS for the name of its peer, only to log it, and stalls where no server answers. After one
    failed look-up it makes no more.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "__res_init"):  # not glibc
        yield
        return
    libc.__res_init()
    libc.__res_state.restype = ctypes.POINTER(ctypes.c_int)
    state = libc.__res_state()
    retries = state[1]  # `retry` is the second int of the struct
    state[1] = 0
    try:
        yield
    finally:
        state[1] = retries
