"""Computes verl's extra Ray resource pools: those of a reward model, teachers and separate samplers."""

import math

from clusterctl.common.config.tasks import REWARD, SAMPLER
from clusterctl.control.engines.base import ACTORS, STRICT_PACK, Capacity, Claim
from clusterctl.control.engines.external import Options, device, number
from clusterctl.control.engines.verl.options import ROLLOUT

JUDGE = "reward.reward_model"
DISTILLATION = "distillation"
TEACHERS = f"{DISTILLATION}.teacher_models"
ONLY_TEACHER = "teacher_model"  # verl drops this entry if there is any other
MODE = "trainer.v1.trainer_mode"
SWITCHES = {JUDGE: f"{JUDGE}.enable_resource_pool", DISTILLATION: f"{DISTILLATION}.enabled"}  # by pool
CPUS = 3  # beside each GPU of a pool
SAMPLER_CPUS = 2


def claim(roles: list[str], hosts: int, each: int, nodes: list[Capacity], cpus: int = CPUS) -> Claim:
    """Returns the claim of a pool that has `each` GPUs on each of `hosts` nodes."""
    return Claim(tuple(roles), hosts, {device(nodes): each, "CPU": cpus * each}, STRICT_PACK)


def claims(options: Options, nodes: list[Capacity]) -> list[Claim]:
    """Returns the resource claims that verl makes after the learners' pool, in order."""
    found = []
    if options.get(SWITCHES[JUDGE]):
        hosts, each = _size(options, JUDGE)
        if options.get(f"{JUDGE}.enable"):
            found.append(claim([REWARD], hosts, each, nodes))
        else:  # verl starts only if that many GPUs are free, though it never uses them
            found.append(Claim(("unused reward pool",), hosts * each, {device(nodes): 1}, ACTORS))
    if options.get("reward.reward_manager.name") == "remote":
        workers = number(options, "reward.num_workers", 8)  # each of which starts as many again
        found.append(Claim(("reward processes",), workers * workers, {"CPU": 1}, ACTORS))
    if options.get(SWITCHES[DISTILLATION]):
        found.append(claim(["teacher"], *_size(options, DISTILLATION), nodes))
    if samples_apart(options):
        found.append(_samplers(options, nodes))
    return [wanted for wanted in found if wanted.count]


def samples_apart(options: Options) -> bool:
    """Returns whether verl's samplers get their own GPUs, as in the V1 trainer's mode separate_async."""
    return options.get(MODE) == "separate_async" and options.get("trainer.use_v1") is not False


def problems(options: Options, learners: int) -> list[str]:
    """Returns a message for each pool setting that verl would refuse, or that hides a pool's size from us."""
    deciding = [*SWITCHES.values(), MODE, TEACHERS, f"{ROLLOUT}.nnodes"]
    found = []
    for name, value in options.items():
        is_table = str(value).startswith(("{", "${"))
        if is_table and any(key.startswith(f"{name}.") for key in deciding):
            found.append(
                f"{name} is set as a whole, which hides the GPUs that it asks for; write one override for "
                "each key"
            )

    for pool, switch in SWITCHES.items():
        if options.get(switch) and not _gpus(options, pool):
            found.append(f"{switch} needs {pool}.nnodes above 0; set it")
    if options.get(f"{JUDGE}.enable"):
        found += _judge_problems(options, learners)
    if options.get(SWITCHES[DISTILLATION]) and _gpus(options, DISTILLATION):
        found += _teacher_problems(options)
    if samples_apart(options) and 0 < _gpus(options, ROLLOUT) < _replica(options, ROLLOUT):
        found.append(f"the separate samplers' GPUs are too few for one sampler; raise {ROLLOUT}.nnodes")
    return found


def _size(options: Options, pool: str) -> tuple[int, int]:
    """Returns the number of nodes in one of verl's pools, and the number of GPUs on each node."""
    usual = number(options, "trainer.n_gpus_per_node", 8) if pool == ROLLOUT else 8
    return number(options, f"{pool}.nnodes", 0, 0), number(options, f"{pool}.n_gpus_per_node", usual)


def _gpus(options: Options, pool: str) -> int:
    return math.prod(_size(options, pool))


def _replica(options: Options, server: str) -> int:
    """Returns how many GPUs one replica of an inference server takes. `server` is its config table."""
    width = number(options, f"{server}.tensor_model_parallel_size", 2)
    if options.get(f"{server}.disaggregation.enabled"):
        decoder = number(options, f"{server}.disaggregation.decode_tensor_model_parallel_size", width)
        width *= number(options, f"{server}.disaggregation.prefill_replicas", 1)
        width += decoder * number(options, f"{server}.disaggregation.decode_replicas", 1)
    stages = number(options, f"{server}.pipeline_model_parallel_size", 1)
    return width * stages * number(options, f"{server}.data_parallel_size", 1)


def _samplers(options: Options, nodes: list[Capacity]) -> Claim:
    """Returns the claim of verl's separate samplers. Each sampler has its own pool, on the fewest nodes."""
    hosts, each = _size(options, ROLLOUT)
    total = hosts * each
    replica = _replica(options, ROLLOUT)
    part = min(each, replica)
    used = total - total % replica
    return claim([SAMPLER], used // part, part, nodes, SAMPLER_CPUS)


def _judge_problems(options: Options, learners: int) -> list[str]:
    """Returns a message for each setting of the reward model's GPUs that verl would refuse."""
    apart = options.get(SWITCHES[JUDGE])
    gpus = _gpus(options, JUDGE) if apart else learners
    replica = _replica(options, f"{JUDGE}.rollout")
    found = []
    if gpus % replica:
        found.append(
            f"{gpus} GPUs do not divide into reward models of {replica}; change "
            f"{JUDGE}.rollout.tensor_model_parallel_size"
        )
    if samples_apart(options) and not apart:
        found.append(f"separate_async needs {SWITCHES[JUDGE]} for a reward model; set it")
    return found


def _teacher_problems(options: Options) -> list[str]:
    """Returns a message if the distillation teachers do not exactly fill the GPUs of their pool."""
    gpus = _gpus(options, DISTILLATION)
    entries = [name.removeprefix(f"{TEACHERS}.") for name in options if name.startswith(f"{TEACHERS}.")]
    names = {entry.partition(".")[0] for entry in entries} - {ONLY_TEACHER}
    if not names:
        server = f"{TEACHERS}.{ONLY_TEACHER}.inference"
        replica = _replica(options, server)
        fix = f"change {server}.tensor_model_parallel_size"
        return [f"{gpus} GPUs do not divide into teachers of {replica}; {fix}"] if gpus % replica else []
    if names & set(entries):  # an entry that is set as a whole, whose size is left to verl
        return []
    taken = 0
    for name in names:
        copies = number(options, f"{TEACHERS}.{name}.num_replicas", 0, 0)
        taken += copies * _replica(options, f"{TEACHERS}.{name}.inference")
    if taken == gpus:
        return []
    return [f"the teachers take {taken} GPUs, but their pool has {gpus}; change a teacher's num_replicas"]
