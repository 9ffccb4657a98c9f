"""Estimates a built-in job's network time against its compute time, and finds layouts for slow links."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from clusterctl.common.config.job import Job
from clusterctl.common.config.memory_choices import GIB
from clusterctl.common.config.train_job import TrainJob
from clusterctl.control.engines import external, layout_search, locations, placement
from clusterctl.control.engines.base import Capacity, Settings
from clusterctl.control.plan import links, seating, traffic
from clusterctl.control.plan.capacity import ClusterCapacity
from clusterctl.control.plan.fit import Plan
from clusterctl.control.plan.traffic import Traffic
from clusterctl.errors import BadInput

Attempt = Callable[[Settings], Plan]

# Rough speeds, in FLOP/s. They only rank layouts, and err towards slow, which favours using every GPU.
GPU_SPEED_FOR_EACH_GIB = 2e12
CPU_SPEED = 5e10
USUAL_GPU_MEMORY = 24 * GIB
DECODING_COST = 8  # sampling a token costs this many times its share of a forward pass
GAIN = 0.8  # a change is worth making only if it cuts a step's time or traffic to this share
LEAST_GAIN_SECONDS = 1  # a faster layout must also save this much time in each step
LAYOUT_KEYS = ("placement.learners", "placement.engines", "placement.critics", "placement.on")
PASS_KEYS = ("train.micro_tokens", "train.micro_batch", "train.gradient_checkpointing")
RECOMPUTING: Settings = {"train.gradient_checkpointing": True}
FAST_NODES_NOTE = "the job leaves out the nodes with the slowest links"
RECOMPUTING_NOTE = "train.gradient_checkpointing = true, to allow fewer and larger passes"


class Option(NamedTuple):
    """A plan that fits, with the settings that gave it and the estimated time of one training step."""

    plan: Plan
    settings: Settings
    traffic: Traffic
    seconds: float  # network time plus compute time


def traffic_of(plan: Plan) -> Traffic | None:
    """Estimates what one training step of the plan sends between nodes.

    Returns None for verl and OpenRLHF, for a layout that cannot be placed, and for a model of unknown size.
    """
    job = _job_of(plan)
    if not job:
        return None
    seats = seating.of(plan, job)
    working = {*seats.learners, *seats.critics, *seats.engines}
    link = _link(plan, job, working if len(working) > 1 else seats.nodes)
    if len(seats.nodes) == 1:
        return Traffic({}, link)
    return traffic.of_step(job, plan.shape, seats, link) if plan.shape else None


def adapted(asked: Job, capacity: ClusterCapacity, attempt: Attempt) -> tuple[Settings, list[str]]:
    """Chooses settings that speed a job up on a slow network, and returns them with a note on why.

    Only keys that the job leaves unset are chosen.
    """
    if not isinstance(asked, TrainJob) or not asked.is_builtin or not capacity.has_names:
        return {}, []
    if not asked.placement.link_gbps and not any(link.is_slow for link in capacity.links.values()):
        return {}, []
    now = _option(attempt({}))
    if not now or not now.traffic.link.is_slow:
        return {}, []
    best = _fastest(now, _options(_open_choices(now.plan, external.given(asked)), attempt))
    if best is now:
        return {}, []

    if best.settings == RECOMPUTING:
        choice = RECOMPUTING_NOTE
    elif "placement.learners" in best.settings:
        choice = "the learners stay on one node"
    else:
        choice = FAST_NODES_NOTE
    cost = f"a step could spend {now.traffic.seconds:.0f} s on network transfers at {now.traffic.link}"
    return best.settings, [f"{choice}, since otherwise {cost}"]


def _open_choices(plan: Plan, given: Settings) -> list[Settings]:
    """Returns the changes that may suit a slow network and that touch no key which the user has set."""
    job = _job_of(plan)
    assert job
    choices = []

    # From ZeRO stage 2 on, every pass causes traffic. Recomputation makes room for larger, so fewer, passes.
    may_change_passes = job.placement.device == "cuda" and not given.keys() & PASS_KEYS
    if may_change_passes and (job.train.zero_stage or 0) >= 2:
        choices.append(RECOMPUTING)

    if not given.keys() & LAYOUT_KEYS:
        mode = given.get("placement.mode")
        for layout in _layouts(plan):
            if mode is None or layout.get("placement.mode", mode) == mode:
                choices.append(layout)
    return choices


def lighter(plan: Plan, attempt: Attempt) -> Option | None:
    """Returns the fastest of the changes of settings that clearly lower the plan's traffic, or None."""
    now = _option(plan)
    job = _job_of(plan)
    if not now or not now.traffic.bytes or not job:
        return None

    stages: list[Settings] = [{}]
    if (job.train.zero_stage or 0) >= 2:
        stages += [{"train.zero_stage": stage} for stage in job.zero_stages if stage < 3]
        if job.placement.device == "cuda":
            stages.append({"train.zero_stage": 1, "train.offload": True})

    candidates = []
    for layout in ({}, *_layouts(plan)):
        candidates += [stage | layout for stage in stages]
    changes = candidates[1:]  # the first candidate changes nothing
    most_bytes = GAIN * now.traffic.bytes
    options = [option for option in _options(changes, attempt) if option.traffic.bytes < most_bytes]
    return _fastest(options[0], options[1:]) if options else None


