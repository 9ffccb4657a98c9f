"""Weighs a built-in job's traffic against its work, and finds the layout that suits slow links."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from clusterctl.common.config.job import Job
from clusterctl.common.config.train_job import TrainJob
from clusterctl.control.engines import external, placement, sites
from clusterctl.control.engines.base import Capacity, Settings
from clusterctl.control.engines.memory import GIB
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
DECODING_COST = 8  # of a sampled token, beside one in a forward pass
GAIN, LEAST_GAIN_SECONDS = 0.8, 1  # a change must take a fifth off, and a second off a step
LAYOUT_KEYS = ("placement.learners", "placement.engines", "placement.critics", "placement.on")
PASS_KEYS = ("train.micro_tokens", "train.micro_batch", "train.gradient_checkpointing")
RECOMPUTING: Settings = {"train.gradient_checkpointing": True}
FAST_NODES_NOTE = "the job leaves out the nodes with the slowest links"
RECOMPUTING_NOTE = "train.gradient_checkpointing = true, for larger passes"


class Option(NamedTuple):
    plan: Plan
    settings: Settings  # that were tried
    traffic: Traffic
    seconds: float  # of a whole step


def traffic_of(plan: Plan) -> Traffic | None:
    """None for another trainer, a layout that cannot be placed, or a model of unknown size."""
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
    """Returns the settings that a slow link calls for, of keys that the job leaves out, and their reason."""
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
    choice = "the learners stay on one node" if "placement.learners" in best.settings else FAST_NODES_NOTE
    choice = RECOMPUTING_NOTE if best.settings == RECOMPUTING else choice
    cost = f"a step could spend {now.traffic.seconds:.0f} s on the wire at {now.traffic.link}"
    return best.settings, [f"{choice}, since otherwise {cost}"]


def _open_choices(plan: Plan, given: Settings) -> list[Settings]:
    """Where every pass is sent, recomputation may pay: it makes room for larger passes, and so fewer."""
    mode = given.get("placement.mode")
    job = _job_of(plan)
    assert job
    layouts = [] if given.keys() & LAYOUT_KEYS else _layouts(plan)
    layouts = [one for one in layouts if mode in (None, one.get("placement.mode", mode))]
    is_open = job.placement.device == "cuda" and not given.keys() & PASS_KEYS
    return [*[RECOMPUTING] * (is_open and (job.train.zero_stage or 0) >= 2), *layouts]


def lighter(plan: Plan, attempt: Attempt) -> Option | None:
    """The settings that lower the traffic, and of those the ones with the shortest step."""
    now = _option(plan)
    if not now or not now.traffic.bytes or not (job := _job_of(plan)):
        return None
    stages: list[Settings] = [{}]
    if (job.train.zero_stage or 0) >= 2:
        stages += [{"train.zero_stage": stage} for stage in job.zero_stages if stage < 3]
        stages += [{"train.zero_stage": 1, "train.offload": True}] * (job.placement.device == "cuda")
    candidates = [stage | layout for layout in ({}, *_layouts(plan)) for stage in stages]
    options = [o for o in _options(candidates[1:], attempt) if o.traffic.bytes < GAIN * now.traffic.bytes]
    return _fastest(options[0], options[1:]) if options else None


def review(plan: Plan, attempt: Attempt) -> None:
    """Adds the traffic to a finished plan, with the settings that would lower it and what it warns of."""
    plan.traffic = traffic_of(plan)
    job = _job_of(plan)
    if not job or not plan.launch:
        return
    option = lighter(plan, attempt)
    if option:
        plan.lighter = option.plan
        plan.lighter.traffic = option.traffic
    seats = seating.of(plan, job)
    spanned = {node for ranks in (seats.learners, seats.critics) if len({*ranks}) > 1 for node in ranks}
    if not spanned:
        return
    link = _link(plan, job, spanned)
    if link.is_slow and job.train.zero_stage == 3:
        fix = f"; this sends less: {option.plan.advice}" if option else ""
        plan.warnings.append(
            f"at train.zero_stage = 3 every pass gathers all weights, frozen ones too, across nodes at "
            f"{link}{fix}"
        )
    elif link.is_slow and option and (now := _option(plan)) and _fastest(now, [option]) is option:
        plan.warnings.append(
            f"a step spends about {now.traffic.seconds:.0f} s on the wire at {link}; by a rough estimate, "
            f"this is faster: {option.plan.advice}"
        )


def _job_of(plan: Plan) -> TrainJob | None:
    """The plan's job with its likely stage and pass, if the built-in trainer trains it."""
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
    """The slowest of these nodes; or of all that could have the job, where Ray chooses among them."""
    if not job.placement.on.given:
        nodes = nodes | {node.name for node in _usable(plan, job)}
    if job.placement.link_gbps:
        return links.Link(job.placement.link_gbps, "placement.link_gbps")
    return links.slowest(plan.capacity.links, nodes)


