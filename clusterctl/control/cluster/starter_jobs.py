"""Writes the jobs that `init` leaves beside a new inventory: a GRPO job to edit, and the PPO demo."""

import os
from pathlib import Path

import clusterctl
from clusterctl.control import console
from clusterctl.errors import BadInput

GRPO_FOLDER = "grpo"
GRPO_FILES = ("job.toml", "reward.py", "train.jsonl", "eval.jsonl")
DEMO_FILES = ("ppo.toml", "examples/demo/reward.py", "examples/demo/train.jsonl", "examples/demo/eval.jsonl")


def write_starter_jobs(folder: Path) -> list[Path]:
    """Writes each starter job whose names are all free in `folder`, and returns the new files."""
    return _write_grpo_job(folder / GRPO_FOLDER) + _write_demo_job(folder)


def _write_grpo_job(target: Path) -> list[Path]:
    """Writes the GRPO job into a new folder.

    It has a folder of its own because the files beside a reward function are shipped with it.
    """
    if os.path.lexists(target):
        console.say(f"{target} exists, so the starter job for GRPO was not written")
        return []

    source = Path(__file__).with_name("grpo_starter")
    return write_new_files({target / name: (source / name).read_bytes() for name in GRPO_FILES})


def _write_demo_job(folder: Path) -> list[Path]:
    """Writes the job of `make demo`, whose files lie in the wheel or at the top of a checkout."""
    taken = [folder / name for name in DEMO_FILES if (folder / name).exists()]
    if taken:
        console.say(f"{taken[0]} exists, so the starter job for PPO was not written")
        return []

    package = Path(clusterctl.__file__).parent
    source = package / "starter"
    if not source.is_dir():
        source = package.parent
    return write_new_files({folder / name: (source / name).read_bytes() for name in DEMO_FILES})


def write_new_files(contents: dict[Path, bytes]) -> list[Path]:
    """Creates the files and returns their paths. A file that already exists is an error."""
    try:
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(content)
    except OSError as error:
        cause = f"cannot write {error.filename}: {error.strerror}"
        raise BadInput(f"{cause}; name another place with -i") from None
    return list(contents)
