"""Writes the option lists of verl and OpenRLHF: `make option-lists`.

Takes the folder that holds their wheels and hydra-core, and the folder `engines` to write to. Neither trainer
is imported, since that would need its GPU packages.
"""

import argparse
import ast
import json
import re
import sys
from datetime import datetime
from importlib import metadata
from pathlib import Path

# The sections from which verl builds dataclasses, which refuse a key that is not one of their fields.
BUILT = ("actor_rollout_ref.", "critic.", "reward.reward_model.rollout.", "distillation.", "trainer.v1.")
UNTYPED = "algorithm.rollout_correction."  # a threshold there may be text, such as 0.5_2.0
ACTOR = "actor_rollout_ref.actor"
CHOICES = {  # the files, and the pattern of the text that holds the names
    "algorithm.adv_estimator": ("trainer/ppo/core_algos.py", r'(?m)^    [A-Z_]+ = ("\w+")$'),
    f"{ACTOR}.policy_loss.loss_mode": ("trainer/ppo/core_algos.py", r"@register_policy_loss\((.*)\)"),
    f"{ACTOR}.loss_agg_mode": ("workers/config/actor.py", r"valid_loss_agg_modes = \[([^]]*)\]"),
    "reward.reward_manager.name": ("experimental/reward_loop/reward_manager/*.py", r"@register\w*\((.*)\)"),
    "actor_rollout_ref.rollout.name": ("workers/rollout/replica.py", r"Registry\.register\((.*),"),
    "trainer.v1.trainer_mode": ("trainer/ppo/v1/*.py", r"@register_trainer\((.*)\)"),
    **{
        f"{role}.{key}": ("workers/config/" + file, pattern)
        for role in (ACTOR, "critic")
        for key, file, pattern in (
            ("strategy", "engine.py", r'self\.strategy in \[("fsdp"[^]]*)\]'),
            (
                "optim.lr_scheduler_type",
                "optimizer.py",
                r'self\.lr_scheduler_type in \[("constant", "cosine")\]',
            ),
            ("optim.warmup_style", "optimizer.py", r"self\.warmup_style in \[([^]]*)\]"),
        )
    },
}


def dataclass_fields(root):
    """The annotation of each field of each config class, with those that it inherits."""
    patterns = ("base_config.py", "*/config/*.py", "utils/*/config.py")
    trees = [ast.parse(file.read_text()) for pattern in patterns for file in sorted(root.glob(pattern))]
    classes = {node.name: node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)}

    def fields(name):
        found = {}
        for base in classes[name].bases:
            found |= fields(base.id) if getattr(base, "id", None) in classes else {}
        own = [node for node in classes[name].body if isinstance(node, ast.AnnAssign)]
        return found | {node.target.id: ast.unparse(node.annotation) for node in own}

    return {name: fields(name) for name in classes}


def kind(annotation):
    types = set(re.findall(r"\w+", annotation)) - {"Optional", "None"}
    return "boolean" if types == {"bool"} else "number" if types and types <= {"int", "float"} else "any"


def verl(root):
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf

    with initialize_config_dir(str(root / "trainer/config"), version_base=None):
        config = compose("ppo_trainer")
    classes = dataclass_fields(root)
    found = {"options": {}, "unset": [], "addable": {}, "closed": [], "choices": {}}

    def walk(table, prefix):
        fields = classes.get(table.get("_target_", "").rpartition(".")[2], {})
        if fields and prefix.startswith(BUILT):
            found["closed"].append(prefix[:-1])
            more = {name: text for name, text in fields.items() if name not in table and name[0] != "_"}
            found["addable"] |= {prefix + name: kind(text) for name, text in more.items()}
        for name, value in table.items():
            key = prefix + name
            if isinstance(value, dict):
                found["options"][key] = "table"
                walk(value, f"{key}.")
                continue
            annotation = "" if prefix == UNTYPED else fields.get(name, type(value).__name__)
            found["options"][key] = kind(annotation)
            found["unset"] += [key] * (OmegaConf.select(config, key, throw_on_missing=False) is None)

    walk(OmegaConf.to_container(config), "")
    for key, (files, pattern) in CHOICES.items():
        texts = [text for file in root.glob(files) for text in re.findall(pattern, file.read_text())]
        found["choices"][key] = sorted(set(re.findall(r'"([\w-]+)"', " ".join(texts))))
        assert found["choices"][key], key
    return found


def openrlhf(file):
    """Runs the statements that build the parser, and none of the others."""
    main = ast.parse(file.read_text()).body[-1].body
    end = next(at for at, node in enumerate(main) if "parse_args" in ast.unparse(node))
    names = {"argparse": argparse, "datetime": datetime}
    exec(compile(ast.Module(main[:end], []), file, "exec"), names)
    return {
        flag.removeprefix("--"): {"values": 1 if action.nargs is None else action.nargs}
        | ({"type": action.type.__name__} if action.type in (int, float) else {})
        | ({"choices": list(action.choices)} if action.choices else {})
        for action in names["parser"]._actions
        if action.dest != "help"
        for flag in action.option_strings
    }


def write(path, document):
    """One option on each line, so that a new release gives a readable diff."""

    def lines(part):
        if isinstance(part, str):
            return json.dumps(part)
        if isinstance(part, list):
            return "[\n" + ",\n".join(map(json.dumps, sorted(part))) + "\n]"
        return "{\n" + ",\n".join(f'"{name}": {json.dumps(part[name])}' for name in sorted(part)) + "\n}"

    path.parent.mkdir(exist_ok=True)
    path.write_text(
        "{\n" + ",\n".join(f'"{name}": {lines(part)}' for name, part in document.items()) + "\n}\n"
    )


if __name__ == "__main__":
    sources, engines = (Path(word).absolute() for word in sys.argv[1:])
    sys.path.insert(0, str(sources))
    write(engines / "verl/options.json", {"version": metadata.version("verl")} | verl(sources / "verl"))
    cli = sources / "openrlhf/cli"
    parsers = {"ppo": openrlhf(cli / "train_ppo_ray.py"), "sft": openrlhf(cli / "train_sft.py")}
    write(engines / "openrlhf/options.json", {"version": metadata.version("openrlhf")} | parsers)
