"""Moves the arguments of a job's command into an environment variable, to hide them from other users.

Every account on a machine can read a process's command line, but not its environment.

`python -m clusterctl.node.jobs.arguments MODULE` runs MODULE as if those arguments had followed it.
"""

from __future__ import annotations

import json
import os
import re
import runpy
import sys
from collections.abc import Mapping, Sequence

VARIABLE = "CLUSTERCTL_ARGUMENTS"
_THIS = "clusterctl.node.jobs.arguments"
# Given one program by -c, bash execs it. Under `eval`, bash stays as the program's parent, so it traps
# SIGTERM so that it does not exit before the program has saved its work.
_SHELL = (
    '[ -z "$BASH_VERSION" ] || trap exit TERM; '
    f'_clusterctl=${VARIABLE}; unset {VARIABLE}; eval "$_clusterctl"'
)


def hidden(command: Sequence[str], env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Returns an equivalent command and environment, with the command's arguments moved into a variable.

    It changes `sh -c TEXT`, `python -m MODULE ARGUMENT...` and `deepspeed ... --module MODULE ARGUMENT...`.
    Any other command is returned unchanged.
    """
    if len(command) == 3 and list(command[:2]) == ["sh", "-c"]:
        return ["sh", "-c", _SHELL], {**env, VARIABLE: command[2]}

    at = _module_at(command)
    if at is None or not command[at + 1 :]:
        return list(command), dict(env)
    arguments = json.dumps(command[at + 1 :], ensure_ascii=False)
    return [*command[:at], _THIS, command[at]], {**env, VARIABLE: arguments}


def _module_at(command: Sequence[str]) -> int | None:
    """Returns the index of the module's name in a `python -m` or `deepspeed --module` command, or None."""
    if command[0] == "deepspeed" and "--module" in command:
        return command.index("--module") + 1
    if len(command) > 2 and re.fullmatch("-[A-Za-z]*m", command[1]):
        return 2
    return None


def main() -> None:
    """Restores the hidden arguments from the environment, and runs the module named on the command line."""
    module = sys.argv.pop()  # DeepSpeed has put --local_rank before it
    sys.argv += json.loads(os.environ.pop(VARIABLE))
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
