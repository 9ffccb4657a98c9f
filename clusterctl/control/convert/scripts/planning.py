"""Plans a launch script as it is written, with its own trainer's placement."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from clusterctl.common.config.job import Driver
from clusterctl.common.config.load import validate
from clusterctl.control.convert.scripts import foreign
from clusterctl.control.convert.scripts.launch import BOX, OTHER, SFT, VERL, Script, is_secret
from clusterctl.control.engines import external
from clusterctl.control.engines.base import STRICT_PACK, Capacity, Claim, Demand, Settings
from clusterctl.control.engines.external import Options, number
from clusterctl.control.engines.memory import CRITIC, POLICY, REFERENCE, REWARD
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
# These choose the roles. A size that is not known is refused where it is read.
_DECIDE_NEEDS = (
    "algo.advantage.estimator",
    "reward.reward_model.enable_resource_pool",
    "distillation.enabled",
    "trainer.v1.trainer_mode",
)


def plan(script: Script, survey: ClusterCapacity, online: bool) -> Plan:
    def attempt(settings: Settings) -> Plan:
        found = judge(_demand(script, script.options | settings, survey.nodes), survey, shape)
        found.change = {script.spelling(name): value for name, value in settings.items()}
        return found

    foreign.refuse(script)
    with about(str(script.path)):
        work = _demand(script, script.options, survey.nodes).workload
    model = work.model if work else ""
    shape, unknown = shape_of(ModelFiles(model, inputs.local(model, script.path.parent), online))
    found = attempt({})
    if not found.fits and (better := smallest_change(attempt, _rounds(script, found))):
        found.offer(better)
    found.notes = [f"{script.path}: a launch of {script.trainer}"]
    found.warnings += script.notes + unknown + _checkpoints(script, found)
    found.warnings += [f"not judged: {thing}" for thing in script.unjudged]
    for texts in (found.problems, found.warnings):
        texts[:] = [re.sub(r"\w+(\.\w+)+", lambda name: script.spelling(name[0]), text) for text in texts]
    _check_options(script, found)
    return found


def _check_options(script: Script, plan: Plan) -> None:
    """A script in flat flags is plainly for an older OpenRLHF, so it is not held to today's."""
    options = script.options
    sft = script.trainer == SFT
    faults = []
    if script.trainer == VERL:
        dead = verl_rules.dead_keys(options)
        others = {name: value for name, value in options.items() if not verl_rules.dead_keys({name: value})}
        faults = dead + verl_options.problems(others, "VERL_USE_EXTERNAL_MODULES" in script.env)
    elif script.trainer not in (BOX, OTHER) and not script.flat:
        faults = openrlhf_options.problems(script.written, sft)
    elif script.trainer not in (BOX, OTHER):
        gone = [script.spelling(name) for name in options if name not in openrlhf_options.known(sft)]
        plan.warnings.append(
            "these flags are those of OpenRLHF before 0.10.2, and `clusterctl import` renames them"
            + f"; {openrlhf_rules.VERSION} has none for {', '.join(gone)}" * bool(gone)
        )
    if faults:
        plan.doubt = "it mends only the layout and the batches"
        plan.problems += faults


def _demand(script: Script, options: Options, nodes: list[Capacity]) -> Demand:
    if script.trainer == OTHER:
        kind = external.device(nodes)
        pools = foreign.pools(script)
        claims = [Claim(("program",), hosts, {kind: each}, STRICT_PACK) for hosts, each in pools]
        warning = "what this program will ask of Ray cannot be known; import it, and give it [needs]"
        demand = Demand([], claims, warnings=[warning], known=False)
    elif script.trainer == VERL:
        demand = verl_rules.demand({SAMPLER: "vllm"} | options, nodes)
        if SAMPLER not in options:
            demand.warnings.append(f"{SAMPLER} is left out; `import` makes it vllm, and verl itself needs it")
    elif script.trainer == SFT:
        hosts, each = script.ranks()
        each = each or max([1, *(node.devices for node in nodes)])
        demand = openrlhf_rules.sft_demand(options, hosts, hosts * each, external.device(nodes))
    else:
        demand = openrlhf_rules.ppo_demand(options, nodes, box=script.trainer == BOX)
    unread = [word for word in script.strays if external.unresolved("", word)]
    unread += [name for name in _DECIDE_NEEDS if external.unresolved(name, options.get(name))]
    demand.known = demand.known and not unread
    driver = validate(Driver, script.submit.get("driver", {}), "the entry point")
    if driver.bundle or driver.labels:
        demand.claims.insert(0, Claim(("driver",), 1, driver.bundle, labels=driver.labels))
    shown = {name: "***" if is_secret(name) else value for name, value in script.written.items()}
    words = verl_rules.words if script.trainer == VERL else openrlhf_rules.words
    return replace(demand, command=[*script.start, *words(shown)])


