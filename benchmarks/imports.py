"""How truly `import` and `plan` read the trainers' example scripts. See docs/benchmarks.md.

python -m benchmarks.imports CHECKOUT...     as root, after `make trainers`
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from clusterctl.control.convert import scripts
from clusterctl.control.convert.scripts import launch
from clusterctl.control.convert.scripts.script import OTHER, VERL, Script
from clusterctl.control.engines import dialects
from clusterctl.errors import BadInput
from tests.control.engines.kit import inventory, planned
from tests.control.engines.test_real_trainers import STAND_INS, ask
from tests.trainer import tiny

CLUSTER = inventory(*[{"gpus": 8, "cpus": 192}] * 64)
FILTERS = ("basename", "bash", "bc", "cat", "cut", "date", "dirname", "expr", "head", "readlink", "realpath")
FILTERS += ("sed", "seq", "tail", "tr", "wc")
RECORD = r"""
command_not_found_handle() { printf '%s\0' "$@" $'\1' >&9; }
ulimit() { :; }
tee() { cat; }  # its record would mingle with the trainer's
"""
SANDBOX = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc", "sh", "-c"]
READ_ONLY = 'mount -o remount,bind,ro / && exec 9>&1 >/dev/null env -i "$@"'


def bash_passes(path: Path, script: Script, tools: Path) -> object:
    """The trainer's options when bash runs the script, with no network and no program but text filters."""
    command = [*SANDBOX, READ_ONLY, "sh", f"PATH={tools}", f"BASH_ENV={tools}/record", "HOME=~", "bash", path]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=60)
    parse = dialects.overrides if script.trainer == VERL else dialects.flags
    for words in (line.split("\0")[:-1] for line in done.stdout.split("\1\0")):
        if script.start[-1] in words:
            words = words[words.index(script.start[-1]) + 1 :]
            return parse([word.replace(str(Path.cwd()), ".") for word in words])[0]
    return done.stderr[-300:]


def reading(path: Path, tools: Path) -> str:
    try:
        script = launch.read(path)
    except BadInput:
        return "refused"
    if script.notes or script.trainer == OTHER:
        return "warned of"
    theirs = bash_passes(path, script, tools)
    if theirs == script.written:
        return "read as bash does"
    if isinstance(theirs, dict):
        names = [name for name in theirs | script.written if theirs.get(name) != script.written.get(name)]
        theirs = {name: (theirs.get(name), script.written.get(name)) for name in names}
    print(f"  {path}: {theirs}")
    return "READ OTHERWISE"


def command_if_it_fits(path: Path, model: str) -> list[str] | None:
    with contextlib.suppress(BadInput):
        job = scripts.to_job(path).job
        if job.get("engine") in ("verl", "openrlhf") and (plan := planned(CLUSTER, job, Path.cwd())).fits:
            source = job["model"]["path"].removeprefix("node:")
            words = [
                word.replace(source, model).replace("{model.path}", model) for word in plan.demand.command
            ]
            return [word.replace("{run}", "/run") for word in words]
    return None


def measure(scratch: Path, model: str) -> Counter[str]:
    paths = sorted(Path("examples").rglob("*.sh"))
    counts = Counter(["scripts"] * len(paths) + [reading(path, scratch / "tools") for path in paths])
    commands = {path: command for path in paths if (command := command_if_it_fits(path, model))}
    engine = "verl" if Path("verl").is_dir() else "openrlhf"
    env = STAND_INS if engine == "openrlhf" else {}
    listed = json.dumps([*commands.values()])
    answers = json.loads(ask(engine, "ask_trainer.py", scratch, env=env, input=listed)[-1])
    for path, answer in zip(commands, answers, strict=True):
        counts.update(["fit", "accepted" if answer == "accepted" else "REJECTED"])
        print(f"  {path}: {answer}\n" * (answer != "accepted"), end="")
    return counts


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        (tools := Path(folder, "tools")).mkdir()
        (tools / "record").write_text(RECORD)
        for name in FILTERS:
            (tools / name).symlink_to(shutil.which(name) or "/bin/false")
        model = str(tiny.save_model(Path(folder, "model")))
        for checkout in sys.argv[1:] or sys.exit(__doc__):
            with contextlib.chdir(checkout):
                print(f"{checkout}: {dict(measure(Path(folder), model))}", flush=True)
