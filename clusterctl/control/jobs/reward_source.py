"""Checks a reward function from its syntax tree, without running it.

What only running can show, such as a decorator's effect, is left to the trial run on a few rows.
"""

import ast
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

from clusterctl.common.user_code import TOO_DEEP
from clusterctl.rewards.arguments import InvalidFunction, NoSuchColumn, bind
from clusterctl.rewards.base import FunctionContext


def problem(path: Path, name: str, context: FunctionContext | None) -> str | None:
    """Returns what is wrong with a job's reward function, or None.

    `context` gives the data's columns. Without it, an argument that names an unknown column is not a problem.
    """
    try:
        function = _definition(path, name)
        if function:
            bind(_signature(function.args), context or FunctionContext(["answer"]))
    except InvalidFunction as error:
        return None if isinstance(error, NoSuchColumn) and context is None else str(error)
    return None


def class_problem(path: Path, name: str) -> str | None:
    """Returns what is wrong with an agent's file, which must be valid Python and define `name`, or None."""
    try:
        _definition(path, name, "classes")
    except InvalidFunction as error:
        return str(error)
    return None


def own_problem(path: Path, name: str, wanted: tuple[str, ...], by_name: bool) -> str | None:
    """Returns what is wrong with a reward function that verl or OpenRLHF calls directly, or None.

    The function must accept the arguments `wanted`. `by_name` is true for verl, which passes them by name and
    can also await an async function.
    """
    try:
        function = _definition(path, name)
        if not function:
            return None
    except InvalidFunction as error:
        return str(error)
    if not by_name and isinstance(function, ast.AsyncFunctionDef):
        return "is async; make it a plain function"
    signature = _signature(function.args)
    try:
        if by_name:
            signature.bind_partial(**dict.fromkeys(wanted))
        else:
            signature.bind(*wanted)
    except TypeError:
        return f"takes {signature}; make it take ({', '.join(wanted)})"
    return None


def _definition(
    path: Path, name: str, kinds: str = "functions"
) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    """Finds the top-level function `name` in a Python file, and raises InvalidFunction if nothing has that
    name.

    Returns None if only running the file would show what `name` is, as for an import or a decorated function.
    """
    try:
        tree = ast.parse(path.read_bytes(), path.name)
    except (SyntaxError, ValueError) as error:
        raise InvalidFunction(f"is not valid Python: {error}; correct it") from None
    except (RecursionError, MemoryError):  # the second is how the parser reports its own limit
        raise InvalidFunction(TOO_DEEP) from None
    functions = {
        node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
    function = functions.get(name)
    others = (node for node in _outside_functions(tree) if node is not function)
    if any(_binds(node) in (name, "*") for node in others) or (function and function.decorator_list):
        return None
    if function is None:
        classes = [node.name for node in tree.body if isinstance(node, ast.ClassDef)]
        defined = classes if kinds == "classes" else functions
        raise InvalidFunction(f"does not exist; the file's {kinds} are: {', '.join(defined) or 'none'}")
    return function


def _outside_functions(tree: ast.AST) -> list[ast.AST]:
    """Returns the syntax nodes that lie outside every function body.

    A local variable, such as `score` within `def score`, does not replace the function, so it must not be
    seen.
    """
    nodes = [tree]
    for node in nodes:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            nodes += ast.iter_child_nodes(node)
    return nodes


class _Default:
    """Stands for a parameter's default value, and prints as `...` in a signature."""

    def __repr__(self) -> str:
        return "..."


def _signature(takes: ast.arguments) -> Signature:
    """Builds an `inspect.Signature` from the parameters of a function's syntax tree."""

    def parameter(argument: ast.arg, kind: Any, has_default: bool = False) -> Parameter:
        return Parameter(argument.arg, kind, default=_Default() if has_default else Parameter.empty)

    parameters = []
    positional = takes.posonlyargs + takes.args
    first_default = len(positional) - len(takes.defaults)
    for index, argument in enumerate(positional):
        is_positional_only = index < len(takes.posonlyargs)
        kind = Parameter.POSITIONAL_ONLY if is_positional_only else Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(parameter(argument, kind, index >= first_default))
    if takes.vararg:
        parameters.append(parameter(takes.vararg, Parameter.VAR_POSITIONAL))
    for argument, default in zip(takes.kwonlyargs, takes.kw_defaults, strict=True):
        parameters.append(parameter(argument, Parameter.KEYWORD_ONLY, default is not None))
    if takes.kwarg:
        parameters.append(parameter(takes.kwarg, Parameter.VAR_KEYWORD))

    by_name = {found.name: found for found in parameters}  # a repeated name is reported when the file loads
    return Signature(list(by_name.values()))


def _binds(node: ast.AST) -> str | None:
    """Returns the name that a syntax node assigns, imports or defines, or None."""
    if isinstance(node, ast.Name):
        return node.id if isinstance(node.ctx, ast.Store) else None
    return getattr(node, "asname", None) or getattr(node, "name", None)
