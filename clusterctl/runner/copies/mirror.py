"""Sends working copies of a run folder to the nodes that do not share its disk.

recall.py brings their changes back. Before a try starts, the run folder has either received the work of the
previous try or set that work aside. So older work never overwrites newer work, in either direction.
node/runs/working_copy.py is the nodes' side.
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
from clusterctl.node.files import copier, endpoints, file_io
from clusterctl.node.host import procs
from clusterctl.node.runs import history_order, run_state, working_copy
from clusterctl.node.runs.working_copy import CopyLocation, stamp
from clusterctl.runner import nodes
from clusterctl.runner.copies.recall import FAILURES, Reach, Recall, entries_of, through_ray
from clusterctl.runner.record.trackers import TENSORBOARD

NOT_SENT = (
    protocol.CODE,
    protocol.LOG,
    protocol.STATE,
    protocol.ATTEMPTS,
    protocol.RANKS,
    protocol.STOP,
    TENSORBOARD,
    STACKS,
    working_copies.SUPERSEDED_FOLDER,
)
LIVE_FILES = (protocol.METRICS, protocol.SAMPLES)

Written = dict[str, dict[str, bool]]  # each live node's files, and whether this try has written each


class Mirror:
    """The working copies of a run folder on other nodes, for one try of the job."""

    def __init__(self, folder: Path, reach: Reach = through_ray) -> None:
        self.folder = folder
        self.recall = Recall(folder, reach)
        self._reach = reach
        self._token = secrets.token_hex(4)
        self._lent: list[WorkingCopy] = []  # by rank
        self._requests: dict[str, bytes] = {}  # the stop request that each node was last sent

    def lend(self, ranks: Sequence[str], only: tuple[str, ...] = ()) -> dict[str, str]:
        """Sends the run folder to the node of each rank, and returns the folder's path on each node.

        Everything that the try changes in such a copy counts as the run's work. With `only`, the copies are
        partial: just those entries are sent, each copy has the same path as the run folder, and only the
        files passed to `claim` come back.
        """
        self.recall.take_over()
        roots = {node: self._take(node, ranks.index(node), whole=not only) for node in dict.fromkeys(ranks)}
        file_io.delete(self.folder / protocol.ERROR)  # an earlier try's
        for copy in self._lent:
            self._fill(copy, only)

        if self._lent:
            taken = {(copy["node"], copy["root"]) for copy in self._lent}
            kept = [
                other
                for other in working_copies.read(self.folder)
                if (other["node"], other["root"]) not in taken
            ]
            working_copies.write(self.folder, [*kept, *self._lent])
        return roots

    def _take(self, node: str, rank: int, whole: bool) -> str:
        """Reserves a folder on a node for this try's working copy, and returns its path.

        If the node shares the run folder's disk, that path is the run folder itself.
        """
        own = working_copy.marker(self.folder).get("token", "")  # a placed driver lends a copy of its copy
        if not own and not history_order.is_run_folder(self.folder):  # a node could not tell it from a copy
            raise Refusal(f"{self.folder} has been deleted")

        submission = os.environ[procs.RUN_MARK] if own else run_state.read(self.folder).get("submission")
        location = self._reach(node)(working_copy.find_location)(str(self.folder), submission, own, whole)
        if not location:
            return str(self.folder)
        if location["token"] != self._token:  # otherwise an earlier node with the same disk has the copy
            copy = WorkingCopy(
                node=node,
                root=location["root"],
                token=self._token,
                rank=rank if whole else 0,
                whole=whole,
                state=AHEAD if whole else STANDBY,
            )
            self._rescue(copy, location)
            self._reach(node)(working_copy.take)(copy["root"], self._token, whole)
            self._lent.append(copy)
        return location["root"]

    def _rescue(self, copy: WorkingCopy, location: CopyLocation) -> None:
        """Fetches any work that an earlier try left in the folder which `copy` is about to reuse."""
        states = [
            other["state"]
            for other in working_copies.read(self.folder)
            if other["token"] == location["token"]
        ]
        old = copy | {"token": location["token"] or self._token, "whole": location["whole"], "rank": 0}
        if SUPERSEDED in states:
            self.recall.bring_back(old | {"state": SUPERSEDED}, deletes=False)

        is_unrecorded = not states if location["whole"] else copy["whole"]
        if is_unrecorded:
            left = self._reach(copy["node"])(working_copy.leftovers)(copy["root"])
            work, state = working_copies.unrecorded(left, entries_of(self.folder))
            self.recall.receive(old | {"state": state}, work, deletes=False)

    def _fill(self, copy: WorkingCopy, only: tuple[str, ...]) -> None:
        """Copies the run folder's files into a working copy, and records on its node what was sent."""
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
            result = copier.copy(endpoints.CopySource(source), endpoints.CopyTarget(root, there), part)
            result.require(but=[copier.VANISHED])
        there(working_copy.start)(root, {name: stamp(entry) for name, entry in entries.items()})

    def relay_stop(self) -> bool:
        """Passes a stop request on to each working copy. Returns whether the run has been asked to stop."""
        if not (self.folder / protocol.STOP).exists():
            return False
        request = file_io.contents(self.folder / protocol.STOP)
        for copy in self._lent:
            if self._requests.get(copy["node"]) == request:
                continue
            with contextlib.suppress(*FAILURES):  # the next call tries again
                self._reach(copy["node"])(file_io.write)(f"{copy['root']}/{protocol.STOP}", request)
                self._requests[copy["node"]] = request
        return True

    def follow(self) -> None:
        """Copies the new lines of rank 0's metrics and samples to the run folder."""
        for copy in self._lent:
            if copy["rank"] != 0:
                continue
            with contextlib.suppress(*FAILURES):  # a full disk on the head is no reason to end the job
                source = endpoints.CopySource(copy["root"], self._reach(copy["node"]))
                copier.follow(source, endpoints.CopyTarget(self.folder), LIVE_FILES)

    def written(self) -> Written:
        """Returns the files in each live node's working copy, and for each file whether this try wrote it."""
        live = [copy for copy in self._lent if not self.recall.is_away(copy)]  # an idle node may have left
        return {copy["node"]: self._reach(copy["node"])(working_copy.written)(copy["root"]) for copy in live}

    def claim(self, names: Mapping[str, list[str]]) -> None:
        """Fetches the named files from each node's partial working copy, and then deletes the copies.

        If that fails, it raises a Refusal, and `clusterctl fetch` can get the files from their nodes.
        """
        for copy in self._lent:
            if not names.get(copy["node"]):
                continue
            self._reach(copy["node"])(working_copy.claim)(copy["root"], names[copy["node"]])
            self.recall.claimed(copy)

        stranded = self.recall.all(release=True)
        if stranded:
            raise Refusal(stranded)
