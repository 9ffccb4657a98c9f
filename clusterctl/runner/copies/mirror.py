"""Lends a run folder to the nodes that do not share its disk. recall.py brings their work back.

Before a try starts, the folder has the work of the try before it, or has set that aside. So older work is
never put over newer, in either direction. node/runs/working_copy.py is the nodes' side.
"""

import contextlib
import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from clusterctl.common.runfolder import protocol, working_copies
from clusterctl.common.runfolder.spec import STACKS
from clusterctl.common.runfolder.working_copies import AHEAD, STANDBY, SUPERSEDED, WorkingCopy
from clusterctl.node import Refusal
from clusterctl.node.files import copier, file_io
from clusterctl.node.host import procs
from clusterctl.node.runs import history_order, run_state, working_copy
from clusterctl.node.runs.working_copy import Site, stamp
from clusterctl.runner import nodes
from clusterctl.runner.copies.recall import FAILURES, Reach, Recall, entries_of, through_ray
from clusterctl.runner.record.trackers import TENSORBOARD

NOT_SENT = (
    *(protocol.CODE, protocol.LOG, protocol.STATE, protocol.ATTEMPTS, protocol.RANKS, protocol.STOP),
    *(TENSORBOARD, STACKS, working_copies.SUPERSEDED_FOLDER),
)
LIVE_FILES = (protocol.METRICS, protocol.SAMPLES)

Written = dict[str, dict[str, bool]]  # each live node's files, and whether this try has written each


class Mirror:
    """The copies of one try."""

    def __init__(self, folder: Path, reach: Reach = through_ray) -> None:
        self.folder = folder
        self.recall = Recall(folder, reach)
        self._reach = reach
        self._token = secrets.token_hex(4)
        self._lent: list[WorkingCopy] = []  # by rank
        self._requests: dict[str, bytes] = {}  # to stop, as each node has it

    def lend(self, ranks: Sequence[str], only: tuple[str, ...] = ()) -> dict[str, str]:
        """Send the folder to the node of each rank, and return its path on each node.

        All that a try changes in such a copy is the run's work. With `only`, just those entries are sent,
        each copy has the folder's own path, and nothing comes back but what is claimed.
        """
        self.recall.take_over()
        roots = {node: self._take(node, ranks.index(node), whole=not only) for node in dict.fromkeys(ranks)}
        file_io.delete(self.folder / protocol.ERROR)  # an earlier try's
        for copy in self._lent:
            self._fill(copy, only)
        if self._lent:
            taken = {(copy["node"], copy["root"]) for copy in self._lent}
            kept = [
                one for one in working_copies.read(self.folder) if (one["node"], one["root"]) not in taken
            ]
            working_copies.write(self.folder, [*kept, *self._lent])
        return roots

    def _take(self, node: str, rank: int, whole: bool) -> str:
        """Returns the folder's path on the node."""
        own = working_copy.marker(self.folder).get("token", "")  # a placed driver lends a copy of its copy
        if not own and not history_order.is_run_folder(self.folder):  # a node could not tell it from a copy
            raise Refusal(f"{self.folder} has been deleted")
        submission = os.environ[procs.RUN_MARK] if own else run_state.read(self.folder).get("submission")
        site = self._reach(node)(working_copy.find_site)(str(self.folder), submission, own, whole)
        if not site:
            return str(self.folder)
        if site["token"] != self._token:  # or it shares the disk of a node before it
            copy = WorkingCopy(
                node=node,
                root=site["root"],
                token=self._token,
                rank=rank if whole else 0,
                whole=whole,
                state=AHEAD if whole else STANDBY,
            )
            self._rescue(copy, site)
            self._reach(node)(working_copy.take)(copy["root"], self._token, whole)
            self._lent.append(copy)
        return site["root"]

    def _rescue(self, copy: WorkingCopy, site: Site) -> None:
        """Bring back any work that is still at the site, which `copy` is about to take."""
        states = [one["state"] for one in working_copies.read(self.folder) if one["token"] == site["token"]]
        old = copy | {"token": site["token"] or self._token, "whole": site["whole"], "rank": 0}
        if SUPERSEDED in states:
            self.recall.bring_back(old | {"state": SUPERSEDED}, deletes=False)
        is_unrecorded = not states if site["whole"] else copy["whole"]
        if is_unrecorded:
            left = self._reach(copy["node"])(working_copy.leftovers)(copy["root"])
            work, state = working_copies.unrecorded(left, entries_of(self.folder))
            self.recall.receive(old | {"state": state}, work, deletes=False)

    def _fill(self, copy: WorkingCopy, only: tuple[str, ...]) -> None:
        present = entries_of(self.folder, only)
        own = working_copies.own_entries(copy, present)
        common = {
            name: entry
            for name, entry in present.items()
            if name.partition("/")[0] not in NOT_SENT and not working_copies.is_hidden_by(own, name)
        }
        entries = common | own
        there = self._reach(copy["node"], nodes.size_of(entries))
        root = copy["root"]
        if copy["whole"]:
            there(working_copy.clear)(root, {name: entry["kind"] for name, entry in entries.items()})
        for source, part in ((self.folder / working_copies.own_folder(copy), own), (self.folder, common)):
            result = copier.copy(copier.CopySource(source), copier.CopyTarget(root, there), part)
            result.require(but=[copier.VANISHED])
        there(working_copy.start)(root, {name: stamp(entry) for name, entry in entries.items()})

    def relay_stop(self) -> bool:
        """Returns whether the run has been asked to stop."""
        if not (self.folder / protocol.STOP).exists():
            return False
        request = file_io.contents(self.folder / protocol.STOP)
        for copy in (copy for copy in self._lent if self._requests.get(copy["node"]) != request):
            with contextlib.suppress(*FAILURES):  # the next call tries again
                self._reach(copy["node"])(file_io.write)(f"{copy['root']}/{protocol.STOP}", request)
                self._requests[copy["node"]] = request
        return True

    def follow(self) -> None:
        """Copy the lines that rank 0 has added to its records."""
        for copy in (copy for copy in self._lent if copy["rank"] == 0):
            with contextlib.suppress(*FAILURES):  # a full disk on the head is no reason to end the job
                source = copier.CopySource(copy["root"], self._reach(copy["node"]))
                copier.follow(source, copier.CopyTarget(self.folder), LIVE_FILES)

    def written(self) -> Written:
        live = [copy for copy in self._lent if not self.recall.is_away(copy)]  # an idle one may have left
        return {copy["node"]: self._reach(copy["node"])(working_copy.written)(copy["root"]) for copy in live}

    def claim(self, names: Mapping[str, list[str]]) -> None:
        """End the loan of partial copies, and bring back these files of each node.

        If that fails, `fetch` finds them where they are.
        """
        for copy in (copy for copy in self._lent if names.get(copy["node"])):
            self._reach(copy["node"])(working_copy.claim)(copy["root"], names[copy["node"]])
            self.recall.claimed(copy)
        stranded = self.recall.all(release=True)
        if stranded:
            raise Refusal(stranded)
