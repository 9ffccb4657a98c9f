"""The job engine of the built-in trainer: chooses a job's layout, and computes the resources it needs."""

import itertools
from collections.abc import Iterator

from clusterctl.common.config.job import Recovery
from clusterctl.common.config.placement import Placement
from clusterctl.common.config.reward import Reward
from clusterctl.common.config.tasks import CRITIC, POLICY, REFERENCE, REWARD, SAMPLER
from clusterctl.common.config.train_job import TrainJob
from clusterctl.control.engines import external, layout_search, locations, placement
from clusterctl.control.engines.base import PACK, SPREAD, Capacity, Claim, Demand, Launch
from clusterctl.control.engines.batches import Batches
from clusterctl.control.engines.workload import ranks_of, workload_of
from clusterctl.errors import BadSetting

COMMAND = ("python", "-m", "clusterctl.trainer")
MAX_CPUS = 16  # for one process; more threads than this gain little
MAX_RULE_WORKERS = 16
SHRINK_FAILURES = 3  # recovery.max_failures of a job that shrinks and does not set it
LEAST_LORA_RATE = 1e-5  # LoRA needs about ten times the rate of full training


def prepare(job: TrainJob, nodes: list[Capacity]) -> Launch:
    """Returns the launch of a built-in job, with the largest layout that fits the nodes.

    If no layout fits, the launch has the smallest layout that keeps the numbers in the job's [placement].
    """
    wanted = job.placement
    least = least_layout(job.placement, nodes)

    def fits(layout: Placement) -> bool:
        return placement.place(_claims(job, layout), nodes).verdict != placement.NEVER

    layout = least
    if fits(least):
        layout = next(filter(fits, _layouts(job, least, nodes)), least)
    job = job.model_copy(update={"placement": layout, "recovery": _recovery(job)})
    if job.reward:
        job = job.model_copy(update={"reward": reward_of(job, nodes)})

    assert layout.learners
    command = [*COMMAND]
    demand = Demand(command, _claims(job, layout), _batches(job, layout.learners), workload_of(job))
    if _sharing_learners(layout) > layout.learners:
        demand.problems.append(
            f"placement has {layout.engines} engines x {layout.tensor_parallel} tensor_parallel = "
            f"{_sharing_learners(layout)}, but in shared mode they must fit beside the "
            f'{layout.learners} learners; lower them, or set placement.mode = "split"'
        )
    if not wanted.device and external.device(nodes) == "NPU":
        demand.warnings.append(
            'the built-in trainer cannot use NPUs, and runs on CPUs; see task = "sft" of OpenRLHF'
        )
    if job.train.lora_rank and job.train.lr < LEAST_LORA_RATE:
        demand.warnings.append(
            f"train.lr is {job.train.lr:g}, at which LoRA learns next to nothing: it needs about ten times "
            f"the rate of full training; set train.lr to {LEAST_LORA_RATE:g} or more"
        )

    demand.moves = [
        *layout_search.placement_moves(wanted),
        *layout_search.ZERO_MOVES,
        *layout_search.TENSOR_PARALLEL_MOVES,
    ]
    demand.thrift = _thrift(job) or demand.thrift
    return Launch(job, command, layout.bundles(), _describe(job, nodes, wanted), demand)


def _thrift(job: TrainJob) -> str | None:
    """Returns advice on how a LoRA job can save GPU memory, or None for a job without LoRA.

    With LoRA the optimizer is small, so the advice is about the frozen base model.
    """
    if not job.train.lora_rank:
        return None
    if job.train.park_frozen is False:
        return "remove train.park_frozen = false"
    return "lower train.lora_rank" if job.model.quantization else 'set model.quantization = "nf4"'


def reward_of(job: TrainJob, nodes: list[Capacity]) -> Reward | None:
    """Returns the job's [reward], with a default number of workers if the reward is a rule such as `math`.

    A rule gets one worker for each of the head's cores, which are idle while the driver waits for scores.
    """
    if not job.reward or not job.reward.rule or "workers" in job.reward.model_fields_set:
        return job.reward
    cores = next((int(node.cpus) for node in nodes if node.head), 1)
    return job.reward.model_copy(update={"workers": max(1, min(cores, MAX_RULE_WORKERS))})


def _recovery(job: TrainJob) -> Recovery:
    """Returns the job's [recovery], with a default `max_failures` if `recovery.shrink` is set.

    A lost node counts as a failure, so a job that is to shrink must be allowed some failures.
    """
    if not job.recovery.shrink or job.recovery.max_failures:
        return job.recovery
    if "max_failures" in job.recovery.model_fields_set:
        raise BadSetting(
            "recovery.shrink is true, but with recovery.max_failures = 0 a lost node ends the run; "
            "raise recovery.max_failures",
            key="recovery.shrink",
        )
    return job.recovery.model_copy(update={"max_failures": SHRINK_FAILURES})


def _sharing_learners(layout: Placement) -> int:
    """The number of learners that share their GPU with a rollout engine."""
    return (layout.engines or 1) * layout.tensor_parallel if layout.mode == "shared" else 0


def least_layout(wanted: Placement, nodes: list[Capacity]) -> Placement:
    """Returns the smallest layout that keeps the user's [placement], with its unset keys filled in."""
    device = wanted.device or ("cuda" if any(node.gpus >= 1 for node in nodes) else "cpu")
    if device == "cpu" and wanted.tensor_parallel > 1:
        raise BadSetting(
            f"placement.tensor_parallel is {wanted.tensor_parallel}, but the job runs on CPUs; set it to 1",
            key="placement.tensor_parallel",
        )
    least = {"device": device, "learners": _sharing_learners(wanted) or 1, "engines": 1, "cpus": 1}
    return wanted.model_copy(update={key: getattr(wanted, key) or value for key, value in least.items()})


