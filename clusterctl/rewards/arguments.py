"""Decides what each parameter of a reward function gets.

docs/guides/bring-data-and-rewards.md has the table of names.
"""

import dis
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, Signature
from types import SimpleNamespace
from typing import Any

from clusterctl.common.data.cells import structure
from clusterctl.common.data.rows import fold
from clusterctl.common.runfolder.records import warn
from clusterctl.common.user_code import InvalidFunction
from clusterctl.rewards.base import Completion, FunctionContext

Getter = Callable[[Completion], Any]


class NoSuchColumn(InvalidFunction):
    """A parameter that needs a value has a name that means nothing, unless the data has such a column."""


class MessageText(str):
    """Text that can also be read as a chat of one message: `text[0]["content"]`.

    TRL passes text or chats as the data has them, and a function is written for just one of the two.
    """

    role = "user"
    whole = ""

    def __getitem__(self, key: Any) -> Any:
        if key in ("role", "content"):
            return self.role if key == "role" else self.whole
        part = str(self)[key] if self or key not in (0, -1) else ""
        return _message_text(part, self.role, self.whole) if key in (0, -1) else part


def _message_text(text: str, role: str, whole: str | None = None) -> MessageText:
    made = MessageText(text)
    made.role = role
    made.whole = text if whole is None else whole
    return made


def _trl_completion(one: Completion) -> Any:
    chat = [{"role": "assistant", "content": one.response}]
    return one.turns or chat if one.messages else _message_text(one.response, "assistant")


def _label(one: Completion) -> Any:
    return one.answer_cell if isinstance(one.answer_cell, list | dict) else one.answer


def _extra_info(one: Completion) -> Any:
    cell = structure(one.row.get("extra_info")) or {}
    return {"num_turns": None, "rollout_reward_scores": {}} | cell if isinstance(cell, dict) else cell


def _response(one: Completion) -> str:
    return one.response


def _column(name: str) -> Getter:
    return lambda one: one.row.get(name)


@dataclass(frozen=True)
class Convention:
    """One trainer's way to call a reward function."""

    responses: dict[str, Getter]  # a function follows the convention if it takes one of these
    others: dict[str, Getter]
    in_lists: bool = False  # each argument is a list, with an item for each response
    batched: bool = False  # those lists may have more than one item
    passes_columns: bool = False  # else a column never takes the place of a parameter's default


_OURS: dict[str, Getter] = {
    "prompt": lambda one: one.prompt,
    "answer": lambda one: one.answer,
    "row": lambda one: one.row,
}
_VERL: dict[str, Getter] = {
    "data_source": lambda one: one.row.get("data_source", ""),
    "ground_truth": lambda one: _label(one) if one.ground_truth is None else one.ground_truth,
    "extra_info": _extra_info,
}
_SINGLE = _OURS | _VERL | {"answer_cell": _label}
_PLURAL = {f"{name}s": get for name, get in _SINGLE.items()} | {"answer": _OURS["answer"]}
OURS = Convention(dict.fromkeys(("response", "completion"), _response), _OURS, passes_columns=True)
VERL = Convention(dict.fromkeys(("solution_str", "predict_str", "model_output"), _response), _VERL)
OPENRLHF = Convention(
    {"queries": lambda one: one.rendered + (one.raw_response or one.response)},
    {"prompts": lambda one: one.rendered, "labels": _label},
    in_lists=True,
)
TRL = Convention(
    {"completions": _trl_completion, "completion_ids": lambda one: one.tokens, "responses": _response}
    | {"environments": lambda one: SimpleNamespace(**one.environment)},
    {"prompts": lambda one: one.messages or _message_text(one.prompt, "user")},
    in_lists=True,
    batched=True,
    passes_columns=True,
)
VERL_BATCH = Convention({"solution_strs": _response}, {f"{n}s": get for n, get in _VERL.items()}, True, True)
CONVENTIONS = (OURS, VERL, OPENRLHF, TRL, VERL_BATCH)

_TRAINER = ("trainer_state", "log_metric", "log_extra")  # TRL passes these once for a batch
_KNOWN = {*_SINGLE, *(name for one in CONVENTIONS for name in (*one.responses, *one.others))}
_IN_PLACE = (["prompt"], [*OURS.responses, *VERL.responses], ["answer", "ground_truth"])
_LIKE_A_RESPONSE = {"prediction", "pred", "output", "generated", "generation", "hypothesis", "candidate"}
_LIKE_AN_ANSWER = {"reference", "ref", "gold", "label", "target", "expected", "truth", "gt", "solution"}
_FIX = "make it take (prompt, response, answer), or name its parameters as verl, TRL or OpenRLHF do"


