"""Checks that all learners and engines have the same NF4 base model, which each has quantized by itself."""

import hashlib
import json

from clusterctl.common.runfolder.records import note, warn
from clusterctl.errors import Error
from clusterctl.trainer.checkpoints import SavedCheckpoint
from clusterctl.trainer.sampling import Sampler
from clusterctl.trainer.workers.actors import ActorGroup
from clusterctl.trainer.workers.learner import Learner


def check(learners: ActorGroup[Learner], engines: ActorGroup[Sampler] | None) -> str:
    """Returns a digest of the base model. Raises Error if any process has other values than learner 0."""
    of_learners = learners.run(Learner.base_checksums)
    expected = of_learners[0]
    _compare(expected, learners, [[checksums] for checksums in of_learners])
    if engines:
        _compare(expected, engines, engines.run(Sampler.base_checksums))

    as_text = json.dumps(expected, sort_keys=True)
    digest = hashlib.sha256(as_text.encode()).hexdigest()[:12]
    note(f"{len(expected)} linear layers are in NF4, the same in all that learn or sample ({digest})")
    return digest


def check_resume(digest: str, checkpoint: SavedCheckpoint | None) -> None:
    """Warns if the base model has another digest than it had when the checkpoint was saved."""
    if not checkpoint or not checkpoint.data:
        return
    earlier = checkpoint.data.get("base", digest)
    if earlier != digest:
        warn(
            f"the model now rounds to other NF4 values ({digest}) than for step {checkpoint.step} "
            f"({earlier}), so the policy differs a little; the cause is another train.precision, kind of "
            "device or release of bitsandbytes"
        )


def _compare(expected: dict[str, int], group: ActorGroup, members: list[list[dict[str, int]]]) -> None:
    """Raises Error unless each worker process of each member has the expected checksum for each layer."""
    for index, workers in enumerate(members):
        for found in workers:
            wrong = sorted({name for name, _ in expected.items() ^ found.items()})
            if wrong:
                raise Error(
                    f"{group.name} {index} on {group.slots[index]} has rounded {len(wrong)} of "
                    f"{len(expected)} layers to other NF4 values than learner 0, such as {wrong[0]}; give "
                    "all nodes the same bitsandbytes, and leave out any GPU for which the log has "
                    '"fast path off: NF4"'
                )
