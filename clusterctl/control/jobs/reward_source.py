"""Checks a reward function by its syntax tree. The trial checks the rest, such as a decorator's effect."""

import ast
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

from clusterctl.common.user_code import TOO_DEEP
from clusterctl.rewards.arguments import InvalidFunction, NoSuchColumn, bind
from clusterctl.rewards.base import FunctionContext


def problem(path: Path, name: str, context: FunctionContext | None) -> str | None:
    """Check a job's reward function. Without `context`, the data's columns are not known here."""
    try:
        function = _definition(path, name)
        if function:
            bind(_signature(function.args), context or FunctionContext(["answer"]))
    except InvalidFunction as error:
        return None if isinstance(error, NoSuchColumn) and context is None else str(error)
    return None


def class_problem(path: Path, name: str) -> str | None:
    """Check that an agent's file is Python, and defines the name."""
    try:
        _definition(path, name, "classes")
    except InvalidFunction as error:
        return str(error)
    return None


def own_problem(path: Path, name: str, wanted: tuple[str, ...], by_name: bool) -> str | None:
    """Check a function that a trainer calls itself. Only verl passes by name, and can await."""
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
        signature.bind_partial(**dict.fromkeys(wanted)) if by_name else signature.bind(*wanted)
    except TypeError:
        return f"takes {signature}; make it take ({', '.join(wanted)})"
    return None


def _definition(
    path: Path, name: str, kinds: str = "functions"
) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    """Returns None if only running the file would show what `name` is."""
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
    """A local variable, such as `score` within `def score`, does not replace the function."""
    nodes = [tree]
    for node in nodes:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            nodes += ast.iter_child_nodes(node)
    return nodes


class _Default:
    def __repr__(self) -> str:
        return "..."


def _signature(takes: ast.arguments) -> Signature:
    def parameter(argument: ast.arg, kind: Any, has_default: bool = False) -> Parameter:
        return Parameter(argument.arg, kind, default=_Default() if has_default else Parameter.empty)

    ordered: list[tuple[ast.arg, Any]] = [(one, Parameter.POSITIONAL_ONLY) for one in takes.posonlyargs]
    ordered += [(one, Parameter.POSITIONAL_OR_KEYWORD) for one in takes.args]
    found = [
        parameter(*pair, place >= len(ordered) - len(takes.defaults)) for place, pair in enumerate(ordered)
    ]
    found += [parameter(takes.vararg, Parameter.VAR_POSITIONAL)] if takes.vararg else []
    for argument, default in zip(takes.kwonlyargs, takes.kw_defaults, strict=True):
        found.append(parameter(argument, Parameter.KEYWORD_ONLY, default is not None))
    found += [parameter(takes.kwarg, Parameter.VAR_KEYWORD)] if takes.kwarg else []
    return Signature(list({one.name: one for one in found}.values()))  # a repeated name fails when it loads


def _binds(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id if isinstance(node.ctx, ast.Store) else None
    return getattr(node, "asname", None) or getattr(node, "name", None)
