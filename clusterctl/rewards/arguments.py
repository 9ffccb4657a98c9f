"""Decides what each parameter of a reward function gets.

docs/reference/rewards.md has the table of names.
"""

import dis
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, Signature
from operator import attrgetter
from types import CodeType, SimpleNamespace
from typing import Any

from clusterctl.common.data.rows import fold
from clusterctl.common.runfolder.records import warn
from clusterctl.common.user_code import InvalidFunction
from clusterctl.rewards.base import Completion, FunctionContext
from clusterctl.rewards.conventions import (
    CONVENTIONS,
    OPENRLHF,
    OURS,
    PLURAL_NAMES,
    SINGULAR_NAMES,
    TRL,
    VERL,
    Convention,
    Getter,
)

_TRAINER_NAMES = ("trainer_state", "log_metric", "log_extra")  # TRL passes these once for a batch
_KNOWN_NAMES = set(SINGULAR_NAMES).union(*(one.responses | one.others for one in CONVENTIONS))
_RESPONSE_NAMES = [*OURS.responses, *VERL.responses]
_NAMES_AT_POSITION = (["prompt"], _RESPONSE_NAMES, ["answer", "ground_truth"])
_LIKE_A_RESPONSE = {"prediction", "pred", "output", "generated", "generation", "hypothesis", "candidate"}
_LIKE_AN_ANSWER = {"reference", "ref", "gold", "label", "target", "expected", "truth", "gt", "solution"}
_FIX = "make it take (prompt, response, answer), or name its parameters as verl, TRL or OpenRLHF do"


class NoSuchColumn(InvalidFunction):
    """A parameter with no default has a name that we do not know, and that no column of the data has."""


