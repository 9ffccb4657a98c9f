"""Chooses how the policy's weights reach the engines, and checks after each sync that they did."""

from clusterctl.common.config.train_job import SamplingJob
from clusterctl.common.runfolder.records import Metrics
from clusterctl.errors import Error
from clusterctl.trainer.sampling import Backend, Sampler, WeightForm, vllm, vllm_transfer
from clusterctl.trainer.sampling.patch_sender import EngineNode
from clusterctl.trainer.workers import precision
from clusterctl.trainer.workers.actors import ActorGroup
from clusterctl.trainer.workers.learner import Learner
from clusterctl.trainer.workers.slot import Slot


def wants_patches(job: SamplingJob, form: WeightForm, learners: list[Slot], engines: list[Slot]) -> bool:
    """Returns whether a sync should send only the values that changed, and not whole tensors.

    An adapter is small, and all of it changes. Within a node, whole tensors are faster than patches.
    """
    if job.placement.mode != "split" or form == "adapter":
        return False
    if job.rollout.weight_transfer == "auto":
        return any(engine.node_id != learners[0].node_id for engine in engines)
    return job.rollout.weight_transfer == "patches"


def sender_ranks(learners: list[Slot], engines: list[Slot]) -> list[int]:
    """Returns the rank from which each engine gets whole tensors: the first on its node, or else 0."""
    first_rank_on: dict[str, int] = {}
    for rank, slot in enumerate(learners):
        first_rank_on.setdefault(slot.node_id, rank)
    return [first_rank_on.get(engine.node_id, 0) for engine in engines]


class WeightRoute:
    """The connection by which the learners send the policy's weights to the engines."""

    def __init__(
        self, job: SamplingJob, backend: Backend, learners: ActorGroup[Learner], engines: ActorGroup[Sampler]
    ) -> None:
        """Connects the learners to the engines."""
        self.learners = learners
        self.engines = engines
        self.metrics: Metrics = {}  # of the last sync
        self.sender_ranks = [0] * len(engines)  # the rank that sends to each engine

        form = precision.common_form(engines)
        self.by_patches = False
        if wants_patches(job, form, learners.slots, engines.slots):
            self.by_patches = learners.run(Learner.connect_by_patches, self._nodes(), form)[0]
        if not self.by_patches:
            self._connect_whole(job, backend, form)

    def _connect_whole(self, job: SamplingJob, backend: Backend, form: WeightForm) -> None:
        """Connects for sending whole tensors, and counts the bytes that a sync sends between nodes."""
        learners = self.learners
        engines = self.engines
        is_broadcast = backend is vllm and form != "adapter" and vllm_transfer.route(job) == "nccl"
        if not is_broadcast:
            self.sender_ranks = sender_ranks(learners.slots, engines.slots)
        size = learners.run(Learner.connect, backend.__name__, engines.members, form, self.sender_ranks)[0]

        remote_nodes = set()
        for rank, slot in zip(self.sender_ranks, engines.slots, strict=True):
            if slot.node_id != learners.slots[rank].node_id:
                remote_nodes.add(slot.node_id)
        self.whole_bytes = size * len(remote_nodes)

    def _nodes(self) -> list[EngineNode]:
        """Returns the engines, grouped by their nodes."""
        nodes: dict[str, EngineNode] = {}
        for slot, engine in zip(self.engines.slots, self.engines.members, strict=True):
            is_local = slot.node_id == self.learners.slots[0].node_id
            node = nodes.setdefault(slot.node_id, EngineNode(slot.node, [], is_local))
            node.engines.append(engine)
        return list(nodes.values())

    def check(self, sent: list[dict[str, int | None]]) -> None:
        """Raises Error unless each worker of each engine has loaded what its rank has sent.

        `sent` has each rank's checksums. This also records the sync's metrics.
        """
        for index, workers in enumerate(self.engines.run(Sampler.checksums)):
            for received in workers:
                self._compare(index, sent[self.sender_ranks[index]], received)

        self.metrics = self.learners.run(Learner.patch_metrics)[0] if self.by_patches else {}
        if not self.metrics:
            self.metrics = {"sync/bytes": self.whole_bytes}

    def _compare(self, index: int, sent: dict[str, int | None], received: dict[str, int]) -> None:
        wrong = [name for name, total in sent.items() if (name, total) not in received.items()]
        if wrong:
            raise Error(
                f"the weight sync has failed: by their checksums, {self.engines.name} {index} on "
                f"{self.engines.slots[index]} has stale or wrong values for {len(wrong)} of {len(sent)} "
                f'tensors, such as {wrong[0]}; set rollout.weight_transfer = "plain" and resume'
            )

    def take_metrics(self) -> Metrics:
        """Returns the last sync's metrics, once. A step with no sync, as in a critic's warm-up, gets 0."""
        metrics = self.metrics
        self.metrics = {}
        return metrics or {"sync/bytes": 0}
