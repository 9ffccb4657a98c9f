"""What `try` shows."""

import textwrap
from typing import Any

from clusterctl.control import console


def show(result: dict[str, Any]) -> None:
    for number, row in enumerate(result["rows"], 1):
        tokens = f" ({console.count(row['tokens'], 'token')})" if row["tokens"] else ""
        if "marked" in row:
            console.say(f"Example {number}{tokens}, with the loss between ⟦ and ⟧", "bold")
            _quote(row["marked"])
            continue
        console.say(f"Prompt {number}{tokens}", "bold")
        _quote(row["prompt"])
        console.say(f"  answer    {'none' if row['answer'] is None else repr(row['answer'])}")
        if row["reward"] is not None or "replies" in row:
            console.say(f"  response  {row['response']!r}")
        for message in row.get("replies", []):
            console.say(f"  {message['role']:8}  {message['content']!r}")
        if row["reward"] is not None:
            parts = "".join(f", {name} {value:g}" for name, value in row["parts"].items())
            console.say(f"  reward    {row['reward']:g}{parts}")
    rendering = next((row.get("rendering") for row in result["rows"]), None)
    if rendering:
        console.say("An episode, as the model reads it", "bold")
        _quote(rendering)
    if any(row["reward"] is None and "marked" not in row for row in result["rows"]):
        console.say("A row with no reward got None, or its reward is a model, which needs weights", "dim")
    for warning in result["warnings"]:
        console.warn(warning)


def _quote(text: str) -> None:
    console.say(textwrap.indent(text, "  | ", lambda _: True).removesuffix("\n"))
