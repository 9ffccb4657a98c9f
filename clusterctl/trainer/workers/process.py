"""The Ray actor in which a plain class runs. It can start, and import, before the driver knows the class.

Ray turns a constructor's error into plain text, so the class is built by a call too.
"""

import gc
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray

from clusterctl.errors import Error
from clusterctl.node.host import net
from clusterctl.node.jobs import stacks
from clusterctl.trainer.workers.slot import Slot, locate


@contextmanager
def importing() -> Iterator[None]:
    """Large libraries make millions of objects that stay, which the garbage collector need not scan."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def check_cancelled() -> None:
    """Raises if the driver has cancelled the call that this actor is running."""
    if ray.is_initialized():
        context = ray.get_runtime_context()
        if context.get_actor_id() and context.is_canceled():
            raise Error("the call was cancelled")


class WorkerProcess:
    def __init__(self, variables: dict[str, str], name: str) -> None:
        os.environ.update(variables)
        stacks.set_name(name)
        self.held: Any = None

    def locate(self, bundle: int) -> Slot:
        return locate(bundle)

    def set_variables(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)

    def import_modules(self, names: list[str]) -> None:
        with importing():
            for name in names:
                importlib.import_module(name)

    def call(self, kind: type[Any], method: str, *args: Any, **named: Any) -> Any:
        if self.held is None:
            _use_the_nodes_address()
            self.held = object.__new__(kind)
        if method == "construct":
            return self.held.__init__(*args[0])
        return getattr(self.held, method)(*args, **named)


@dataclass
class Member:
    """A handle of a `WorkerProcess`, on which the methods of `kind` are called as those of an actor."""

    actor: Any
    kind: type

    def __getattr__(self, method: str) -> "_RemoteMethod":
        if method.startswith("_"):
            raise AttributeError(method)
        return _RemoteMethod(self.actor.call, (self.kind, method))


@dataclass
class _RemoteMethod:
    call: Any
    first: tuple[type, str]

    def options(self, **options: Any) -> "_RemoteMethod":
        return _RemoteMethod(self.call.options(**options), self.first)

    def remote(self, *args: Any, **named: Any) -> Any:
        return self.call.remote(*self.first, *args, **named)


def _use_the_nodes_address() -> None:
    """Binds Gloo, NCCL and vLLM to Ray's address. On a cluster we did not start, they use the hostname."""
    ip = ray.util.get_node_ip_address()
    os.environ.setdefault("VLLM_HOST_IP", ip)
    for interface in net.interfaces():
        if interface["ip"] == ip:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface["name"])
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface['name']}")
