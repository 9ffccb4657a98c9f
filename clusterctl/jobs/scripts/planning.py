"""Plans a launch script as it is written, with its own trainer's placement."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from clusterctl.config.job import Driver
from clusterctl.config.load import validate
from clusterctl.engines import native, openrlhf_rules, verl_rules
from clusterctl.engines.base import Capacity, Claim, Demand, Settings
from clusterctl.engines.memory import CRITIC, POLICY, REFERENCE, REWARD
from clusterctl.engines.native import Options, number
from clusterctl.jobs import inputs
from clusterctl.jobs.draft import about
from clusterctl.jobs.model_files import ModelFiles
from clusterctl.jobs.plan import shape_of
from clusterctl.jobs.scripts.launch import BOX, OTHER, SFT, VERL, Script, is_secret
from clusterctl.jobs.survey import Survey
from clusterctl.jobs.verdict import Plan, judge, smallest_change


def plan(script: Script, survey: Survey, online: bool) -> Plan:
    def attempt(settings: Settings) -> Plan:
        found = judge(_demand(script, script.options | settings, survey.nodes), survey, shape)
        found.change = {script.spelling(name): value for name, value in settings.items()}
        return found

    with about(str(script.path)):
        work = _demand(script, script.options, survey.nodes).workload
    model = work.model if work else ""
    shape, unknown = shape_of(ModelFiles(model, inputs.local(model, script.path.parent), online))
    found = attempt({})
    if not found.fits and (better := smallest_change(attempt, _rounds(script, found))):
        found.offer(better)
    found.notes = [f"{script.path}: a launch of {script.trainer}"]
    found.warnings += script.notes + unknown + _checkpoints(script, found)
    found.warnings += [
        f"not judged: {thing}" for thing in script.dropped if "argument" in thing or "launch" in thing
    ]
    for texts in (found.problems, found.warnings):
        texts[:] = [re.sub(r"\w+(\.\w+)+", lambda name: script.spelling(name[0]), text) for text in texts]
    return found


def _demand(script: Script, options: Options, nodes: list[Capacity]) -> Demand:
    if script.trainer == OTHER:
        demand = Demand([], [], warnings=["what this program will ask of Ray cannot be known; import it"])
    elif script.trainer == VERL:
        demand = verl_rules.demand(options, nodes)
    elif script.trainer == SFT:
        hosts, each = script.ranks()
        each = each or max([1, *(node.devices for node in nodes)])
        demand = openrlhf_rules.sft_demand(options, hosts, hosts * each, native.device(nodes))
    else:
        demand = openrlhf_rules.ppo_demand(options, nodes, box=script.trainer == BOX)
    driver = validate(Driver, script.submit.get("driver", {}), "the entry point")
    if driver.bundle or driver.labels:
        demand.claims.insert(0, Claim(("driver",), 1, driver.bundle, labels=driver.labels))
    shown = {name: "***" if is_secret(name) else value for name, value in script.written.items()}
    words = verl_rules.words if script.trainer == VERL else openrlhf_rules.words
    return replace(demand, command=[*script.start, *words(shown)])


def _rounds(script: Script, plan: Plan) -> Iterator[list[Settings]]:
    """Other batch sizes; other layouts, with the fewest changes and the most GPUs first; then both."""
    options, nodes, batches = script.options, plan.survey.nodes, plan.demand.batches
    sizes: list[Settings] = [*batches.nearest()] if batches else []
    fewer_cpus: list[Settings] = [{verl_rules.STORAGE_UNITS: 1}] if script.trainer == VERL else []
    yield sizes + fewer_cpus
    if batches is None or script.trainer == SFT:
        return
    layouts = (_verl_layouts if script.trainer == VERL else _openrlhf_layouts)(
        script, nodes, batches.sequences
    )
    ranked = [
        (gpus, balance, {name: value for name, value in layout.items() if _now(options, name) != value})
        for gpus, balance, layout in layouts
    ]
    ranked.sort(key=lambda found: (len(found[2]), -found[0], -found[1]))
    for _, alike in itertools.groupby(ranked, lambda found: len(found[2])):
        yield [layout | size for _, _, layout in alike for size in [{}, *sizes[:2], *fewer_cpus]]


def _now(options: Options, name: str) -> object:
    return options.get(name, 1 if name.endswith("nodes") else 8 if name.endswith("per_node") else None)


def _verl_layouts(script: Script, nodes: list[Capacity], batch: int) -> Iterator[tuple[int, float, Options]]:
    key = f"{verl_rules.ROLLOUT}.tensor_model_parallel_size"
    width = number(script.options, key, 2)
    for total in native.counts(None, sum(node.devices for node in nodes), batch):
        for each in native.per_node(total, nodes):
            layout = {"trainer.nnodes": total // each, "trainer.n_gpus_per_node": each}
            yield total, each, layout | ({key: 1} if total % width else {})


def _openrlhf_layouts(
    script: Script, nodes: list[Capacity], batch: int
) -> Iterator[tuple[int, float, Options]]:
    """Each with its GPUs, and the least share of its own that a role keeps."""
    options, room = script.options, int(sum(node.gpus for node in nodes))
    sizes = openrlhf_rules.role_sizes(options, script.trainer == BOX)
    was = {role: max(1, hosts * each) for role, (hosts, each) in sizes.items()}
    engines, width = (
        number(options, "vllm.num_engines", 0, 0),
        number(options, "vllm.tensor_parallel_size", 1),
    )
    hybrid = options.get("train.colocate_all") and not options.get("train.async_enable")
    if CRITIC in sizes and options.get("train.colocate_critic_reward"):
        sizes[REWARD] = openrlhf_rules.size_of(options, REWARD)
    counts = native.counts(None, room, batch)
    for policy, critic in itertools.product(counts, counts):
        if critic > policy or (critic != policy and not sizes.keys() & {CRITIC, REWARD}):
            continue
        totals = {POLICY: policy, REFERENCE: policy, CRITIC: critic, REWARD: critic}
        for each in native.per_node(policy, nodes)[:2]:
            layout: Options = {}
            for role in sizes:
                prefix, part = openrlhf_rules.PREFIXES[role], math.gcd(each, totals[role])
                layout |= {f"{prefix}.num_nodes": totals[role] // part, f"{prefix}.num_gpus_per_node": part}
            used = int(_demand(script, options | layout | {"vllm.num_engines": 0}, []).total("GPU"))
            spare = (policy if hybrid else room - used) // width
            count = spare if hybrid else min(spare, max(engines, 1))
            if count > 0 and used <= room:
                shares = [totals[role] / was[role] for role in was] + [count / max(engines, 1)]
                yield (
                    used + (0 if hybrid else count * width),
                    min(shares),
                    layout | {"vllm.num_engines": count},
                )


def _checkpoints(script: Script, plan: Plan) -> list[str]:
    work, key = plan.demand.workload, "trainer.default_local_dir" if script.trainer == VERL else "ckpt.path"
    folder = str(script.options.get(key, "."))
    if not work or not work.checkpoints or script.trainer == SFT or folder.startswith(("/", "~", "$")):
        return []
    return [
        f"{key} is a relative path, so checkpoints land where Ray runs each rank, and a resume may miss them"
    ]
