"""Implements `clusterctl plan` for a launch script, with the GPU placement that its own trainer would use."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from clusterctl.common.config.job import Driver
from clusterctl.common.config.load import validate
from clusterctl.common.config.tasks import CRITIC, POLICY, REFERENCE, REWARD
from clusterctl.control.convert.scripts import foreign
from clusterctl.control.convert.scripts.launch import is_secret
from clusterctl.control.convert.scripts.script import OTHER, SFT, SIMPLE_RL, VERL, Script
from clusterctl.control.engines import external, layout_search
from clusterctl.control.engines.base import STRICT_PACK, Capacity, Claim, Demand, Settings
from clusterctl.control.engines.external import Options, number
from clusterctl.control.engines.openrlhf import options as openrlhf_options
from clusterctl.control.engines.openrlhf import rules as openrlhf_rules
from clusterctl.control.engines.verl import options as verl_options
from clusterctl.control.engines.verl import rules as verl_rules
from clusterctl.control.jobs import inputs
from clusterctl.control.jobs.load import about
from clusterctl.control.plan.capacity import ClusterCapacity
from clusterctl.control.plan.fit import Plan, judge, smallest_change
from clusterctl.control.plan.model_shape import ModelFiles
from clusterctl.control.plan.planner import shape_of

_Layouts = Iterator[tuple[int, float, Options]]  # the GPUs used, a tie-breaking score, and the options
SAMPLER = "actor_rollout_ref.rollout.name"  # older releases of verl had a default for it
# These options decide which roles need GPUs. If one is unknown, so is the script's demand. An unknown size is
# refused where it is read.
_DECIDE_NEEDS = (
    "algo.advantage.estimator",
    "reward.reward_model.enable_resource_pool",
    "distillation.enabled",
    "trainer.v1.trainer_mode",
)


def plan(script: Script, capacity: ClusterCapacity, online: bool) -> Plan:
    """Checks whether a launch script fits the cluster. If not, looks for the smallest change that does."""

    def attempt(settings: Settings) -> Plan:
        demand = _demand(script, script.options | settings, capacity.nodes)
        found = judge(demand, capacity, shape)
        found.change = {script.spelling(name): value for name, value in settings.items()}
        return found

    def in_scripts_spelling(text: str) -> str:
        return re.sub(r"\w+(\.\w+)+", lambda name: script.spelling(name[0]), text)

    foreign.refuse(script)
    with about(str(script.path)):
        workload = _demand(script, script.options, capacity.nodes).workload
    model = workload.model if workload else ""
    shape, shape_warnings = shape_of(ModelFiles(model, inputs.local(model, script.path.parent), online))

    found = attempt({})
    if not found.fits:
        better = smallest_change(attempt, _rounds(script, found, capacity.nodes))
        if better:
            found.offer(better)

    found.notes = [f"{script.path}: a launch of {script.trainer}"]
    found.warnings += script.notes + shape_warnings + _checkpoints(script, found)
    found.warnings += [f"not judged: {thing}" for thing in script.unjudged]
    found.problems[:] = [in_scripts_spelling(text) for text in found.problems]
    found.warnings[:] = [in_scripts_spelling(text) for text in found.warnings]
    _check_options(script, found)
    return found


def _check_options(script: Script, plan: Plan) -> None:
    """Adds a problem to the plan for each option of a script that the pinned trainer would reject.

    A script with undotted flags is for an older OpenRLHF, so it gets only a warning.
    """
    options = script.options
    sft = script.trainer == SFT
    faults = []
    if script.trainer == VERL:
        dead = verl_rules.dead_keys(options)
        others = {name: value for name, value in options.items() if not verl_rules.dead_keys({name: value})}
        faults = dead + verl_options.problems(others, "VERL_USE_EXTERNAL_MODULES" in script.env)
    elif script.trainer not in (SIMPLE_RL, OTHER) and not script.flat:
        faults = openrlhf_options.problems(script.written, sft)
    elif script.trainer not in (SIMPLE_RL, OTHER):
        gone = [script.spelling(name) for name in options if name not in openrlhf_options.known(sft)]
        warning = "these flags are those of OpenRLHF before 0.10.2, and `clusterctl import` renames them"
        if gone:
            warning += f"; {openrlhf_rules.VERSION} has none for {', '.join(gone)}"
        plan.warnings.append(warning)

    if faults:
        plan.doubt = "it fixes only the layout and the batch sizes"
        plan.problems += faults


def _demand(script: Script, options: Options, nodes: list[Capacity]) -> Demand:
    """Returns the GPUs and CPUs that a script would ask Ray for, if it ran with these options."""
    if script.trainer == OTHER:
        kind = external.device(nodes)
        pools = foreign.pools(script)
        claims = [
            Claim(("program",), hosts, {kind: gpus_per_node}, STRICT_PACK) for hosts, gpus_per_node in pools
        ]
        warning = "what this program will ask of Ray cannot be known; import it, and give it [needs]"
        demand = Demand([], claims, warnings=[warning], known=False)
    elif script.trainer == VERL:
        demand = verl_rules.demand({SAMPLER: "vllm"} | options, nodes)
        if SAMPLER not in options:
            demand.warnings.append(f"{SAMPLER} is left out; `import` makes it vllm, and verl itself needs it")
    elif script.trainer == SFT:
        hosts, gpus_per_node = script.ranks()
        gpus_per_node = gpus_per_node or max([1, *(node.devices for node in nodes)])
        demand = openrlhf_rules.sft_demand(options, hosts, hosts * gpus_per_node, external.device(nodes))
    else:
        demand = openrlhf_rules.ppo_demand(options, nodes, box=script.trainer == SIMPLE_RL)

    unknown_values = [word for word in script.strays if external.unresolved("", word)]
    unknown_values += [name for name in _DECIDE_NEEDS if external.unresolved(name, options.get(name))]
    demand.known = demand.known and not unknown_values

    driver = validate(Driver, script.submit.get("driver", {}), "the entry point")
    if driver.bundle or driver.labels:
        demand.claims.insert(0, Claim(("driver",), 1, driver.bundle, labels=driver.labels))

    shown = {name: "***" if is_secret(name) else value for name, value in script.written.items()}
    words = verl_rules.words if script.trainer == VERL else openrlhf_rules.words
    return replace(demand, command=[*script.start, *words(shown)])


def _rounds(script: Script, plan: Plan, nodes: list[Capacity]) -> Iterator[list[Settings]]:
    """Yields groups of option changes to try on a script that does not fit the cluster.

    Batch sizes come first. Then come GPU layouts, ordered by the fewest changes and then the most GPUs.
    """
    options = script.options
    batches = plan.demand.batches
    sizes: list[Settings] = [*batches.nearest()] if batches else []
    fewer_cpus: list[Settings] = [{verl_rules.STORAGE_UNITS: 1}] if script.trainer == VERL else []
    yield sizes + fewer_cpus
    if batches is None or script.trainer == SFT:
        return

    layouts = _verl_layouts if script.trainer == VERL else _openrlhf_layouts
    ranked = []
    for gpus, score, layout in layouts(script, nodes, batches.sequences):
        changes = {name: value for name, value in layout.items() if _current_value(options, name) != value}
        rank = (len(changes), -gpus, -score)
        ranked.append((rank, changes))
    ranked.sort(key=lambda entry: entry[0])

    extras = [{}, *sizes[:2], *fewer_cpus]
    for _, same_size in itertools.groupby((changes for _, changes in ranked), key=len):
        yield [changes | extra for changes, extra in itertools.product(same_size, extras)]


def _current_value(options: Options, name: str) -> object:
    """Returns a layout option's value in a script. The trainers default to 1 node with 8 GPUs."""
    if name in options:
        return options[name]
    if name.endswith("nodes"):
        return 1
    if name.endswith("per_node"):
        return 8
    return None


