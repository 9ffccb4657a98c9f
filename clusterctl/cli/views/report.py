"""Builds the HTML page of `clusterctl report`, which compares runs.

The page has no scripts and loads no other files.
"""

import difflib
import json
import time
from dataclasses import dataclass, field
from importlib.resources import files
from statistics import fmean
from typing import Any

import jinja2

from clusterctl import __version__
from clusterctl.cli.views import charts
from clusterctl.common.config.keys import flatten
from clusterctl.common.runfolder import protocol, record
from clusterctl.common.runfolder.redact import without_passwords
from clusterctl.control import console
from clusterctl.control.runs import comparison, pace
from clusterctl.control.runs.advice import Advice, advise
from clusterctl.control.runs.metrics import Curve, MetricsReader, SampleReader, SampleRecord, latest
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.store import Store

# The metrics that the page shows first, with their titles.
HEADLINES = {
    "reward/mean": "Reward",
    "eval/reward": "Held-out reward",
    "kl": "KL",
    "response/length": "Response length",
    "agent/turns": "Turns",
    "time/step": "Seconds per step",
    "speed/tokens": "Tokens a second",
    "idle/learners": "Learners idle",
    "idle/samplers": "Samplers idle",
    "reward/no_signal": "Groups with no signal",
}
SHARES = ("idle/learners", "idle/samplers", "reward/no_signal")  # shown in percent
MAX_OTHER_CHARTS = 60
MAX_FILES = 200
MAX_DIFF_LINES = 300
REWARD_FILES = ("inputs/reward.function/", "inputs/agent.class/")
COLOURS = ["#2f7ed8", "#e8792b", "#2fa66a", "#d6455d", "#9368d1", "#1fa8b8", "#b8960c", "#d664b5"]
Setting = tuple[str, list[str]]  # a key, and its value in each run


@dataclass(frozen=True)
class ReportedRun:
    """Everything that the HTML report shows about one run, as read from the run's folder."""

    run: Run
    colour: str
    stored: dict[str, Any]  # job.json
    metrics: MetricsReader
    samples: SampleReader
    provenance: comparison.Provenance
    earlier: list[comparison.Attempt] = field(default_factory=list)


def page(store: Store, runs: list[Run]) -> str:
    """Reads the folders of the given runs, and returns the HTML page that compares them."""
    entries = [_read_run(store, run, _colour(index)) for index, run in enumerate(runs)]
    names = {name for entry in entries for name in entry.metrics.curves}
    others = sorted(names - HEADLINES.keys())
    settings = _settings(entries)
    shipped = _different_files(entries)

    headlines = [(name, title, _lines(entries, name)) for name, title in HEADLINES.items() if name in names]
    advised = []
    for entry in entries:
        advice = _advice(entry)
        if advice:
            advised.append((entry, advice))

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.globals |= {"figure": _figure, "pairs": _pairs, "duration": console.duration}
    template = files("clusterctl.cli.views").joinpath("report.html").read_text("utf-8")
    return environment.from_string(template).render(
        entries=entries,
        headlines=headlines,
        phases=_phases(entries),
        advised=advised,
        others=[(name, _lines(entries, name)) for name in others[:MAX_OTHER_CHARTS]],
        left_out=others[MAX_OTHER_CHARTS:],
        different=[(key, values) for key, values in settings if len(set(values)) > 1],
        shared=[(key, values[0]) for key, values in settings if len(set(values)) == 1 and values[0]],
        files=shipped[:MAX_FILES],
        more_files=len(shipped[MAX_FILES:]),
        diffs=_reward_diffs(store, entries),
        histories=[(entry, _attempts(entry)) for entry in entries if entry.earlier],
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        version=__version__,
    )


def _colour(index: int) -> str:
    """Returns the CSS colour of the report's run number `index`. Hues after the fixed list are far apart."""
    if index < len(COLOURS):
        return COLOURS[index]
    return f"hsl({index * 137.5 % 360:g} 55% 50%)"


def _read_run(store: Store, run: Run, colour: str) -> ReportedRun:
    return ReportedRun(
        run,
        colour,
        stored=comparison.stored_job(store, run.id),
        metrics=_metrics(store, run),
        samples=SampleReader(store, run.id).update(),
        provenance=comparison.read_provenance(store, run.id),
        earlier=comparison.earlier_attempts(store, run.id) if run.attempt > 1 else [],
    )


def _metrics(store: Store, run: Run) -> MetricsReader:
    """Reads a run's metrics, and adds a curve of tokens per second that is computed from them."""
    metrics = MetricsReader(store, run.id).update()
    rates = pace.tokens_per_second(metrics.curves)
    if rates:
        metrics.curves["speed/tokens"] = rates
    return metrics


def _advice(entry: ReportedRun) -> Advice | None:
    """Returns advice on which settings of a PPO run to change, judged by the run's metrics, or None."""
    job = comparison.ppo_job(entry.stored)
    metrics = entry.metrics
    return advise(job, metrics.curves, metrics.steps or 0, entry.run.first_step) if job else None


def _figure(name: str, curve: Curve) -> str:
    """Formats a metric's latest value for the report's table of runs."""
    value = latest(curve)
    if name in SHARES:
        return f"{value:.0%}"
    if 1e3 <= value < 1e9:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def _lines(entries: list[ReportedRun], name: str) -> str:
    """Returns the SVG chart of the metric `name`, with a line for each run."""
    return charts.lines([entry.metrics.curves.get(name, {}) for entry in entries], name in SHARES)


