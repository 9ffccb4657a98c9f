"""`report`: one HTML page that compares runs. It holds no script and loads nothing."""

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
    run: Run
    colour: str
    stored: dict[str, Any]  # job.json
    metrics: MetricsReader
    samples: SampleReader
    provenance: comparison.Provenance
    earlier: list[comparison.Attempt] = field(default_factory=list)


def page(store: Store, runs: list[Run]) -> str:
    entries = [
        ReportedRun(
            run,
            COLOURS[index] if index < len(COLOURS) else f"hsl({index * 137.5 % 360:g} 55% 50%)",
            comparison.stored_job(store, run.id),
            _metrics(store, run),
            SampleReader(store, run.id).update(),
            comparison.read_provenance(store, run.id),
            comparison.earlier_attempts(store, run.id) if run.attempt > 1 else [],
        )
        for index, run in enumerate(runs)
    ]
    names = {name for entry in entries for name in entry.metrics.curves}
    others = sorted(names - HEADLINES.keys())
    settings = _settings(entries)
    shipped = _different_files(entries)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.globals |= {"figure": _figure, "pairs": _pairs, "duration": console.duration}
    template = files("clusterctl.cli.views").joinpath("report.html").read_text("utf-8")
    return environment.from_string(template).render(
        entries=entries,
        headlines=[
            (name, title, _lines(entries, name)) for name, title in HEADLINES.items() if name in names
        ],
        phases=_phases(entries),
        advised=[(entry, advice) for entry in entries if (advice := _advice(entry))],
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


def _metrics(store: Store, run: Run) -> MetricsReader:
    metrics = MetricsReader(store, run.id).update()
    rates = pace.tokens_per_second(metrics.curves)
    if rates:
        metrics.curves["speed/tokens"] = rates
    return metrics


def _advice(entry: ReportedRun) -> Advice | None:
    job = comparison.ppo_job(entry.stored)
    metrics = entry.metrics
    return advise(job, metrics.curves, metrics.steps or 0, entry.run.first_step) if job else None


def _figure(name: str, curve: Curve) -> str:
    value = latest(curve)
    return f"{value:.0%}" if name in SHARES else f"{value:,.0f}" if 1e3 <= value < 1e9 else f"{value:.4g}"


def _lines(entries: list[ReportedRun], name: str) -> str:
    return charts.lines([entry.metrics.curves.get(name, {}) for entry in entries], name in SHARES)


def _phases(entries: list[ReportedRun]) -> str | None:
    """A bar chart of each phase's mean time. Not stacked, since they overlap and some are rare."""
    curves = [entry.metrics.curves for entry in entries]
    names = list(
        {name: 0 for run in curves for name in run if name.startswith("time/") and name != "time/step"}
    )
    means = [[fmean(run[name].values()) if name in run else None for name in names] for run in curves]
    labels = [console.plain(name.removeprefix("time/")).encode("ascii", "replace").decode() for name in names]
    return charts.bars(labels, means) if names else None


def _settings(entries: list[ReportedRun]) -> list[Setting]:
    tables = [
        entry.provenance.job | {"content": _content(entry), "versions": entry.stored.get("versions")}
        for entry in entries
    ]
    flat = [
        {key: json.dumps(value, ensure_ascii=False) for key, value in flatten(table) if value is not None}
        for table in map(without_passwords, tables)
    ]
    keys = {key: 0 for run in flat for key in run}
    return [_hide_variables(key, [run.get(key, "") for run in flat]) for key in keys]


def _content(entry: ReportedRun) -> dict[str, str | None]:
    """The start of each input's digest or commit, and of the digest of the trainer's own code."""
    made_from = entry.provenance.record
    versions = {key: record.version(one) for key, one in made_from["inputs"].items()}
    return versions | {"trainer": made_from.get("trainer", "")[:12] or None}


def _hide_variables(key: str, values: list[str]) -> Setting:
    """The page gets passed around, and a variable may hold a password."""
    if key.startswith("env."):
        kinds = list(dict.fromkeys(filter(None, values)))
        return key, [value and f"hidden value {kinds.index(value) + 1}" for value in values]
    return key, values


def _different_files(entries: list[ReportedRun]) -> list[Setting]:
    """The shipped files that differ between the runs, each with the start of its checksum in every run."""
    provenances = [entry.provenance for entry in entries]
    names = comparison.shallowest_first({name for provenance in provenances for name in provenance.own_files})
    if all(provenance.trainer_files for provenance in provenances):
        names += sorted({name for provenance in provenances for name in provenance.trainer_files})
    rows = [(name, [provenance.files.get(name, "")[:8] for provenance in provenances]) for name in names]
    return [(name, sums) for name, sums in rows if len(set(sums)) > 1]


def _reward_diffs(store: Store, entries: list[ReportedRun]) -> list[tuple[ReportedRun, str, str]]:
    """The lines of each run's reward that are not the first run's. Other files may hold private data."""

    def lines(entry: ReportedRun, name: str) -> list[str]:
        text = b"".join(store.read(f"{entry.run.id}/{protocol.CODE}/{name}")).decode(errors="replace")
        return without_passwords(text.splitlines())

    found = []
    first = entries[0]
    for entry in entries[1:]:
        for name, checksum in sorted(entry.provenance.files.items()):
            if (
                name.startswith(REWARD_FILES)
                and name.endswith(".py")
                and first.provenance.files.get(name, checksum) != checksum
            ):
                diff = list(difflib.unified_diff(lines(first, name), lines(entry, name), n=0, lineterm=""))
                found.append((entry, name, "\n".join(diff[2 : 2 + MAX_DIFF_LINES])))
    return found


def _attempts(entry: ReportedRun) -> list[tuple[comparison.Attempt, list[str]]]:
    """The run's attempts, each with its differences from the one before."""
    run = entry.run
    attempts = list(entry.earlier)
    if attempts[-1].number < run.attempt:
        steps = (run.first_step, entry.metrics.step) if entry.metrics.step >= run.first_step else None
        attempts.append(comparison.Attempt(run.attempt, run.status, steps, entry.provenance))
    return [
        (new, comparison.differences(old.provenance, new.provenance, MAX_FILES))
        for old, new in zip([attempts[0], *attempts], attempts, strict=False)
    ]


def _pairs(samples: SampleReader) -> list[tuple[SampleRecord | None, SampleRecord]]:
    """The latest samples, each with the first answer to the same prompt, if there is one."""
    evaluated_twice = samples.first.get("eval") is not samples.last.get("eval")
    last = samples.last["eval"] if evaluated_twice else samples.newest
    before = {one.prompt: one for one in samples.first[last[0].split] if one.step != last[0].step}
    return [(before.get(one.prompt), one) for one in last]
