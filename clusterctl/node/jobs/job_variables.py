"""Delivers a job's environment variables to its Ray workers without putting a value on a command line.

The values travel in files inside the job's package, the archive that Ray unpacks as the working folder.

Ray puts a runtime environment's `env_vars` on the command line of each worker that it starts. So Ray gets
only a placeholder for each variable. It starts every worker through bash, which first reads the file that
BASH_ENV names. That file replaces each placeholder that is still there, so an actor's own `env_vars` win.
Ray's pip does not start through bash, and imports a `sitecustomize` that does the same.
"""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from pathlib import PurePosixPath

FOLDER = ".clusterctl-job"  # in the job's package
_SCRIPT = f"{FOLDER}/variables.sh"
_WITHHELD = "clusterctl-withheld"
_READ_AT_START = ("LD_", "LC_", "LANG", "PYTHON")  # by bash or pip, which take only "" for a missing value
# These get no placeholder: bash would obey it, or overwrite it.
_SHELLS_OWN = ("BASH_ENV", "POSIXLY_CORRECT", "IFS", "OPTIND", "OPTERR", "PS1", "PS2", "PS4", "PWD", "OLDPWD")
_READ_ONLY = ("BASHOPTS", "SHELLOPTS", "PPID", "UID", "EUID")  # in bash, so Ray gets the value
_PACKAGES = "../../../working_dir_files"  # from the folder in which Ray runs pip

# Ray expands $NAME and ${NAME} in a value, and leaves ${NAME-} to bash. The PYTHONPATH has the worker's
# working folder. If an actor has one of its own, the job's lies beside it.
_FIND_SCRIPT = (
    '$(IFS=:; for at in ${{PYTHONPATH-}}; do file="${{at-}}/../{package}/{script}"; '
    '[ -f "${{file-}}" ] && echo "${{file-}}" && exit; done; '
    "echo A worker with a working_dir of its own cannot get the env of its job on this node >&2; kill $$)"
)

_SCRIPT_START = f"""\
chmod 700 "${{BASH_SOURCE%/*}}"
unset BASH_ENV
while IFS= read -rd '' _clusterctl; do
  case $_clusterctl in BASH_ENV=*) export "$_clusterctl";; esac
done 2>/dev/null <"/proc/$PPID/environ"
_clusterctl=${{BASH_SOURCE##*/../}}
PYTHONPATH=${{PYTHONPATH/":{_PACKAGES}/${{_clusterctl%/*}}"/}}
"""
_SCRIPT_END = '[ ! -f "$BASH_ENV" ] || . "$BASH_ENV"\n'  # the node's, or the job's
_FOR_PIP = """\
import os

for name, (placeholder, value) in {values!a}.items():
    if os.environ.get(name) == placeholder:
        os.environ[name] = value
"""


def for_ray(variables: Mapping[str, str], package: str) -> dict[str, str]:
    """Returns the `env_vars` to give Ray for a job: placeholders for `variables`, and what replaces them.

    `package` is the URI of the job's package, which must contain the files that `texts` returns.
    """
    if not variables:
        return {}

    unpacked = PurePosixPath(package).stem
    for_pip = f"{_PACKAGES}/{unpacked}/{FOLDER}"
    found = {name: _placeholder(name) for name in variables if name not in _SHELLS_OWN}
    found.update({name: variables[name] for name in _READ_ONLY if name in variables})

    found["PYTHONPATH"] = f"{for_pip}:{_WITHHELD}" if "PYTHONPATH" in variables else for_pip
    found["BASH_ENV"] = _FIND_SCRIPT.format(package=unpacked, script=_SCRIPT)
    found["SHLVL"] = "1"  # at level 0 below sshd, bash reads .bashrc instead
    return found


def missing(variables: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    """Returns the names of the job's `variables` that did not reach a worker whose environment is `found`.

    Such a variable still has its placeholder in place of its value.
    """
    names = []
    for name, value in variables.items():
        in_worker = found.get(name)
        if in_worker != value and in_worker == _placeholder(name):
            names.append(name)
    return names


def _placeholder(name: str) -> str:
    """Returns the harmless value that Ray is given in place of the variable's real value."""
    if name == "PATH":  # Ray looks for bash there
        return f"$PATH:{_WITHHELD}"
    return "" if name.startswith(_READ_AT_START) else _WITHHELD


def texts(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the two scripts, for bash and for pip, that set `variables`, by name in the job's package."""
    if not variables:
        return {}
    lines = "".join(f"{_line(name, shlex.quote(value))}\n" for name, value in variables.items())
    values = {name: (_placeholder(name), value) for name, value in variables.items()}
    return {
        _SCRIPT: _SCRIPT_START + lines + _SCRIPT_END,
        f"{FOLDER}/sitecustomize.py": _FOR_PIP.format(values=values),
    }


def _line(name: str, quoted: str) -> str:
    """Returns the line of bash that replaces one variable's placeholder with its `quoted` value."""
    if name in _SHELLS_OWN:
        return f"export {name}={quoted}"
    if name == "PATH":
        return f"case $PATH in *:{_WITHHELD}) PATH={quoted};; esac"
    if name == "PYTHONPATH":  # Ray puts the working folder before it, and the node's own after it
        before = f"${{PYTHONPATH%%{_WITHHELD}*}}"
        after = f"${{PYTHONPATH#*{_WITHHELD}}}"
        return f"case $PYTHONPATH in *{_WITHHELD}*) PYTHONPATH={before}{quoted}{after};; esac"
    return f'[ "${name}" != "{_placeholder(name)}" ] || export {name}={quoted}'
