"""Runs in a trainer's environment. Gives each command on stdin to its real entry point, up to Ray."""

import contextlib
import io
import json
import runpy
import sys


class Accepted(BaseException):
    pass


def accept(*_, **__):
    raise Accepted


def openrlhf(command):
    import openrlhf.utils
    import ray

    ray.init = openrlhf.utils.get_strategy = accept
    start = next(index for index, word in enumerate(command) if word.startswith("openrlhf."))
    sys.argv = command[start:]
    runpy.run_module(command[start], run_name="__main__")


def verl(command):
    from verl.trainer import main_ppo
    from verl.utils.config import omega_conf_to_dataclass

    def run_ppo(config, **_):
        omega_conf_to_dataclass(config.actor_rollout_ref.rollout)  # which the workers do
        raise Accepted

    main_ppo.run_ppo = run_ppo
    sys.argv = [main_ppo.__file__, *command[3:], "hydra.run.dir=.", "hydra.output_subdir=null"]
    main_ppo.main()


answers = []
for command in json.load(sys.stdin):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            (verl if "verl" in command[2] else openrlhf)(command)
        except Accepted:
            answers.append("accepted")
        except (Exception, SystemExit) as error:
            answers.append(f"{error!r} {said.getvalue()[-600:]}")
print(json.dumps(answers))