def review(plan: Plan, attempt: Attempt) -> None:
    """Adds to a finished plan its network traffic, the settings that would lower it, and any warning."""
    plan.traffic = traffic_of(plan)
    job = _job_of(plan)
    if not job or not plan.launch:
        return
    option = lighter(plan, attempt)
    if option:
        plan.lighter = option.plan
        plan.lighter.traffic = option.traffic
    seats = seating.of(plan, job)
    spanned: set[str] = set()
    for ranks in (seats.learners, seats.critics):
        if len(set(ranks)) > 1:
            spanned.update(ranks)
    if not spanned:
        return
    link = _link(plan, job, spanned)
    if not link.is_slow:
        return

    if job.train.zero_stage == 3:
        fix = f"; this sends less: {option.plan.advice}" if option else ""
        plan.warnings.append(
            f"at train.zero_stage = 3 every pass gathers all weights, frozen ones too, across nodes at "
            f"{link}{fix}"
        )
        return

    now = _option(plan)
    if option and now and _fastest(now, [option]) is option:
        plan.warnings.append(
            f"a step spends about {now.traffic.seconds:.0f} s on network transfers at {link}; by a rough "
            f"estimate, this is faster: {option.plan.advice}"
        )


def _job_of(plan: Plan) -> TrainJob | None:
    """Returns the plan's job with the ZeRO stage and the pass size that the trainer will probably choose.

    Returns None unless the built-in trainer trains the job and its layout can be placed.
    """
    job = plan.launch and plan.launch.job
    work = plan.demand.workload
    if not isinstance(job, TrainJob) or not job.is_builtin or not job.kind.trains or not work:
        return None
    if plan.outcome.verdict == placement.NEVER:
        return None
    likely: dict[str, Any] = {"zero_stage": work.zero_stage}
    choices = [use.choice for use in plan.usage.values() if use.choice]
    if choices:
        tokens, savings = min(choices, key=lambda choice: choice.tokens or 0)
        likely |= {"micro_tokens": tokens, "gradient_checkpointing": savings.gradient_checkpointing}
    return job.model_copy(update={"train": job.train.model_copy(update=likely)})


def _link(plan: Plan, job: TrainJob, nodes: set[str]) -> links.Link:
    """Returns the slowest link among `nodes`. If Ray chooses the job's nodes, every candidate node counts."""
    if not job.placement.on.given:
        nodes = nodes | {node.name for node in _usable(plan, job)}
    if job.placement.link_gbps:
        return links.Link(job.placement.link_gbps, "placement.link_gbps")
    return links.slowest(plan.capacity.links, nodes)


def _option(plan: Plan, settings: Settings | None = None) -> Option | None:
    """Returns the plan with its estimated step time, or None if it does not fit or cannot be estimated."""
    job = _job_of(plan)
    found = traffic_of(plan)
    if not job or not found or not plan.fits:
        return None
    return Option(plan, settings or {}, found, found.seconds + _working_seconds(plan, job))