def _rounds(script: Script, plan: Plan) -> Iterator[list[Settings]]:
    """Yields changes to try: batch sizes, then layouts, with the fewest changes and the most GPUs first."""
    options = script.options
    nodes = plan.survey.nodes
    batches = plan.demand.batches
    sizes: list[Settings] = [*batches.nearest()] if batches else []
    fewer_cpus: list[Settings] = [{verl_rules.STORAGE_UNITS: 1}] if script.trainer == VERL else []
    yield sizes + fewer_cpus
    if batches is None or script.trainer == SFT:
        return
    layouts = _verl_layouts if script.trainer == VERL else _openrlhf_layouts
    ranked = [
        (gpus, balance, {name: value for name, value in layout.items() if _now(options, name) != value})
        for gpus, balance, layout in layouts(script, nodes, batches.sequences)
    ]
    ranked.sort(key=lambda found: (len(found[2]), -found[0], -found[1]))
    for _, alike in itertools.groupby(ranked, lambda found: len(found[2])):
        yield [layout | size for _, _, layout in alike for size in [{}, *sizes[:2], *fewer_cpus]]


def _now(options: Options, name: str) -> object:
    return options.get(name, 1 if name.endswith("nodes") else 8 if name.endswith("per_node") else None)


def _verl_layouts(script: Script, nodes: list[Capacity], batch: int) -> _Layouts:
    key = f"{verl_rules.ROLLOUT}.tensor_model_parallel_size"
    width = number(script.options, key, 2)
    for total in external.counts(None, sum(node.devices for node in nodes), batch):
        for each in external.per_node(total, nodes):
            layout = {"trainer.nnodes": total // each, "trainer.n_gpus_per_node": each}
            yield total, each, layout | ({key: 1} if total % width else {})


def _openrlhf_layouts(script: Script, nodes: list[Capacity], batch: int) -> _Layouts:
    """A layout's score is the smallest fraction of its GPUs in the script that any role keeps."""
    options = script.options
    room = int(sum(node.gpus for node in nodes))
    sizes = openrlhf_rules.role_sizes(options, script.trainer == BOX)
    was = {role: max(1, hosts * each) for role, (hosts, each) in sizes.items()}
    engines = number(options, "vllm.num_engines", 0, 0)
    width = number(options, "vllm.tensor_parallel_size", 1)
    hybrid = options.get("train.colocate_all") and not options.get("train.async_enable")
    if CRITIC in sizes and options.get("train.colocate_critic_reward"):
        sizes[REWARD] = openrlhf_rules.size_of(options, REWARD)
    counts = external.counts(None, room, batch)
    for policy, critic in itertools.product(counts, counts):
        if critic > policy or (critic != policy and not sizes.keys() & {CRITIC, REWARD}):
            continue
        totals = {POLICY: policy, REFERENCE: policy, CRITIC: critic, REWARD: critic}
        for each in external.per_node(policy, nodes)[:2]:
            layout: Options = {}
            for role in sizes:
                prefix = openrlhf_rules.PREFIXES[role]
                part = math.gcd(each, totals[role])
                layout |= {f"{prefix}.num_nodes": totals[role] // part, f"{prefix}.num_gpus_per_node": part}
            used = int(_demand(script, options | layout | {"vllm.num_engines": 0}, []).total("GPU"))
            spare = (policy if hybrid else room - used) // width
            count = spare if hybrid else min(spare, max(engines, 1))
            if count > 0 and used <= room:
                shares = [totals[role] / was[role] for role in was] + [count / max(engines, 1)]
                gpus = used if hybrid else used + count * width
                yield gpus, min(shares), layout | {"vllm.num_engines": count}


def _checkpoints(script: Script, plan: Plan) -> list[str]:
    work = plan.demand.workload
    key = "trainer.default_local_dir" if script.trainer == VERL else "ckpt.path"
    folder = str(script.options.get(key, "."))
    if not work or not work.checkpoints or script.trainer == SFT or folder.startswith(("/", "~", "$")):
        return []
    return [
        f"{key} is a relative path, so checkpoints land where Ray runs each rank, and a resume may miss them"
    ]