@dataclass(frozen=True)
class Binding:
    convention: Convention
    by_position: list[Getter]
    by_name: dict[str, Getter]
    of_trainer: list[str]  # the names of _TRAINER that it takes

    def arguments(self, batch: list[Completion], parts: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments of one call. What the function logs as a metric goes to `parts`."""

        def value(get: Getter) -> Any:
            return [*map(get, batch)] if self.convention.in_lists else get(batch[0])

        state = batch[0].progress and SimpleNamespace(**batch[0].progress)
        trainer = {
            "trainer_state": state,
            "log_metric": parts.__setitem__,
            "log_extra": lambda *_, **__: None,
        }
        named = {name: value(get) for name, get in self.by_name.items()}
        return [*map(value, self.by_position)], named | {name: trainer[name] for name in self.of_trainer}


def bind(signature: Signature, context: FunctionContext) -> Binding:
    """Raises InvalidFunction unless the parameters' names, or else their order, have a clear meaning."""
    parameters = signature.parameters.values()
    kinds = {parameter.kind for parameter in parameters}
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    names = [p.name for p in named]
    leading = [p.name for p in named if p.kind != p.KEYWORD_ONLY][:3]
    convention = next((one for one in CONVENTIONS if one.responses.keys() & names), None)
    first: list[Getter] = []
    if (len(leading) == 3 or Parameter.VAR_POSITIONAL in kinds) and _keeps_order(leading, names, context):
        convention = OURS
        first = [_OURS["prompt"], _response, _OURS["answer"]]
    elif convention is None:
        raise InvalidFunction(f"takes {signature}, and none of those is clearly the response; {_FIX}")
    elif convention is OPENRLHF and leading[:1] == ["queries"] and _keeps_openrlhf_order(leading):
        first = [*(OPENRLHF.responses | OPENRLHF.others).values()][: len(leading)]

    columns = {key: _column(name) for name in context.columns for key in (name.strip().casefold(), name)}
    taken = next((name for name in convention.responses if name in names), "")
    own = convention.others | {
        n: get for n, get in convention.responses.items() if n == taken or n not in columns
    }
    known = (_PLURAL | columns if convention.in_lists else columns | _SINGLE) | own
    known.setdefault("finished", lambda one: one.finished)  # a column of that name goes first
    by_name: dict[str, Getter] = {}
    in_args = len(first) > len(leading)  # as with a decorator, which would pass names on a second time
    if Parameter.VAR_KEYWORD in kinds and not in_args:
        by_name = {
            name: known[name] for name in context.columns if convention.passes_columns
        } | convention.others
        by_name |= {name: known[name] for name in ("completions", "completion_ids") if convention is TRL}
        by_name = {name: get for name, get in by_name.items() if name not in names}
    for parameter in named[min(len(first), len(leading)) :]:
        name = parameter.name
        required = parameter.default is parameter.empty
        if name in known and (required or convention.passes_columns or name in (*_KNOWN, "finished")):
            if parameter.kind == parameter.POSITIONAL_ONLY:
                first.append(known[name])
            else:
                by_name[name] = known[name]
        elif required and not (convention is TRL and name in _TRAINER):
            raise NoSuchColumn(
                f"takes {signature}, but {name} is none of the names that get a value, nor one of the data's "
                f"columns ({', '.join(context.columns)}); rename it, or give it a default"
            )
    of_trainer = [name for name in _TRAINER if name in names or Parameter.VAR_KEYWORD in kinds]
    return Binding(convention, first, by_name, of_trainer if convention is TRL else [])


def check_answers(function: Callable[..., Any], context: FunctionContext) -> None:
    """Raises InvalidFunction if the function reads a ground truth that no row has. Warns for an `answer`."""
    columns = {fold(column) for column in context.columns}
    code = getattr(inspect.unwrap(function), "__code__", None)
    if (
        not columns
        or not code
        or {fold(context.answer_column), fold(context.answer_column.split(".")[0])} & columns
    ):
        return
    read = {*code.co_cellvars}
    for instruction in dis.get_instructions(code):
        if "LOAD_FAST" in instruction.opname:  # from Python 3.13 on, one may load two names
            read.update(instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval])
    parameters = inspect.signature(function).parameters.values()
    needed = {one.name for one in parameters if one.default is one.empty and one.name in read} - columns
    fix = (
        f"the columns are {', '.join(context.columns)}; "
        'set data.answer to the one that holds it, or to a part of one, like "reward_spec.ground_truth"'
    )
    truths = set() if {"ground_truth", "reward_model"} & columns else {"ground_truth", "ground_truths"}
    lacking = needed & truths
    if lacking:
        raise InvalidFunction(f"reads {min(lacking)}, but no row has one: {fix}")
    lacking = needed & {"answer", "answers", "answer_cell", "labels"}
    if lacking:
        warn(f"the reward reads {min(lacking)}, which is None, since no row has an answer: {fix}")


def _keeps_order(leading: list[str], names: list[str], context: FunctionContext) -> bool:
    """Tell whether no name contradicts the order (prompt, response, answer)."""
    has_response = bool({*_IN_PLACE[1]} & {*names})
    own_columns = (context.prompt_column, None, context.answer_column)
    for place, name in enumerate(leading):
        if place == 1 and name == "answer" and leading[2:] and leading[2] in _LIKE_AN_ANSWER:
            in_place = not has_response  # (question, answer, reference)
        elif name in ("prompt", "response", "answer") or name in _IN_PLACE[1]:
            in_place = name in _IN_PLACE[place]
        elif name in context.columns:  # `solution` in the middle is the response, if nothing else is
            in_place = name == own_columns[place] or (place == 1 and name not in _KNOWN and not has_response)
        elif name == "finished":
            in_place = False
        elif name == "ground_truth":
            in_place = place == 2 and context.answer_column.partition(".")[0] in context.columns
        elif name in _LIKE_A_RESPONSE:
            in_place = place == 1
        elif name in _LIKE_AN_ANSWER - {"solution"}:
            in_place = place == 2
        else:
            in_place = name not in _KNOWN
        if not in_place:
            return False
    return not {"response", "completions", "solution_str"} & {*names[len(leading) :]}


def _keeps_openrlhf_order(leading: list[str]) -> bool:
    """OpenRLHF passes by position, so people rename `labels`."""
    order = [*OPENRLHF.responses, *OPENRLHF.others]
    return all(
        name == theirs or name not in _KNOWN - {"answer"}
        for name, theirs in zip(leading, order, strict=False)
    )
