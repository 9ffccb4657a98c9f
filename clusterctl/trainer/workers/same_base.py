"""Each learner and engine rounds the base model to NF4 by itself. The driver sees that all got the same."""

import hashlib
import json

from clusterctl.common.runfolder.records import note, warn
from clusterctl.errors import Error
from clusterctl.trainer.checkpoints import SavedCheckpoint
from clusterctl.trainer.sampling import Sampler
from clusterctl.trainer.workers.actors import ActorGroup
from clusterctl.trainer.workers.learner import Learner


def check(learners: ActorGroup[Learner], engines: ActorGroup[Sampler] | None) -> str:
    """Returns a digest of the base."""
    ranks = learners.run(Learner.base_checksums)
    _compare(ranks[0], learners, [[rank] for rank in ranks])
    if engines:
        _compare(ranks[0], engines, engines.run(Sampler.base_checksums))
    digest = hashlib.sha256(json.dumps(ranks[0], sort_keys=True).encode()).hexdigest()[:12]
    note(f"{len(ranks[0])} linear layers are in NF4, the same in all that learn or sample ({digest})")
    return digest


def check_resume(digest: str, checkpoint: SavedCheckpoint | None) -> None:
    if checkpoint and checkpoint.data and (earlier := checkpoint.data.get("base", digest)) != digest:
        warn(
            f"the model now rounds to other NF4 values ({digest}) than for step {checkpoint.step} "
            f"({earlier}), so the policy differs a little; the cause is another train.precision, kind of "
            "device or release of bitsandbytes"
        )


def _compare(expected: dict[str, int], group: ActorGroup, members: list[list[dict[str, int]]]) -> None:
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
