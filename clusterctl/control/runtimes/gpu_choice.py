"""Chooses which of a node's GPUs the cluster uses, and reports why any cannot be used. It does no I/O."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from clusterctl.common.config.inventory import Inventory
from clusterctl.node.gpus import nvidia_smi
from clusterctl.node.records import DetectedGpu, GpuFacts

DISPLAY_MEMORY = 8 << 30  # a GPU with more memory is never assumed to be only for the display


class Problem(NamedTuple):
    """Something that is wrong with a node, as two phrases for the user: the cause and the fix."""

    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.fix}"


@dataclass
class GpuChoice:
    """The GPUs of one node that the cluster uses, with any warnings, or the reason to refuse the node."""

    gpus: int | list[int] | None  # the inventory's value, or a list where Ray would pick the wrong GPUs
    selected: list[DetectedGpu] = field(default_factory=list)
    driver: int = 0  # the major version of the NVIDIA driver; 0 if no GPU is chosen
    refusal: Problem | None = None
    warnings: list[Problem] = field(default_factory=list)

    @property
    def capabilities(self) -> tuple[float, ...]:
        """The distinct compute capabilities of the chosen GPUs, lowest first."""
        return tuple(sorted({gpu["capability"] for gpu in self.selected if gpu["capability"]}))

    @property
    def memory(self) -> int | None:
        """The memory of the smallest chosen GPU in bytes, or None if it is not known."""
        return min((gpu["memory"] for gpu in self.selected if gpu["memory"]), default=None)


def should_probe(inventory: Inventory, name: str) -> bool:
    """True if a node should be probed for GPUs: the inventory neither turns them off nor gives it NPUs."""
    node = inventory.nodes[name]
    return node.gpus not in (0, []) and not node.npus


def choose(inventory: Inventory, name: str, found: GpuFacts, built: bool) -> GpuChoice:
    """Chooses a node's GPUs from those `found` on it, following its `gpus` key and CUDA_VISIBLE_DEVICES.

    `built` is True if clusterctl builds the node's runtime from a preset.
    """
    declared = inventory.nodes[name].gpus
    key = f"nodes.{name}.gpus"
    if found["fault"] and not found["gpus"]:
        cause = f"its NVIDIA driver does not work: {found['fault']}"
        return GpuChoice(
            declared, refusal=Problem(cause, f"{driver_fix(found['fault_kind'])}, or set {key} = 0")
        )
    if not found["gpus"]:
        return _without_nvidia_gpus(declared, key, found, built)

    visible = (inventory.env | inventory.nodes[name].env).get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        available = found["gpus"]
        chosen = _select(available, declared)
    else:
        available = _visible_gpus(found["gpus"], visible)
        chosen = available[: count(declared)]
    driver = int(found["driver"].partition(".")[0]) if chosen else 0
    choice = GpuChoice(declared, chosen, driver)

    mig_gpus = [gpu for gpu in chosen if gpu["mig"]]
    if found["fault"]:
        _report_lost_gpu(choice, found, visible, name)
    elif mig_gpus:
        choice.refusal = _mig_problem(mig_gpus, f"leave it out of {key}")
    elif len(chosen) < len(available) and visible is None and not isinstance(declared, list):
        kinds = {(gpu["name"], gpu["mig"]) for gpu in available}
        if declared is None or len(kinds) > 1:
            # List the indices: given only a count, CUDA would pick GPUs in its own order.
            choice.gpus = [gpu["index"] for gpu in chosen] or 0
        if declared is None:
            unused = [gpu for gpu in available if gpu not in chosen]
            choice.warnings = _unused_gpu_warnings(unused, key)
    return choice


def _report_lost_gpu(choice: GpuChoice, found: GpuFacts, visible: str | None, name: str) -> None:
    """Adds a warning or a refusal to `choice`, for a node on which a GPU has fallen off the PCI bus.

    CUDA skips the lost GPU when it numbers the devices, so a later index means a different GPU. The node is
    accepted only if every chosen GPU is named by its UUID, or by an index that has not shifted.
    """
    if visible is not None:
        devices = visible.replace(" ", "").split(",")
    elif isinstance(choice.gpus, list):
        devices = [str(index) for index in choice.gpus]
    else:
        devices = ["all"]

    fault = found["fault"]
    fix = driver_fix(found["fault_kind"])
    unshifted = {str(gpu["index"]) for position, gpu in enumerate(found["gpus"]) if gpu["index"] == position}
    unambiguous = all(device in unshifted or device.startswith("GPU-") for device in devices)
    has_mig = any(gpu["mig"] for gpu in choice.selected)
    if unambiguous and len(choice.selected) == len(devices) and not has_mig:
        choice.warnings = [Problem(f"{fault}, which may keep CUDA from the other GPUs too", fix)]
        return

    workaround = f"set nodes.{name}.gpus = 0"
    uuids = ",".join(gpu["uuid"][:12] for gpu in choice.selected if not gpu["mig"])
    if uuids:
        by_uuid = f'remove nodes.{name}.gpus and set nodes.{name}.env.CUDA_VISIBLE_DEVICES = "{uuids}"'
        workaround = f"to try the other GPUs, {by_uuid}; or {workaround}"
    choice.refusal = Problem(fault, f"{fix}. Until then, {workaround}")


def keep_largest(choice: GpuChoice, limit: int) -> GpuChoice:
    """Returns a copy of a GPU choice that keeps only the `limit` GPUs with the most memory."""
    kept = _select(choice.selected, limit)
    setting = [gpu["index"] for gpu in kept] if isinstance(choice.gpus, list) else limit
    return replace(choice, selected=kept, gpus=setting)


def count(devices: int | list[int] | None) -> int | None:
    """Returns the number of devices in a `gpus` or `npus` setting, which is a count or a list of indices."""
    return len(devices) if isinstance(devices, list) else devices


def _select(gpus: list[DetectedGpu], declared: int | list[int] | None) -> list[DetectedGpu]:
    """Returns the GPUs that the inventory's `gpus` setting selects.

    A list selects by index. A count selects the GPUs with the most memory, preferring those without MIG.
    With no setting, all are selected except MIG GPUs and small display GPUs.
    """
    if isinstance(declared, list):
        return [gpu for gpu in gpus if gpu["index"] in declared]
    if declared is not None:
        best = sorted(gpus, key=lambda gpu: (gpu["mig"], -gpu["memory"]))[:declared]
        return [gpu for gpu in gpus if gpu in best]

    largest = max(gpu["memory"] for gpu in gpus)
    for_display = [gpu for gpu in gpus if 0 < gpu["memory"] <= DISPLAY_MEMORY and gpu["memory"] < largest / 2]
    return [gpu for gpu in gpus if not gpu["mig"] and gpu not in for_display]


def _visible_gpus(gpus: list[DetectedGpu], visible: str) -> list[DetectedGpu]:
    """Returns the GPUs that a CUDA_VISIBLE_DEVICES value names by index, UUID prefix or MIG instance."""
    named = []
    for device in visible.replace(" ", "").split(","):
        if device.startswith("GPU-"):
            named += [gpu for gpu in gpus if gpu["uuid"].startswith(device)]
        elif device.startswith("MIG-"):
            named += [gpu for gpu in gpus if gpu["mig"]]
        else:
            named += [gpu for gpu in gpus if str(gpu["index"]) == device]
    return named


def _unused_gpu_warnings(unused: list[DetectedGpu], key: str) -> list[Problem]:
    """Returns warnings about the GPUs that were left out by default, for being small or split by MIG."""
    warnings = []
    for gpu in unused:
        if not gpu["mig"]:
            title = f"GPU {gpu['index']} ({gpu['name']}, {gpu['memory'] / 2**30:.0f} GiB)"
            cause = f"{title} is left out, as it is far smaller than the others"
            warnings.append(Problem(cause, f"list it in {key} to use it"))

    mig_gpus = [gpu for gpu in unused if gpu["mig"]]
    if mig_gpus:
        warnings.append(_mig_problem(mig_gpus, "go on without it: it is left out"))
    return warnings


def _mig_problem(gpus: list[DetectedGpu], alternative: str) -> Problem:
    indices = ",".join(dict.fromkeys(str(gpu["index"]) for gpu in gpus))
    cause = f"GPU {indices} is split by MIG, which clusterctl does not support"
    return Problem(cause, f"have root run `nvidia-smi -i {indices} -mig 0`, or {alternative}")


def _without_nvidia_gpus(
    declared: int | list[int] | None, key: str, found: GpuFacts, built: bool
) -> GpuChoice:
    """Returns the GPU choice for a node on which no NVIDIA GPU was detected.

    GPUs that lack a driver, or are AMD's, get a warning. The node is refused only if the inventory declares
    GPUs and clusterctl builds the runtime, because a user's own runtime may be able to use them.
    """
    if found["on_bus"]:
        gpus = declared
        cause = "it has an NVIDIA GPU, but no nvidia-smi on its PATH"
        problem = Problem(cause, f"install NVIDIA's driver, or set {key} = 0")
    elif found["amd"]:
        gpus = declared or 0  # without a setting, Ray would count the AMD GPUs
        cause = "its GPUs are AMD's, which clusterctl does not support"
        problem = Problem(cause, f"set {key} = 0 to use its CPUs alone")
    else:
        return GpuChoice(declared)

    if declared and built:
        return GpuChoice(gpus, refusal=problem)
    return GpuChoice(gpus, warnings=[problem])


def driver_fix(fault_kind: str) -> str:
    """Returns advice on how to fix an NVIDIA driver failure, given the `kind` of the DriverFailure."""
    if fault_kind == nvidia_smi.VERSION_MISMATCH:
        return "reboot the node, which still runs the kernel module from before an upgrade"
    if fault_kind == nvidia_smi.UNRESPONSIVE:
        return "look for Xid errors in `dmesg` and reboot the node"
    return "install or load the driver until `nvidia-smi` works there"