def _option(plan: Plan, settings: Settings | None = None) -> Option | None:
    job = _job_of(plan)
    found = traffic_of(plan)
    if not job or not found or not plan.fits:
        return None
    return Option(plan, settings or {}, found, found.seconds + _working_seconds(plan, job))


def _options(candidates: list[Settings], attempt: Attempt) -> Iterator[Option]:
    """Yields those that surely fit."""
    for settings in candidates:
        try:
            other = attempt(settings)
        except BadInput:
            continue
        if not other.tight and not other.outcome.blocked and (option := _option(other, settings)):
            yield option


def _fastest(first: Option, others: Iterator[Option] | list[Option]) -> Option:
    """An earlier option stands unless a later one is clearly faster."""
    for other in others:
        if other.seconds < min(GAIN * first.seconds, first.seconds - LEAST_GAIN_SECONDS):
            first = other
    return first


def _usable(plan: Plan, job: TrainJob) -> list[Capacity]:
    """The nodes on which the job may have learners."""
    nodes = sites.within(job.placement.on.learners, plan.capacity.nodes)
    return [node for node in nodes if (node.gpus if job.placement.device == "cuda" else node.cpus) >= 1]


def _layouts(plan: Plan) -> Iterator[Settings]:
    """Yields those that avoid slow links: on the fast nodes alone, then with the learners on one node."""
    job = _job_of(plan)
    assert job
    if len({*seating.of(plan, job).learners}) == 1:
        return
    # Ray would choose the nodes, unless the job names them. One that shrinks must be free to lose any.
    can_pin = plan.capacity.has_names and not job.placement.on.given and not job.recovery.shrink
    nodes = _usable(plan, job)
    on_gpus = job.placement.device == "cuda"
    speeds = {node.name: links.slowest(plan.capacity.links, [node.name]).gbps for node in nodes}
    fast = [node for node in nodes if speeds[node.name] > min(speeds.values())]
    if can_pin and len(fast) > 1:
        yield {"placement.on": {"learners": _selector(fast)}}
    home = max(nodes, key=lambda node: (node.gpus * on_gpus, speeds[node.name]))
    learners = external.counts(None, int(home.gpus) if on_gpus else 1, job.batch)[0]
    sizes: Settings = {"placement.learners": learners, "placement.engines": None}
    on = {"learners": _selector([home])}
    if job.kind.samples:  # it holds every GPU, so the learners get one node even if none is named
        pinned = {"placement.on": on | {"engines": _selector(nodes)}} if can_pin else {}
        yield {"placement.mode": "split"} | sizes | pinned
    if learners >= job.placement.tensor_parallel and (can_pin or job.placement.on.given):
        mode = {"placement.mode": "shared"} if job.kind.samples else {}
        yield mode | sizes | ({"placement.on": on} if can_pin else {})


def _selector(nodes: list[Capacity]) -> str:
    return ",".join(node.name for node in nodes)


def _working_seconds(plan: Plan, job: TrainJob) -> float:
    """A step's time without the wire, if every sequence is as long as the job allows."""
    layout = job.placement
    train = job.train
    assert layout.learners and layout.engines and layout.cpus
    memory = min(
        (node.gpu_memory for node in plan.capacity.nodes if node.gpu_memory), default=USUAL_GPU_MEMORY
    )
    speed = GPU_SPEED_FOR_EACH_GIB * memory / GIB if layout.device == "cuda" else CPU_SPEED * layout.cpus
    token = 2 * (plan.shape.parameters if plan.shape else 0) / speed  # seconds in a forward pass
    trained_models = 2 if job.has_critic else 1
    passes_per_epoch = 4 if train.gradient_checkpointing else 3  # a backward pass costs two forward ones
    passes = trained_models * (passes_per_epoch * train.ppo_epochs + 1)
    if job.has_reference:
        passes += 1
    learning = token * passes * job.sequences_per_step * job.length / (layout.learners + layout.critics)
    if not job.kind.samples:
        return learning
    samplers = layout.engines * layout.tensor_parallel
    sampling = token * DECODING_COST * job.sequences_per_step * traffic.most_sampled(job) / samplers
    if layout.mode == "split" and job.sampling.rollout.lag:
        return max(learning, sampling)
    return learning + sampling
