"""The built-in trainer: fill in the placement, and refuse a job that the cluster cannot hold."""

from collections.abc import Iterator

from clusterctl.config.ppo import Placement, PpoJob
from clusterctl.engines.base import Capacity, Launch
from clusterctl.errors import BadInput

MAX_CPUS = 16  # for one process; more threads than this gain little
GPU_MEMORY_UTILIZATION = {"shared": 0.4, "split": 0.85}


def prepare(job: PpoJob, nodes: list[Capacity]) -> Launch:
    if job.rollout.sequences % job.batch:
        raise BadInput(
            f"train.batch is {job.batch}, which does not divide the {job.rollout.sequences} sequences of a "
            f"step ({job.rollout.prompts} rollout.prompts x {job.rollout.samples} rollout.samples); "
            "change one of them"
        )
    placement = _place(job, nodes)
    utilization = job.rollout.gpu_memory_utilization or GPU_MEMORY_UTILIZATION[placement.mode]
    rollout = job.rollout.model_copy(update={"gpu_memory_utilization": utilization})
    job = job.model_copy(update={"placement": placement, "rollout": rollout})
    return Launch(job, ["python", "-m", "clusterctl.trainer"], placement.bundles(), _describe(job, nodes))


def _place(job: PpoJob, nodes: list[Capacity]) -> Placement:
    """The largest layout that fits. If none does, the error is about the smallest."""
    wanted = job.placement
    device = wanted.device or ("cuda" if any(node.gpus >= 1 for node in nodes) else "cpu")
    if device == "cpu" and wanted.tensor_parallel > 1:
        raise BadInput(
            f"placement.tensor_parallel is {wanted.tensor_parallel}, but the job runs on CPUs; set it to 1"
        )
    for key, ranks in (("learners", wanted.learners or 1), ("critics", wanted.critics or 1)):
        if not _divides(job, ranks):
            micro = f" x {job.train.micro_batch} train.micro_batch" if job.train.micro_batch else ""
            raise BadInput(
                f"train.batch is {job.batch}, which does not divide by {ranks} placement.{key}{micro}; "
                f"make it a multiple of {ranks * (job.train.micro_batch or 1)}, or change the others"
            )
    for layout in _layouts(job, nodes, device):
        problem = _problem(layout, nodes)
        if problem is None:
            return layout
    raise BadInput(problem)


def _divides(job: PpoJob, ranks: int) -> bool:
    return job.batch % (ranks * (job.train.micro_batch or 1)) == 0


def _layouts(job: PpoJob, nodes: list[Capacity], device: str) -> Iterator[Placement]:
    """Every way to fill in what the user left out, best first. There is at least one."""
    wanted = job.placement
    width = wanted.tensor_parallel
    room = sum(int(node.gpus) if device == "cuda" else node.cpus >= 1 for node in nodes) - wanted.critics
    most = room
    if wanted.mode == "split":
        most = room - wanted.engines * width if wanted.engines else room // 2
    counts = [count for count in range(max(most, width), 0, -1) if _divides(job, count)]
    if wanted.mode == "shared":
        counts = [count for count in counts if count >= (wanted.engines or 1) * width] or counts
    most_cpus = 1 if device == "cuda" else min(MAX_CPUS, int(max([1, *(node.cpus for node in nodes)])))
    if device == "cuda" and job.train.offload:  # Adam then runs on the CPUs
        most_cpus = max(1, min([MAX_CPUS, *(int(node.cpus // node.gpus) for node in nodes if node.gpus)]))
    for learners in [wanted.learners] if wanted.learners else counts:
        spare = learners if wanted.mode == "shared" else room - learners
        for engines in [wanted.engines] if wanted.engines else range(max(spare // width, 1), 0, -1):
            for cpus in [wanted.cpus] if wanted.cpus else _cpu_shares(nodes, most_cpus):
                filled = {"device": device, "learners": learners, "engines": engines, "cpus": cpus}
                yield wanted.model_copy(update=filled)


def _cpu_shares(nodes: list[Capacity], most: int) -> range:
    """Ranks move in step, so none gains from more CPUs than the smallest node has."""
    return range(min([most, *(int(node.cpus) for node in nodes if node.cpus >= 1)]), 0, -1)


def _problem(layout: Placement, nodes: list[Capacity]) -> str | None:
    assert layout.learners and layout.engines
    engines = f"{layout.engines} engines x {layout.tensor_parallel} tensor_parallel"
    if layout.mode == "shared" and layout.engines * layout.tensor_parallel > layout.learners:
        return (
            f"placement has {engines} = {layout.engines * layout.tensor_parallel}, but in shared mode they "
            f'must fit beside the {layout.learners} learners; lower them, or set placement.mode = "split"'
        )
    roles = [f"{layout.learners} learners"]
    roles += [f"{layout.critics} critics"] if layout.critics else []
    roles += [engines] if layout.mode == "split" else []
    bundles = layout.bundles()
    for resource, offered in (("GPU", sum(n.gpus for n in nodes)), ("CPU", sum(n.cpus for n in nodes))):
        needed = sum(bundle.get(resource, 0) for bundle in bundles)
        each = f", at {layout.cpus} placement.cpus each" if resource == "CPU" else ""
        if needed > offered:
            return (
                f"placement needs {needed:g} {resource}s ({' + '.join(roles)}{each}), but the cluster has "
                f"{offered:g}; lower these numbers or add a node"
            )
    free = [{"CPU": node.cpus, "GPU": node.gpus} for node in nodes]
    for bundle in sorted(bundles, key=lambda bundle: -bundle["CPU"]):
        home = next((node for node in free if all(node[key] >= bundle[key] for key in bundle)), None)
        if home is None:
            shape = " and ".join(f"{amount:g} {key}s" for key, amount in bundle.items())
            sizes = ", ".join(f"{node.name}: {node.gpus:g} GPUs, {node.cpus:g} CPUs" for node in nodes)
            return (
                f"placement ({' + '.join(roles)}) needs {shape} together on one node, and none has that left "
                f"({sizes}); lower placement.tensor_parallel, engines or cpus"
            )
        for key, amount in bundle.items():
            home[key] -= amount
    return None


def _describe(job: PpoJob, nodes: list[Capacity]) -> list[str]:
    layout = job.placement
    each = "1 GPU" if layout.device == "cuda" else f"{layout.cpus} CPU{'s' * (layout.cpus != 1)}"
    models = ["policy"]
    models += ["reference"] if job.algorithm.kl_coef else []
    models += ["critic"] if job.has_critic and not layout.critics else []
    notes = [f"learners: {layout.learners} with {each} each ({', '.join(models)})"]
    if layout.critics:
        notes.append(f"critics: {layout.critics} with {each} each")
    if layout.tensor_parallel > 1:
        each = f"{layout.tensor_parallel} GPUs"
    where = "taking turns with the learners" if layout.mode == "shared" else f"with {each} each"
    notes.append(f"samplers: {layout.engines} {where}")
    idle = sum(int(node.gpus) for node in nodes) - sum(bundle.get("GPU", 0) for bundle in layout.bundles())
    if idle > 0:
        notes.append(f"unused GPUs: {idle:g}; the learners must divide train.batch = {job.batch}")
    return notes
