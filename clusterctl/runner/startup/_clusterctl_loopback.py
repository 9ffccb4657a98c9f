"""Makes torch's TCP store listen on loopback, in any Python of a job that lies on one node.

The store listens on every interface, whatever address it is given, unless it is handed an open socket.
A trainer's worker learns that it lies on one node only after its imports, so the variable is read late.
"""

import os
import sys

LOOPBACK = "127.0.0.1"


class TorchImport:
    """An import hook that confines torch's TCP store to loopback, once torch has defined the store.

    It is an entry of `sys.meta_path`, but never finds a module itself.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch.distributed.rendezvous":
            store = getattr(sys.modules.get("torch.distributed"), "TCPStore", None)
            if store and "master_listen_fd" in (store.__init__.__doc__ or ""):
                _confine(store)


def _confine(store: "type") -> None:
    """Wraps the store's constructor, so that a store on this host uses loopback if the job asks for that."""
    import socket  # only now, since every Python of the job imports this module

    construct = store.__init__  # type: ignore[misc]
    own_names = ("localhost", os.uname().nodename.partition(".")[0])

    def on_loopback(
        self: object,
        host_name: str,
        port: int,
        world_size: object = None,
        is_master: bool = False,
        *more: object,
        **named: object,
    ) -> None:
        is_local = host_name.startswith("127.") or host_name.partition(".")[0] in own_names
        has_socket = len(more) > 3 or named.get("master_listen_fd") is not None
        if is_local and not has_socket and os.environ.get("CLUSTERCTL_LOOPBACK") == "1":
            host_name = LOOPBACK
            if is_master:
                try:
                    listener = socket.create_server((LOOPBACK, port))
                except OSError:  # torch shares a server that this process has, or reports the port as taken
                    pass
                else:
                    port = listener.getsockname()[1]
                    named["master_listen_fd"] = listener.detach()
        construct(self, host_name, port, world_size, is_master, *more, **named)

    store.__init__ = on_loopback  # type: ignore[misc]
