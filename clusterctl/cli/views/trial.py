"""What `try` shows."""

import textwrap
from typing import Any

from clusterctl import console


def show(result: dict[str, Any]) -> None:
    for number, row in enumerate(result["rows"], 1):
        tokens = f" ({console.count(row['tokens'], 'token')})" if row["tokens"] else ""
        console.say(f"Prompt {number}{tokens}", "bold")
        _quote(row["prompt"])
        parts = "".join(f", {name} {value:g}" for name, value in row["parts"].items())
        console.say(f"  answer    {'none' if row['answer'] is None else repr(row['answer'])}")
        if row["reward"] is not None:
            console.say(f"  response  {row['response']!r}")
            for message in row.get("replies", []):
                console.say(f"  {message['role']:8}  {message['content']!r}")
            console.say(f"  reward    {row['reward']:g}{parts}")
    if rendering := next((row.get("rendering") for row in result["rows"]), None):
        console.say("An episode, as the model reads it", "bold")
        _quote(rendering)
    if any(row["reward"] is None for row in result["rows"]):
        console.say("Nothing was scored: a reward model needs its weights, and SFT has no reward", "dim")
    for warning in result["warnings"]:
        console.warn(warning)


def _quote(text: str) -> None:
    console.say(textwrap.indent(text, "  | ", lambda _: True).removesuffix("\n"))
