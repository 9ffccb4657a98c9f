"""The reward of the job beside this file. It scores one response at a time."""

import re


def score(response: str, answer: str, finished: bool) -> dict[str, float]:
    """Pays 1 if the response's last number is the answer, and 0.1 more if it was not cut off.

    Arguments go by name: `prompt`, `row` and any column of the data can be asked for too.
    """
    numbers = re.findall(r"-?\d+(?:\.\d+)?", response.replace(",", ""))
    correct = float(bool(numbers) and numbers[-1] == answer)
    total = correct + 0.1 if finished else correct

    # Training uses "score". Each other entry becomes a metric, such as reward/parts/correct.
    return {"score": total, "correct": correct}
