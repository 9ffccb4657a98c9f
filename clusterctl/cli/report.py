"""`report`: one HTML page that compares runs. It holds no script and loads nothing."""

import json
import time
from dataclasses import dataclass
from importlib.resources import files
from statistics import fmean
from typing import Any

import jinja2

from clusterctl import __version__, console
from clusterctl.cli import charts
from clusterctl.config.external import flatten
from clusterctl.jobs.records import Metrics, Sample, Samples, latest
from clusterctl.jobs.runs import Run
from clusterctl.jobs.store import Store, read_json
from clusterctl.runner import protocol
from clusterctl.runner.scrub import without_passwords

HEADLINES = {
    "reward/mean": "Reward",
    "eval/reward": "Held-out reward",
    "kl": "KL",
    "response/length": "Response length",
    "time/step": "Seconds per step",
}
MAX_OTHER_CHARTS = 60
COLOURS = ["#2f7ed8", "#e8792b", "#2fa66a", "#d6455d", "#9368d1", "#1fa8b8", "#b8960c", "#d664b5"]
Setting = tuple[str, list[str]]  # a key, and its value in each run


@dataclass(frozen=True)
class Entry:
    run: Run
    colour: str
    stored: dict[str, Any]  # job.json
    metrics: Metrics
    samples: Samples


def page(store: Store, runs: list[Run]) -> str:
    entries = [
        Entry(
            run,
            COLOURS[index] if index < len(COLOURS) else f"hsl({index * 137.5 % 360:g} 55% 50%)",
            read_json(store, f"{run.id}/{protocol.JOB}"),
            Metrics(store, run.id).update(),
            Samples(store, run.id).update(),
        )
        for index, run in enumerate(runs)
    ]
    names = {name for entry in entries for name in entry.metrics.curves}
    others = sorted(names - HEADLINES.keys())
    settings = _settings(entries)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.globals |= {"latest": latest, "pairs": _pairs, "duration": console.duration}
    return environment.from_string(files("clusterctl.cli").joinpath("report.html").read_text("utf-8")).render(
        entries=entries,
        headlines=[
            (name, title, _lines(entries, name)) for name, title in HEADLINES.items() if name in names
        ],
        phases=_phases(entries),
        others=[(name, _lines(entries, name)) for name in others[:MAX_OTHER_CHARTS]],
        left_out=others[MAX_OTHER_CHARTS:],
        different=[(key, values) for key, values in settings if len(set(values)) > 1],
        shared=[(key, values[0]) for key, values in settings if len(set(values)) == 1 and values[0]],
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        version=__version__,
    )


def _lines(entries: list[Entry], name: str) -> str:
    return charts.lines([entry.metrics.curves.get(name, {}) for entry in entries])


def _phases(entries: list[Entry]) -> str | None:
    """Side by side, not stacked, since phases overlap and some come only now and then."""
    curves = [entry.metrics.curves for entry in entries]
    names = list(
        {name: 0 for run in curves for name in run if name.startswith("time/") and name != "time/step"}
    )
    means = [[fmean(run[name].values()) if name in run else None for name in names] for run in curves]
    labels = [console.plain(name.removeprefix("time/")).encode("ascii", "replace").decode() for name in names]
    return charts.bars(labels, means) if names else None


def _settings(entries: list[Entry]) -> list[Setting]:
    tables = [entry.stored.get("job", {}) | {"versions": entry.stored.get("versions")} for entry in entries]
    flat = [
        {key: json.dumps(value, ensure_ascii=False) for key, value in flatten(table) if value is not None}
        for table in map(without_passwords, tables)
    ]
    keys = {key: 0 for run in flat for key in run}
    return [_discreet(key, [run.get(key, "") for run in flat]) for key in keys]


def _discreet(key: str, values: list[str]) -> Setting:
    """The page gets passed around, and a variable may hold a password."""
    if key.startswith("env."):
        kinds = list(dict.fromkeys(filter(None, values)))
        return key, [value and f"hidden value {kinds.index(value) + 1}" for value in values]
    return key, values


def _pairs(samples: Samples) -> list[tuple[Sample | None, Sample]]:
    """The latest samples, each with the first answer to the same prompt, if there is one."""
    evaluated_twice = samples.first.get("eval") is not samples.last.get("eval")
    last = samples.last["eval"] if evaluated_twice else samples.newest
    before = {one.prompt: one for one in samples.first[last[0].split] if one.step != last[0].step}
    return [(before.get(one.prompt), one) for one in last]
