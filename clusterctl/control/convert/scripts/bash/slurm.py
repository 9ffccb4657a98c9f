"""The variables that Slurm gives a job, from its #SBATCH lines and the options of `sbatch` and `srun`."""

import itertools
import re

_SHORT = {"N": "nodes", "n": "ntasks", "c": "cpus-per-task", "J": "job-name", "G": "gpus"}
_OPTION = re.compile(r"(?<!\S)(?:--([\w-]+)[= ]|-([NncJG]))\s*['\"]?([^\s'\"]+)")
_COPIED = ("ntasks", "ntasks-per-node", "cpus-per-task", "gpus", "gpus-per-node", "gpus-per-task", "job-name")


def directives(text: str) -> str:
    """The options on #SBATCH lines. Slurm reads those before the first command."""
    lines = itertools.takewhile(lambda line: line.strip()[:1] in ("", "#"), text.splitlines())
    return " ".join(line[7:].partition(" #")[0] + " " for line in lines if line.startswith("#SBATCH"))


def variables(options: str, batch: bool) -> dict[str, str]:
    """A size that is a range, or an example's placeholder, is left unknown."""
    told = {name or _SHORT[letter]: value for name, letter, value in _OPTION.findall(options)}
    told = {name: value if re.fullmatch(r"[\w:.,-]+", value) else "" for name, value in told.items()}
    found = {f"SLURM_{name.upper().replace('-', '_')}": told.get(name, "") for name in _COPIED}
    nodes = told.get("nodes", "1" if batch and not told.keys() & {"ntasks", "gpus"} else "")
    nodes = nodes if nodes.isdecimal() else ""
    gres = re.search(r"(?:^|,)gpu(?::[\w.-]*[a-zA-Z][\w.-]*)?(?::(\d+))?(?:,|$)", told.get("gres", ""))
    gpus = told.get("gpus-per-node", told.get("gpus", "") if nodes == "1" else "").rpartition(":")[2]
    tasks = told.get("ntasks-per-node", "")
    each = told.get("gpus-per-task", "")
    if tasks.isdecimal() and each.isdecimal():
        gpus = gpus or str(int(tasks) * int(each))
    if nodes and tasks.isdecimal():
        found["SLURM_NTASKS"] = found["SLURM_NTASKS"] or str(int(nodes) * int(tasks))
    found |= {"SLURM_NNODES": nodes, "SLURM_JOB_NUM_NODES": nodes, "SLURM_NPROCS": found["SLURM_NTASKS"]}
    found["SLURM_GPUS_ON_NODE"] = gpus or ((gres[1] or "1") if gres else "")
    if not batch:
        del found["SLURM_JOB_NUM_NODES"]
    return {name: value for name, value in found.items() if value}
