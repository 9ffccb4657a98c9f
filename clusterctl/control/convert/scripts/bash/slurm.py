"""Computes the SLURM_* variables that a job would get, from #SBATCH lines and sbatch or srun options."""

import itertools
import re

_SHORT = {"N": "nodes", "n": "ntasks", "c": "cpus-per-task", "J": "job-name", "G": "gpus"}
_OPTION = re.compile(r"(?<!\S)(?:--([\w-]+)[= ]|-([NncJG]))\s*['\"]?([^\s'\"]+)")
_COPIED = ("ntasks", "ntasks-per-node", "cpus-per-task", "gpus", "gpus-per-node", "gpus-per-task", "job-name")


def directives(text: str) -> str:
    """Returns the options on a script's #SBATCH lines. Like Slurm, it stops at the first command."""
    lines = itertools.takewhile(lambda line: line.strip()[:1] in ("", "#"), text.splitlines())
    options = [line.removeprefix("#SBATCH") for line in lines if line.startswith("#SBATCH")]
    return " ".join(option.partition(" #")[0] + " " for option in options)


def variables(options: str, batch: bool) -> dict[str, str]:
    """Returns the SLURM_* variables that the options of sbatch (if `batch`) or srun would set.

    A variable is left out if its option is a range, or a placeholder in an example script.
    """
    given = {}
    for name, letter, value in _OPTION.findall(options):
        given[name or _SHORT[letter]] = value if re.fullmatch(r"[\w:.,-]+", value) else ""
    env = {f"SLURM_{name.upper().replace('-', '_')}": given.get(name, "") for name in _COPIED}

    default_nodes = "1" if batch and not given.keys() & {"ntasks", "gpus"} else ""
    nodes = given.get("nodes", default_nodes)
    if not nodes.isdecimal():
        nodes = ""
    tasks_per_node = given.get("ntasks-per-node", "")
    if nodes and tasks_per_node.isdecimal() and not env["SLURM_NTASKS"]:
        env["SLURM_NTASKS"] = str(int(nodes) * int(tasks_per_node))

    env["SLURM_NNODES"] = nodes
    if batch:
        env["SLURM_JOB_NUM_NODES"] = nodes
    env["SLURM_NPROCS"] = env["SLURM_NTASKS"]
    env["SLURM_GPUS_ON_NODE"] = _gpus_per_node(given, nodes)
    return {name: value for name, value in env.items() if value}


def _gpus_per_node(given: dict[str, str], nodes: str) -> str:
    """Returns the number of GPUs on each node that Slurm options ask for, or "" if they do not say."""
    on_only_node = given.get("gpus", "") if nodes == "1" else ""
    gpus = given.get("gpus-per-node", on_only_node).rpartition(":")[2]
    if gpus:
        return gpus

    tasks_per_node = given.get("ntasks-per-node", "")
    gpus_per_task = given.get("gpus-per-task", "")
    if tasks_per_node.isdecimal() and gpus_per_task.isdecimal():
        return str(int(tasks_per_node) * int(gpus_per_task))

    gres = re.search(r"(?:^|,)gpu(?::[\w.-]*[a-zA-Z][\w.-]*)?(?::(\d+))?(?:,|$)", given.get("gres", ""))
    if not gres:
        return ""
    return gres[1] or "1"
