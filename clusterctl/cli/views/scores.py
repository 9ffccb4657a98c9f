"""Prints the table of scores at the end of `clusterctl eval`."""

from typing import Any

from rich.text import Text

from clusterctl.control import console

SHARES = {"cut_off": "CUT OFF", "errors": "FAILED"}  # the column title of each share of the responses


def show(scores: dict[str, dict[str, Any]]) -> None:
    """Prints an evaluation's scores, with a row for each held-out data set.

    A score has its standard error beside it, unless the set has only one prompt.
    """
    cells_by_set = {name: _score_cells(result) for name, result in scores.items()}
    columns: list[str] = []
    for cells in cells_by_set.values():
        columns += [column for column in cells if column not in columns]

    for name, result in scores.items():
        cells_by_set[name] |= _share_cells(result)
        cells_by_set[name]["LENGTH"] = f"{result['length']:.1f}"
    columns += ["LENGTH", *SHARES.values()]
    if any("UNSCORED" in cells for cells in cells_by_set.values()):
        columns.append("UNSCORED")

    rows: list[list[str | Text]] = []
    for name, result in scores.items():
        row = [cells_by_set[name].get(column, "") for column in columns]
        rows.append([name, str(result["prompts"]), *row])
    console.table(["SET", "PROMPTS", *columns], rows)


def _score_cells(result: dict[str, Any]) -> dict[str, str]:
    """Returns a data set's reward, pass@k and parts of the reward as table cells, by column title."""
    errors = result["standard_errors"]
    cells = {}
    for key in ("reward", f"pass@{result['samples']}"):
        if key in result:
            cells[key.upper()] = _with_error(result[key], errors[key])
    for part, mean in result["parts"].items():
        cells[f"parts/{part}"] = _with_error(mean, errors["parts"].get(part))

    for part, share in result.get("part_shares", {}).items():
        if share < 1:
            cells[f"parts/{part}"] += f" (of {share:.1%})"
    return cells


def _with_error(mean: float, standard_error: float | None) -> str:
    if standard_error is None:
        return f"{mean:.3f}"
    return f"{mean:.3f} ± {standard_error:.3f}"


def _share_cells(result: dict[str, Any]) -> dict[str, str]:
    """Returns the percentages of responses that were cut off, failed or got no score, by column title."""
    cells = {title: f"{result[key]:.1%}" for key, title in SHARES.items() if result[key] is not None}
    if result["unscored"]:
        cells["UNSCORED"] = f"{result['unscored']:.1%}"
    return cells