def _options(candidates: list[Settings], attempt: Attempt) -> Iterator[Option]:
    """Plans each candidate change of settings, and yields the results that are sure to fit."""
    for settings in candidates:
        try:
            other = attempt(settings)
        except BadInput:
            continue
        if other.tight or other.outcome.blocked:
            continue
        option = _option(other, settings)
        if option:
            yield option


def _fastest(first: Option, others: Iterator[Option] | list[Option]) -> Option:
    """Returns the option with the shortest step. A later option wins only if it is clearly faster."""
    for other in others:
        if other.seconds < min(GAIN * first.seconds, first.seconds - LEAST_GAIN_SECONDS):
            first = other
    return first


def _usable(plan: Plan, job: TrainJob) -> list[Capacity]:
    """The nodes on which the job may have learners."""
    nodes = locations.within(job.placement.on.learners, plan.capacity.nodes)
    return [node for node in nodes if (node.gpus if job.placement.device == "cuda" else node.cpus) >= 1]


def _layouts(plan: Plan) -> Iterator[Settings]:
    """Yields layouts that avoid slow links: first on fast nodes only, then with the learners on one node."""
    job = _job_of(plan)
    assert job
    if len({*seating.of(plan, job).learners}) == 1:
        return
    # Ray would choose the nodes, unless the job names them. A job that shrinks must not name any.
    can_pin = plan.capacity.has_names and not job.placement.on.given and not job.recovery.shrink
    nodes = _usable(plan, job)
    on_gpus = job.placement.device == "cuda"
    speeds = {node.name: links.slowest(plan.capacity.links, [node.name]).gbps for node in nodes}
    fast = [node for node in nodes if speeds[node.name] > min(speeds.values())]
    if can_pin and len(fast) > 1:
        yield {"placement.on": {"learners": _selector(fast)}}
    home = max(nodes, key=lambda node: (node.gpus * on_gpus, speeds[node.name]))
    learners = layout_search.counts(None, int(home.gpus) if on_gpus else 1, job.batch)[0]
    sizes: Settings = {"placement.learners": learners, "placement.engines": None}
    on = {"learners": _selector([home])}
    if job.kind.samples:  # the job holds every GPU, so the learners share a node even if none is named
        pinned = {"placement.on": on | {"engines": _selector(nodes)}} if can_pin else {}
        yield {"placement.mode": "split"} | sizes | pinned
    if learners >= job.placement.tensor_parallel and (can_pin or job.placement.on.given):
        mode = {"placement.mode": "shared"} if job.kind.samples else {}
        yield mode | sizes | ({"placement.on": on} if can_pin else {})


def _selector(nodes: list[Capacity]) -> str:
    return ",".join(node.name for node in nodes)


def _working_seconds(plan: Plan, job: TrainJob) -> float:
    """Estimates a step's compute time in seconds, if every sequence is as long as the job allows."""
    layout = job.placement
    train = job.train
    assert layout.learners and layout.engines and layout.cpus
    memory = min(
        (node.gpu_memory for node in plan.capacity.nodes if node.gpu_memory), default=USUAL_GPU_MEMORY
    )
    speed = GPU_SPEED_FOR_EACH_GIB * memory / GIB if layout.device == "cuda" else CPU_SPEED * layout.cpus
    token_seconds = 2 * (plan.shape.parameters if plan.shape else 0) / speed  # seconds in a forward pass
    trained_models = 2 if job.has_critic else 1
    passes_per_epoch = 4 if train.gradient_checkpointing else 3  # a backward pass costs two forward ones
    passes = trained_models * (passes_per_epoch * train.ppo_epochs + 1)
    if job.has_reference:
        passes += 1
    learning = (
        token_seconds * passes * job.sequences_per_step * job.length / (layout.learners + layout.critics)
    )
    if not job.kind.samples:
        return learning
    samplers = layout.engines * layout.tensor_parallel
    sampling = token_seconds * DECODING_COST * job.sequences_per_step * traffic.most_sampled(job) / samplers
    if layout.mode == "split" and job.sampling.rollout.lag:
        return max(learning, sampling)
    return learning + sampling
