"""Keeps a Ray worker off a GPU that its cluster has not leased.

A node that has just joined offers Ray all its cards, until the GPU broker has withheld them. A task that was
waiting for one would get there first.
"""

import os
import sys

WAIT_SECONDS = 10  # for the broker to lease the card, as it does if no other cluster has it


class RayImport:
    """An entry of `sys.meta_path` that finds no module. It only notices when Ray's utilities are loaded."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        utils = sys.modules.get("ray._private.utils")
        assign = getattr(utils, "set_visible_accelerator_ids", None)  # called before each task and actor
        if not assign or assign.__module__ == __name__:
            return

        def assign_if_leased() -> object:
            _await_leases()
            return assign()

        utils.set_visible_accelerator_ids = assign_if_leased  # type: ignore[union-attr]


def _await_leases() -> None:
    cards = sys.modules["ray"].get_runtime_context().get_accelerator_ids().get("GPU")
    if not cards:
        return
    import time

    from clusterctl.node.gpus import lease_keeper
    from clusterctl.node.host import procs
    from clusterctl.node.jobs import boot

    raylet = str(procs.identity(boot.raylet()))
    deadline = time.monotonic() + WAIT_SECONDS
    while missing := [card for card in cards if not lease_keeper.exist(raylet, card)]:
        if time.monotonic() > deadline:
            where = f"{os.uname().nodename}'s GPU {missing[0]}"
            print(f"Ray gave this process {where}, which the job has not leased", file=sys.stderr, flush=True)
            os._exit(1)
        time.sleep(0.2)
