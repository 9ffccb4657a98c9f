"""What the translators to other trainers share."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from clusterctl.config import ppo, sources
from clusterctl.config.external import ExternalPpoJob, SftJob, flatten
from clusterctl.config.job import Job
from clusterctl.config.ppo import DEFAULT_STEPS, Placement
from clusterctl.engines import placement
from clusterctl.engines.base import Capacity, Demand, Launch, Settings
from clusterctl.engines.batches import JOB_KEYS, Batches
from clusterctl.engines.memory import POLICY
from clusterctl.errors import BadInput

Options = dict[str, Any]  # a trainer's own, by their names
Table = Mapping[str, tuple[str, ...]]  # the options that take each key's value as it is
External = ExternalPpoJob | SftJob

BRIDGE = ["python", "-m", "clusterctl.bridge"]
CONVERTED_KEYS = {"data.subset", "data.overlong", "data.max_eval_prompts"}  # honoured by converting the data
SHARED_KEYS = {
    *(
        f"data.{key}"
        for key in ("train", "eval", "train_split", "eval_split", "prompt", "answer", "template")
    ),
    *("data.max_prompt_tokens", "model.path", "placement.learners", "checkpoint.every", "checkpoint.keep"),
    *("train.steps", "train.epochs", "train.eval_every", "train.batch", "train.micro_batch"),
    *("train.gradient_checkpointing", "train.warmup_steps", "rollout.warn_cut_off"),
}
SHARED_VALUES = {"train.precision": ("auto", "bf16"), "placement.device": ("cuda",)}
INPUTS = {  # the trainers' options that would take the place of a job's converted data, or of its reward
    **dict.fromkeys(("data.prompt_dataset", "data.dataset", "data.train_files"), "data.train"),
    **dict.fromkeys(("eval.dataset", "data.val_files"), "data.eval"),
    **dict.fromkeys(("reward.remote_url", "reward.model_name_or_path", "train.agent_func_path"), "[reward]"),
    **dict.fromkeys(("reward.custom_reward_function.path", "reward.reward_model.model_path"), "[reward]"),
}
MICRO_TOKENS = ppo.MICRO_TOKENS["cuda"]


def given(job: Job) -> dict[str, Any]:
    """The keys that the user set in the tables that a trainer reads."""
    tables = {"model", "data", "algorithm", "rollout", "train", "placement", "checkpoint"}
    return dict(flatten(job.model_dump(include=tables, exclude_unset=True)))


def refuse_the_rest(
    job: External, trainer: str, keys: Iterable[str], values: Mapping[str, tuple[Any, ...]]
) -> None:
    """No key is dropped: it is one of `keys`, or has one of its `values`."""
    converted = isinstance(job, SftJob) or job.reward is not None
    keys, values = {*keys, *SHARED_KEYS, *(CONVERTED_KEYS if converted else ())}, {**SHARED_VALUES, **values}
    refused = []
    for key, value in given(job).items():
        if key in values and value not in values[key]:
            known = " or ".join(map(repr, values[key]))
            refused.append(f"{key} is {value!r}, which {trainer} cannot honour; it takes {known}")
        elif key not in values and key not in keys:
            refused.append(f"{key} has no equivalent in {trainer}; remove it, or use an option in [extra]")
    for name in job.extra if converted else ():
        if key := INPUTS.get(name.lstrip("+"), ""):
            otherwise = "" if isinstance(job, SftJob) else f", or remove [reward] to use {trainer}'s own"
            refused.append(f"extra.{name} would take the place of {key}; remove it and set that{otherwise}")
    if refused:
        raise BadInput("\n".join(refused))


def direct(job: Job, table: Table) -> Options:
    return {name: reduce(getattr, key.split("."), job) for key, names in table.items() for name in names}


def with_extra(job: External, options: Options, table: Table) -> Options:
    """[extra] may not undo a key: the first option that `table` gives for it must keep its value."""
    for key in sorted(given(job).keys() & table.keys()):
        name = table[key][0]
        if name in options and job.extra.get(name, options[name]) != options[name]:
            raise BadInput(f"{key} and extra.{name} set the same thing differently; remove one")
    return {name: value for name, value in (options | job.extra).items() if value is not None}


def estimator_option(job: External, name: str, estimators: Mapping[str, str]) -> Table:
    """An estimator for which there is no word in a job refines algorithm.advantage, and does not undo it."""
    return {"algorithm.advantage": (name,)} if job.extra.get(name) in [*estimators.values()] else {}


def path(key: str, source: str | None) -> str | None:
    """A source as a trainer takes it. Where that is known only on the nodes, the bridge fills in {key}."""
    if source and source.startswith((sources.MODELSCOPE, f"{sources.ON_NODE}~")):
        return f"{{{key}}}"
    return source and source.removeprefix(sources.ON_NODE)


def steps(job: External) -> int | None:
    return job.train.steps or (None if job.train.epochs else DEFAULT_STEPS)


def warmup_share(job: External) -> float:
    if not job.train.warmup_steps:
        return 0.0
    if not (total := steps(job)):
        raise BadInput(
            "train.warmup_steps needs train.steps in OpenRLHF, which warms up for a share of the run"
        )
    return min(1.0, job.train.warmup_steps / total)


def lora_alpha(job: External) -> int | None:
    alpha = job.train.lora_alpha or 2 * job.train.lora_rank
    if alpha % 1:
        raise BadInput(f"train.lora_alpha is {alpha}, but {job.engine} takes a whole number; round it")
    return int(alpha) or None


def number(options: Options, name: str, default: Any, least: int = 1) -> Any:
    """An option that the plan depends on. The type of `default` says whether it must be whole."""
    value = options.get(name, default)
    if value in (None, "null"):
        return default
    kinds = (int, float) if isinstance(default, float) else (int,)
    if type(value) not in kinds or not (0 if isinstance(default, float) else least) <= value < 1 << 31:
        rule = "a number" if isinstance(default, float) else f"a whole number from {least}"
        raise BadInput(f"{name} is {value!r}, but must be {rule}; write its value")
    return value


def choose(job: External, layouts: Iterable[tuple[Settings, Demand]], nodes: list[Capacity]) -> Launch:
    """The first layout that is sure to work; else that may; else that can be placed; else the smallest."""
    chosen: tuple[Settings, Demand] | None = None
    best = (False, False)
    for layout, demand in layouts:
        assert demand.batches
        demand.batches = _as_keys(job, demand.batches)
        verdict = placement.place(demand.claims, nodes).verdict
        placed = verdict != placement.NEVER
        works = placed and demand.batches.divide
        if (sure := works and verdict == placement.ALWAYS) or (placed, works) > best or not best[0]:
            chosen, best = (layout, demand), (placed, works)
        if sure:
            break
    assert chosen
    layout, demand = chosen
    if job.placement.learners and demand.workload and demand.workload.ranks[POLICY] != layout["learners"]:
        raise BadInput(
            f"placement.learners is {job.placement.learners}, but [extra] gives the policy "
            f"{demand.workload.ranks[POLICY]} GPUs; remove one"
        )
    demand.moves += placement_moves(job.placement)
    job = job.model_copy(update={"placement": job.placement.model_copy(update=layout)})
    return Launch(job, [*BRIDGE, *demand.command], [], demand=demand)


def _as_keys(job: External, batches: Batches) -> Batches:
    """In the job's own terms, but for the sizes that [extra] sets."""
    names = {size: f"extra.{name}" for size, name in batches.names.items() if name in job.extra}
    if batches.in_prompts and "batch" not in names:
        batches = replace(batches, batch=job.batch, in_prompts=False, whole_groups=True, padded=False)
    return replace(batches, names=JOB_KEYS | names)


def placement_moves(wanted: Placement) -> list[Settings]:
    keys = ("engines", "critics", "learners", "tensor_parallel", "cpus", "mode")
    return [{f"placement.{key}": None} for key in keys if key in wanted.model_fields_set]


def counts(wanted: int | None, most: int, batch: int) -> list[int]:
    """The numbers of ranks worth trying, largest first."""
    return [wanted] if wanted else [count for count in range(max(most, 1), 0, -1) if batch % count == 0]


def share(job: ppo.PpoJob) -> int:
    """What the ranks must divide: the batch, or the step if the batch has to change anyway."""
    return job.rollout.sequences if job.rollout.sequences % job.batch else job.batch


def per_node(total: int, nodes: list[Capacity]) -> list[int]:
    """The ways to cut `total` GPUs into equal parts that fit on a node, largest first."""
    return counts(None, min(total, max((node.devices for node in nodes), default=1)), total)


def device(nodes: list[Capacity]) -> str:
    """Ray's name for the cluster's accelerators."""
    return "NPU" if any(node.devices for node in nodes) and not any(node.gpus for node in nodes) else "GPU"
