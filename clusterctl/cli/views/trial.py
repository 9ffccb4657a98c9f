"""Prints the result of `clusterctl try`: a job's first prompts, and their rewards."""

import textwrap
from typing import Any

from clusterctl.control import console


def show(result: dict[str, Any]) -> None:
    """Prints the tried rows of a job's data, an agent's rendered episode if there is one, and warnings."""
    for number, row in enumerate(result["rows"], 1):
        tokens = f" ({console.count(row['tokens'], 'token')})" if row["tokens"] else ""
        if "marked" in row:
            console.say(f"Example {number}{tokens}, with the loss between ⟦ and ⟧", "bold")
            _quote(row["marked"])
        else:
            console.say(f"Prompt {number}{tokens}", "bold")
            _show_prompt(row)

    rendering = next((row.get("rendering") for row in result["rows"]), None)
    if rendering:
        console.say("An episode, as the model reads it", "bold")
        _quote(rendering)

    if any(row["reward"] is None and "marked" not in row for row in result["rows"]):
        why = "the reward function returned None, or the reward is a model, which `try` does not load"
        console.say(f"Where no reward is shown, {why}", "dim")
    for warning in result["warnings"]:
        console.warn(warning)


def _show_prompt(row: dict[str, Any]) -> None:
    """Prints a row's prompt and answer, and the response, an agent's replies and the reward if it has any."""
    _quote(row["prompt"])
    answer = "none" if row["answer"] is None else repr(row["answer"])
    console.say(f"  answer    {answer}")

    if row["reward"] is not None or "replies" in row:
        console.say(f"  response  {row['response']!r}")
    for message in row.get("replies", []):
        console.say(f"  {message['role']:8}  {message['content']!r}")

    if row["reward"] is not None:
        parts = "".join(f", {name} {value:g}" for name, value in row["parts"].items())
        console.say(f"  reward    {row['reward']:g}{parts}")


def _quote(text: str) -> None:
    """Prints text with a bar before every line, including the empty lines."""
    console.say(textwrap.indent(text, "  | ", lambda _: True).removesuffix("\n"))