def _verl_layouts(script: Script, nodes: list[Capacity], batch: int) -> _Layouts:
    """Yields the GPU layouts of a verl script that the nodes could hold. More GPUs per node score higher."""
    key = f"{verl_rules.ROLLOUT}.tensor_model_parallel_size"
    tensor_parallel_size = number(script.options, key, 2)
    for total in layout_search.counts(None, sum(node.devices for node in nodes), batch):
        for gpus_per_node in layout_search.per_node(total, nodes):
            layout: Options = {
                "trainer.nnodes": total // gpus_per_node,
                "trainer.n_gpus_per_node": gpus_per_node,
            }
            if total % tensor_parallel_size:
                layout[key] = 1
            yield total, gpus_per_node, layout


def _openrlhf_layouts(script: Script, nodes: list[Capacity], batch: int) -> _Layouts:
    """Yields the GPU layouts of an OpenRLHF script that the nodes could hold.

    A layout's score is the smallest share, among the roles, that a role keeps of its GPUs in the script.
    """
    options = script.options
    available = int(sum(node.gpus for node in nodes))
    sizes = openrlhf_rules.role_sizes(options, script.trainer == SIMPLE_RL)
    original_gpus = {role: max(1, hosts * per_node) for role, (hosts, per_node) in sizes.items()}
    original_engines = max(number(options, "vllm.num_engines", 0, 0), 1)
    gpus_per_engine = number(options, "vllm.tensor_parallel_size", 1)
    colocated = options.get("train.colocate_all") and not options.get("train.async_enable")
    if CRITIC in sizes and options.get("train.colocate_critic_reward"):
        sizes[REWARD] = openrlhf_rules.size_of(options, REWARD)

    counts = layout_search.counts(None, available, batch)
    for policy, critic in itertools.product(counts, counts):
        if critic > policy or (critic != policy and not sizes.keys() & {CRITIC, REWARD}):
            continue
        totals = {POLICY: policy, REFERENCE: policy, CRITIC: critic, REWARD: critic}
        for gpus_per_node in layout_search.per_node(policy, nodes)[:2]:
            layout = _role_flags({role: totals[role] for role in sizes}, gpus_per_node)
            without_engines = options | layout | {"vllm.num_engines": 0}
            training_gpus = int(_demand(script, without_engines, []).total("GPU"))
            if colocated:
                engines = policy // gpus_per_engine
                gpus = training_gpus
            else:
                engines = min((available - training_gpus) // gpus_per_engine, original_engines)
                gpus = training_gpus + engines * gpus_per_engine

            if engines > 0 and training_gpus <= available:
                shares = [totals[role] / original_gpus[role] for role in original_gpus]
                shares.append(engines / original_engines)
                yield gpus, min(shares), layout | {"vllm.num_engines": engines}


def _role_flags(gpus_by_role: dict[str, int], most_per_node: int) -> Options:
    """Returns the OpenRLHF flags that give each role its GPUs, spread evenly over nodes."""
    flags: Options = {}
    for role, gpus in gpus_by_role.items():
        prefix = openrlhf_rules.PREFIXES[role]
        gpus_per_node = math.gcd(most_per_node, gpus)
        flags[f"{prefix}.num_nodes"] = gpus // gpus_per_node
        flags[f"{prefix}.num_gpus_per_node"] = gpus_per_node
    return flags


def _checkpoints(script: Script, plan: Plan) -> list[str]:
    """Returns a warning if a script saves its checkpoints to a relative path, and otherwise none."""
    work = plan.demand.workload
    key = "trainer.default_local_dir" if script.trainer == VERL else "ckpt.path"
    folder = str(script.options.get(key, "."))
    if not work or not work.checkpoints or script.trainer == SFT or folder.startswith(("/", "~", "$")):
        return []
    return [
        f"{key} is a relative path, so checkpoints land where Ray runs each rank, and a resume may miss them"
    ]