@dataclass(frozen=True)
class Binding:
    """How to call one reward function: the getter for each of its arguments."""

    convention: Convention
    by_position: list[Getter]
    by_name: dict[str, Getter]
    of_trainer: list[str]  # those of _TRAINER_NAMES that the function takes

    def arguments(self, batch: list[Completion], parts: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Returns the arguments of one call. What the function logs as a metric goes into `parts`."""
        positional = [self._value(getter, batch) for getter in self.by_position]
        named = {name: self._value(getter, batch) for name, getter in self.by_name.items()}

        progress = batch[0].progress
        trainer_arguments = {
            "trainer_state": SimpleNamespace(**progress) if progress else None,
            "log_metric": parts.__setitem__,
            "log_extra": lambda *_, **__: None,
        }
        for name in self.of_trainer:
            named[name] = trainer_arguments[name]
        return positional, named

    def _value(self, getter: Getter, batch: list[Completion]) -> Any:
        if self.convention.in_lists:
            return [getter(completion) for completion in batch]
        return getter(batch[0])


class _ParameterList:
    """The facts about a function's signature that decide how it is called."""

    def __init__(self, signature: Signature) -> None:
        parameters = signature.parameters.values()
        kinds = {parameter.kind for parameter in parameters}
        self.has_args = Parameter.VAR_POSITIONAL in kinds
        self.has_kwargs = Parameter.VAR_KEYWORD in kinds

        starred = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        self.named = [parameter for parameter in parameters if parameter.kind not in starred]
        self.names = [parameter.name for parameter in self.named]
        positional = [parameter.name for parameter in self.named if parameter.kind != Parameter.KEYWORD_ONLY]
        self.leading = positional[:3]  # these may be (prompt, response, answer), whatever their names


def bind(signature: Signature, context: FunctionContext) -> Binding:
    """Returns how to call a function that has this signature.

    Raises InvalidFunction unless the parameters' names, or else their order, have a clear meaning.
    """
    parameters = _ParameterList(signature)
    convention, by_position = _choose_convention(signature, parameters, context)
    getters = _available_getters(convention, parameters.names, context)

    # A function that gets arguments in *args may be a decorator, which would pass names on a second time.
    fills_args = len(by_position) > len(parameters.leading)
    by_name: dict[str, Getter] = {}
    if parameters.has_kwargs and not fills_args:
        offered = _offered_in_kwargs(convention, getters, context)
        by_name = {name: getter for name, getter in offered.items() if name not in parameters.names}

    already_bound = min(len(by_position), len(parameters.leading))
    for parameter in parameters.named[already_bound:]:
        name = parameter.name
        is_required = parameter.default is parameter.empty
        replaces_default = convention.passes_columns or name in _KNOWN_NAMES or name == "finished"
        is_from_trainer = convention is TRL and name in _TRAINER_NAMES
        if name in getters and (is_required or replaces_default):
            if parameter.kind == parameter.POSITIONAL_ONLY:
                by_position.append(getters[name])
            else:
                by_name[name] = getters[name]
        elif is_required and not is_from_trainer:
            raise NoSuchColumn(
                f"takes {signature}, but {name} is none of the names that get a value, nor one of the data's "
                f"columns ({', '.join(context.columns)}); rename it, or give it a default"
            )

    of_trainer = []
    if convention is TRL:
        of_trainer = [name for name in _TRAINER_NAMES if name in parameters.names or parameters.has_kwargs]
    return Binding(convention, by_position, by_name, of_trainer)


def _choose_convention(
    signature: Signature, parameters: _ParameterList, context: FunctionContext
) -> tuple[Convention, list[Getter]]:
    """Returns the convention that a function follows, and the getters of the arguments that go by order."""
    leading = parameters.leading
    takes_three = len(leading) == 3 or parameters.has_args
    if takes_three and _keeps_order(leading, parameters.names, context):
        return OURS, [OURS.others["prompt"], OURS.responses["response"], OURS.others["answer"]]

    fitting = [convention for convention in CONVENTIONS if convention.responses.keys() & parameters.names]
    if not fitting:
        raise InvalidFunction(f"takes {signature}, and none of those is clearly the response; {_FIX}")

    if fitting[0] is OPENRLHF and leading[:1] == ["queries"] and _keeps_openrlhf_order(leading):
        in_order = [*OPENRLHF.responses.values(), *OPENRLHF.others.values()]
        return OPENRLHF, in_order[: len(leading)]
    return fitting[0], []


def _available_getters(
    convention: Convention, names: list[str], context: FunctionContext
) -> dict[str, Getter]:
    """Returns a getter for each name that a function with the parameters `names` could take.

    Where a column has a name of ours, the later of the updates below wins.
    """
    columns = {}
    for column in context.columns:
        columns[column.strip().casefold()] = _column_getter(column)
        columns[column] = _column_getter(column)

    getters = PLURAL_NAMES | columns if convention.in_lists else columns | SINGULAR_NAMES
    getters |= convention.others

    # The first name for the response that the function takes is the response. Any other may be a column.
    response_name = next((name for name in convention.responses if name in names), "")
    for name, getter in convention.responses.items():
        if name == response_name or name not in columns:
            getters[name] = getter

    getters.setdefault("finished", attrgetter("finished"))  # a column of that name wins
    return getters


def _column_getter(column: str) -> Getter:
    return lambda completion: completion.row.get(column)


def _offered_in_kwargs(
    convention: Convention, getters: dict[str, Getter], context: FunctionContext
) -> dict[str, Getter]:
    """Returns all that the convention's own trainer would pass to a function that takes **kwargs."""
    offered = {}
    if convention.passes_columns:
        offered = {column: getters[column] for column in context.columns}
    offered |= convention.others
    if convention is TRL:
        offered["completions"] = getters["completions"]
        offered["completion_ids"] = getters["completion_ids"]
    return offered


def check_answers(function: Callable[..., Any], context: FunctionContext) -> None:
    """Checks a function that reads the answer against data that has none.

    Raises InvalidFunction if it reads a ground truth. It only warns for an `answer`, which may be None.
    """
    columns = {fold(column) for column in context.columns}
    answer_columns = {fold(context.answer_column), fold(context.answer_column.split(".")[0])}
    code = getattr(inspect.unwrap(function), "__code__", None)
    if not columns or not code or answer_columns & columns:
        return

    parameters = inspect.signature(function).parameters.values()
    required = {parameter.name for parameter in parameters if parameter.default is parameter.empty}
    needed = (required & _variables_read(code)) - columns
    fix = (
        f"the columns are {', '.join(context.columns)}; "
        'set data.answer to the one that holds it, or to a part of one, like "reward_spec.ground_truth"'
    )

    has_ground_truth = {"ground_truth", "reward_model"} & columns
    truths = needed & {"ground_truth", "ground_truths"}
    if truths and not has_ground_truth:
        raise InvalidFunction(f"reads {min(truths)}, but no row has one: {fix}")
    answers = needed & {"answer", "answers", "answer_cell", "labels"}
    if answers:
        warn(f"the reward reads {min(answers)}, which is None, since no row has an answer: {fix}")


def _variables_read(code: CodeType) -> set[str]:
    """Returns the local variables that a function reads, or shares with a function inside it."""
    read = set(code.co_cellvars)
    for instruction in dis.get_instructions(code):
        if "LOAD_FAST" not in instruction.opname:
            continue
        if isinstance(instruction.argval, tuple):  # from Python 3.13 on, one instruction may load two
            read.update(instruction.argval)
        else:
            read.add(instruction.argval)
    return read


def _keeps_order(leading: list[str], names: list[str], context: FunctionContext) -> bool:
    """Returns whether no parameter's name contradicts the order (prompt, response, answer)."""
    names_a_response = any(name in _RESPONSE_NAMES for name in names)
    for position in range(len(leading)):
        if not _fits_position(leading, position, names_a_response, context):
            return False
    later_names = names[len(leading) :]
    return not any(name in later_names for name in ("response", "completions", "solution_str"))


def _fits_position(
    leading: list[str], position: int, names_a_response: bool, context: FunctionContext
) -> bool:
    """Returns whether a leading parameter may stand for the prompt (0), response (1) or answer (2)."""
    name = leading[position]
    ends_with_answer = len(leading) == 3 and leading[2] in _LIKE_AN_ANSWER
    if position == 1 and name == "answer" and ends_with_answer:  # (question, answer, reference)
        return not names_a_response
    if name in ("prompt", "answer") or name in _RESPONSE_NAMES:
        return name in _NAMES_AT_POSITION[position]

    if name in context.columns:
        if position == 1:  # `solution` in the middle is the response, if nothing else is
            return name not in _KNOWN_NAMES and not names_a_response
        return name == (context.prompt_column if position == 0 else context.answer_column)

    if name == "finished":
        return False
    if name == "ground_truth":
        return position == 2 and context.answer_column.partition(".")[0] in context.columns
    if name in _LIKE_A_RESPONSE:
        return position == 1
    if name in _LIKE_AN_ANSWER and name != "solution":
        return position == 2
    return name not in _KNOWN_NAMES


def _keeps_openrlhf_order(leading: list[str]) -> bool:
    """Returns whether no name contradicts the order (queries, prompts, labels).

    OpenRLHF passes these by position, so people rename `labels`.
    """
    usual_names = [*OPENRLHF.responses, *OPENRLHF.others]
    for name, usual in zip(leading, usual_names, strict=False):
        means_something_else = name in _KNOWN_NAMES and name not in (usual, "answer")
        if means_something_else:
            return False
    return True