def _layouts(job: TrainJob, least: Placement, nodes: list[Capacity]) -> Iterator[Placement]:
    """Yields the candidate layouts of a job, largest first.

    If some numbers of learners divide the batch evenly, only those numbers are tried.
    """
    wanted = job.placement
    width = least.tensor_parallel
    on_gpus = least.device == "cuda"
    room = locations.room((), nodes, on_gpus) - wanted.critics
    most = locations.most_learners(wanted, nodes, on_gpus)
    engine_room = locations.room(wanted.on.engines, nodes, on_gpus) if wanted.on.engines else None

    counts = layout_search.counts(wanted.learners, max(most, least.learners or 1), layout_search.share(job))
    counts = [count for count in counts if count >= _sharing_learners(wanted)]
    dividing = [count for count in counts if _batches(job, count).divide]
    cpu_counts = [wanted.cpus] if wanted.cpus else range(most_cpus(job, on_gpus, nodes), 0, -1)

    for learners in dividing or counts:
        spare = learners if wanted.mode == "shared" else room - learners
        if engine_room:
            spare = min(spare, engine_room)
        engine_counts = [wanted.engines] if wanted.engines else range(max(spare // width, 1), 0, -1)
        for engines in engine_counts:
            for cpus in cpu_counts:
                yield least.model_copy(update={"learners": learners, "engines": engines, "cpus": cpus})


def most_cpus(job: TrainJob, on_gpus: bool, nodes: list[Capacity]) -> int:
    """Returns the largest number of CPUs that is worth giving to each worker of a job.

    Data-parallel ranks wait for each other, so no rank gains from more CPUs than the smallest node can give.
    """
    if on_gpus and not job.train.offload:  # with offloading, Adam runs on the CPUs
        return 1

    used = [location for of_role in job.placement.on.given.values() for location in of_role]
    nodes = [node for node in nodes if locations.within(used, [node])]
    shares = [node.cpus for node in nodes]
    if on_gpus:
        shares = [node.cpus // node.gpus for node in nodes if node.gpus]
    return min([MAX_CPUS, *(int(share) for share in shares if share >= 1)])


def _batches(job: TrainJob, learners: int) -> Batches:
    trained = {role: count for role, count in ranks_of(job, learners).items() if role != REFERENCE}
    micro_batch = job.train.micro_batch or 1
    if not job.kind.samples:
        return Batches(job.batch, micro_batch, trained)
    return Batches(job.batch, micro_batch, trained, job.rows_per_step, job.sequences_per_row)


def _claims(job: TrainJob, layout: Placement) -> list[Claim]:
    """Returns the resource claims of a layout: its bundles, grouped by the roles that each bundle holds."""
    assert layout.learners and layout.engines
    on_gpus = layout.device == "cuda"
    learner_roles = tuple(
        role for role in ranks_of(job, layout.learners) if role != CRITIC or not layout.critics
    )
    engine_roles: tuple[str, ...] = (SAMPLER,)
    if layout.mode == "shared":
        engine_roles = (*learner_roles, SAMPLER) if job.kind.samples else learner_roles

    # The roles of each bundle, in the order of `layout.bundles()`.
    holders = [engine_roles] * layout.engines
    holders += [learner_roles] * (layout.learners - _sharing_learners(layout))
    holders += [(CRITIC,)] * layout.critics
    if job.has_reward_model and on_gpus:  # a full copy goes beside each critic, or else beside each learner
        host = CRITIC if layout.critics else POLICY
        holders = [(*roles, REWARD) if host in roles else roles for roles in holders]

    strategy = PACK if on_gpus else SPREAD
    bundles = zip(holders, layout.bundles(), locations.of_bundles(layout), strict=False)
    claims = []
    for (roles, bundle, allowed), alike in itertools.groupby(bundles):
        claims.append(Claim(roles, len(list(alike)), bundle, strategy, locations=allowed))
    return claims


def _describe(job: TrainJob, nodes: list[Capacity], wanted: Placement) -> list[str]:
    """Returns the lines that describe a job's layout to the user: learners, samplers and unused GPUs."""
    layout = job.placement
    cpus = "1 CPU" if layout.cpus == 1 else f"{layout.cpus} CPUs"
    each = "1 GPU" if layout.device == "cuda" else cpus
    models = ["policy"]
    if job.has_reference:
        models.append("reference")
    if job.has_critic and not layout.critics:
        models.append("critic")

    notes = [f"learners: {layout.learners} with {each} each ({', '.join(models)})"]
    if layout.critics:
        notes.append(f"critics: {layout.critics} with {each} each")
    if layout.tensor_parallel > 1:
        each = f"{layout.tensor_parallel} GPUs"
    where = "taking turns with the learners" if layout.mode == "shared" else f"with {each} each"
    if job.kind.samples:
        notes.append(f"samplers: {layout.engines} {where}")

    idle = sum(int(node.gpus) for node in nodes) - sum(bundle.get("GPU", 0) for bundle in layout.bundles())
    if idle > 0:
        chosen = layout.device == "cuda" and not wanted.learners and not layout.on.given
        reason = f"; the learners must divide train.batch = {job.batch}" if chosen else ""
        notes.append(f"unused GPUs: {idle:g}{reason}")
    return notes
