"""The ways in which trainers call a reward function: ours, verl's, OpenRLHF's and TRL's.

Each convention maps the names of parameters to getters, which take the argument from a `Completion`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from clusterctl.common.data.cells import structure
from clusterctl.rewards.base import Completion

Getter = Callable[[Completion], Any]


@dataclass(frozen=True)
class Convention:
    """One trainer's way to call a reward function."""

    responses: dict[str, Getter]  # a function follows the convention if it has a parameter of these names
    others: dict[str, Getter]
    in_lists: bool = False  # each argument is a list, with an item for each response
    batched: bool = False  # those lists may have more than one item
    passes_columns: bool = False  # if not, a column never takes the place of a parameter's default


class MessageText(str):
    """Text that can also be read as a chat of one message: `text[0]["content"]`.

    TRL passes text or chats as the data has them, and a function is written for just one of the two.
    """

    role = "user"
    whole = ""  # the message's content; `text[0]` is one character, but still knows it

    def __getitem__(self, key: Any) -> Any:
        if key == "role":
            return self.role
        if key == "content":
            return self.whole
        if key not in (0, -1):
            return str(self)[key]
        character = str(self)[key] if self else ""
        return _message_text(character, self.role, self.whole)


def _message_text(text: str, role: str, whole: str | None = None) -> MessageText:
    message = MessageText(text)
    message.role = role
    message.whole = text if whole is None else whole
    return message


def _trl_prompt(completion: Completion) -> Any:
    return completion.messages or _message_text(completion.prompt, "user")


def _trl_completion(completion: Completion) -> Any:
    """Returns the response as TRL passes it: as a list of messages if the prompt is one, and else as text."""
    if not completion.messages:
        return _message_text(completion.response, "assistant")
    if completion.turns:
        return completion.turns
    return [{"role": "assistant", "content": completion.response}]


def _trl_environment(completion: Completion) -> SimpleNamespace:
    return SimpleNamespace(**completion.environment)


def _openrlhf_query(completion: Completion) -> str:
    """Returns the prompt and the response as one text, with their special tokens."""
    return completion.rendered + (completion.raw_response or completion.response)


def _label(completion: Completion) -> Any:
    """Returns the answer: as the data has it if that is a list or a dict, and else as text."""
    if isinstance(completion.answer_cell, list | dict):
        return completion.answer_cell
    return completion.answer


def _verl_data_source(completion: Completion) -> Any:
    return completion.row.get("data_source", "")


def _verl_ground_truth(completion: Completion) -> Any:
    if completion.ground_truth is None:
        return _label(completion)
    return completion.ground_truth


def _verl_extra_info(completion: Completion) -> Any:
    """Returns the row's `extra_info`, with the keys that verl adds to it."""
    cell = structure(completion.row.get("extra_info")) or {}
    if not isinstance(cell, dict):
        return cell
    return {"num_turns": None, "rollout_reward_scores": {}} | cell


def _in_plural(getters: dict[str, Getter]) -> dict[str, Getter]:
    return {f"{name}s": getter for name, getter in getters.items()}


_response = attrgetter("response")

OURS = Convention(
    responses={"response": _response, "completion": _response},
    others={"prompt": attrgetter("prompt"), "answer": attrgetter("answer"), "row": attrgetter("row")},
    passes_columns=True,
)
VERL = Convention(
    responses={"solution_str": _response, "predict_str": _response, "model_output": _response},
    others={
        "data_source": _verl_data_source,
        "ground_truth": _verl_ground_truth,
        "extra_info": _verl_extra_info,
    },
)
OPENRLHF = Convention(
    responses={"queries": _openrlhf_query},
    others={"prompts": attrgetter("rendered"), "labels": _label},
    in_lists=True,
)
TRL = Convention(
    responses={
        "completions": _trl_completion,
        "completion_ids": attrgetter("tokens"),
        "responses": _response,
        "environments": _trl_environment,
    },
    others={"prompts": _trl_prompt},
    in_lists=True,
    batched=True,
    passes_columns=True,
)
VERL_BATCH = Convention(
    responses={"solution_strs": _response},
    others=_in_plural(VERL.others),
    in_lists=True,
    batched=True,
)
CONVENTIONS = (OURS, VERL, OPENRLHF, TRL, VERL_BATCH)  # a function follows the first that fits

# The names that a function of any convention may take, by whether its arguments are lists.
SINGULAR_NAMES = OURS.others | VERL.others | {"answer_cell": _label}
PLURAL_NAMES = _in_plural(SINGULAR_NAMES) | {"answer": OURS.others["answer"]}