def _phases(entries: list[ReportedRun]) -> str | None:
    """Returns a bar chart of the mean time of each phase of a step, or None if no run has timed any.

    The bars are not stacked, because phases overlap and some phases happen only at a few steps.
    """
    curves_by_run = [entry.metrics.curves for entry in entries]
    all_names = dict.fromkeys(name for curves in curves_by_run for name in curves)
    names = [name for name in all_names if name.startswith("time/") and name != "time/step"]
    if not names:
        return None

    means = []
    for curves in curves_by_run:
        means.append([fmean(curves[name].values()) if name in curves else None for name in names])

    labels = []
    for name in names:
        phase = console.plain(name.removeprefix("time/"))
        labels.append(phase.encode("ascii", "replace").decode())
    return charts.bars(labels, means)


def _settings(entries: list[ReportedRun]) -> list[Setting]:
    """Returns each key that any run has, with its value in every run, or "" where a run lacks the key."""
    values_by_run = [_flat_settings(entry) for entry in entries]
    keys = dict.fromkeys(key for values in values_by_run for key in values)

    settings = []
    for key in keys:
        row = [values.get(key, "") for values in values_by_run]
        settings.append(_hide_variables(key, row))
    return settings


def _flat_settings(entry: ReportedRun) -> dict[str, str]:
    """Returns a run's job settings and versions as JSON texts by dotted key, without any passwords."""
    table = entry.provenance.job | {"content": _content(entry), "versions": entry.stored.get("versions")}
    pairs = flatten(without_passwords(table))
    return {key: json.dumps(value, ensure_ascii=False) for key, value in pairs if value is not None}


def _content(entry: ReportedRun) -> dict[str, str | None]:
    """Returns a short version of each input of a run, and of the trainer's code: a digest or a commit."""
    made_from = entry.provenance.record
    versions = {key: record.version(source) for key, source in made_from["inputs"].items()}
    return versions | {"trainer": made_from.get("trainer", "")[:12] or None}


def _hide_variables(key: str, values: list[str]) -> Setting:
    """Replaces an environment variable's values with numbered placeholders. Other settings stay as they are.

    A report is often shared, and a variable may hold a password. Equal values get the same number.
    """
    if not key.startswith("env."):
        return key, values

    distinct = list(dict.fromkeys(value for value in values if value))
    return key, [f"hidden value {distinct.index(value) + 1}" if value else "" for value in values]


def _different_files(entries: list[ReportedRun]) -> list[Setting]:
    """Returns the submitted files that differ between the runs, each with a short checksum per run."""
    provenances = [entry.provenance for entry in entries]
    names = comparison.shallowest_first({name for provenance in provenances for name in provenance.own_files})
    if all(provenance.trainer_files for provenance in provenances):
        names += sorted({name for provenance in provenances for name in provenance.trainer_files})

    different = []
    for name in names:
        checksums = [provenance.files.get(name, "")[:8] for provenance in provenances]
        if len(set(checksums)) > 1:
            different.append((name, checksums))
    return different


def _reward_diffs(store: Store, entries: list[ReportedRun]) -> list[tuple[ReportedRun, str, str]]:
    """Returns a diff of each Python file of a reward or an agent that differs from the first run's.

    Each item is a run, a file's name and the diff. Other files get no diff, since they may hold private data.
    """

    def lines(entry: ReportedRun, name: str) -> list[str]:
        text = b"".join(store.read(f"{entry.run.id}/{protocol.CODE}/{name}")).decode(errors="replace")
        return without_passwords(text.splitlines())

    found = []
    first = entries[0]
    for entry in entries[1:]:
        for name, checksum in sorted(entry.provenance.files.items()):
            is_reward_code = name.startswith(REWARD_FILES) and name.endswith(".py")
            differs = first.provenance.files.get(name, checksum) != checksum
            if is_reward_code and differs:
                diff = list(difflib.unified_diff(lines(first, name), lines(entry, name), n=0, lineterm=""))
                without_header = diff[2:]
                found.append((entry, name, "\n".join(without_header[:MAX_DIFF_LINES])))
    return found


def _attempts(entry: ReportedRun) -> list[tuple[comparison.Attempt, list[str]]]:
    """Returns the attempts of a resumed run, each with its differences from the previous attempt."""
    run = entry.run
    attempts = list(entry.earlier)
    if attempts[-1].number < run.attempt:
        steps = (run.first_step, entry.metrics.step) if entry.metrics.step >= run.first_step else None
        attempts.append(comparison.Attempt(run.attempt, run.status, steps, entry.provenance))

    rows = []
    previous = attempts[0]
    for attempt in attempts:
        differences = comparison.differences(previous.provenance, attempt.provenance, MAX_FILES)
        rows.append((attempt, differences))
        previous = attempt
    return rows


def _pairs(samples: SampleReader) -> list[tuple[SampleRecord | None, SampleRecord]]:
    """Pairs each of a run's latest samples with the first step's sample for the same prompt, or with None."""
    evaluated_twice = samples.first.get("eval") is not samples.last.get("eval")
    last = samples.last["eval"] if evaluated_twice else samples.newest
    first = samples.first[last[0].split]
    first_by_prompt = {sample.prompt: sample for sample in first if sample.step != last[0].step}
    return [(first_by_prompt.get(sample.prompt), sample) for sample in last]
