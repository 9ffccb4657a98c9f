"""What `try` shows."""

import textwrap
from typing import Any

from clusterctl import console


def show(result: dict[str, Any]) -> None:
    for number, row in enumerate(result["rows"], 1):
        tokens = f" ({console.count(row['tokens'], 'token')})" if row["tokens"] else ""
        console.say(f"Prompt {number}{tokens}", "bold")
        console.say(textwrap.indent(row["prompt"], "  | ", lambda _: True).removesuffix("\n"))
        parts = "".join(f", {name} {value:g}" for name, value in row["parts"].items())
        console.say(f"  answer    {'none' if row['answer'] is None else repr(row['answer'])}")
        if row["reward"] is not None:
            console.say(f"  response  {row['response']!r}")
            console.say(f"  reward    {row['reward']:g}{parts}")
    if any(row["reward"] is None for row in result["rows"]):
        console.say("Nothing was scored: a reward model needs its weights, and SFT has no reward", "dim")
    for warning in result["warnings"]:
        console.warn(warning)
