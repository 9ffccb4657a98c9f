"""What the live view, `watch` and `report` say of a run's time, on a run folder of this machine."""

import io
import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
from rich.console import Console

from clusterctl.cli import watch
from clusterctl.cli.views import live, report, watch_frame
from clusterctl.control import console
from clusterctl.control.runs.forecast import Forecaster
from clusterctl.control.runs.metrics import MetricsReader
from clusterctl.control.runs.runs import Run
from tests.cli.folders import lines
from tests.control.engines.kit import JOB, inventory, planned

STEP = {"steps": 100, "reward/mean": 0.5, "reward/no_signal": 0.25, "speed/tokens": 12345.6, "time/step": 60}
STEP |= {"time/generate": 40, "time/update": 20, "idle/learners": 0.667, "idle/samplers": 0.333}
STEP |= {"response/length": 100, "response/longest": 512}
ADVICE = "rollout.lag=1 would be about 1.4x as fast: sampling waits for long responses"
RUN = Run("a-1", "a", "RUNNING", "", 0, None, "a-1", True)


class Folders:
    """A store of runs that lie here."""

    def __init__(self, root):
        self.root = root

    def read(self, path, offset=0, *_):
        return [(self.root / path).read_bytes()[offset:]] if (self.root / path).exists() else []

    def remote(self, function):
        return lambda path, *more: function(self.root / path, *more)

    def start(self, run=RUN):
        (self.root / run.id).mkdir(exist_ok=True)
        job = planned(inventory(8), JOB).launch.job
        stored = {"format": 1, "job": job.model_dump(mode="json"), "asked": JOB}
        (self.root / run.id / "job.json").write_text(json.dumps(stored))
        return job

    def add(self, *rows, run=RUN):
        with (self.root / run.id / "metrics.jsonl").open("a") as file:
            file.write(lines(rows))


@pytest.fixture
def store(tmp_path):
    return Folders(tmp_path)


def test_the_live_view_gives_the_end_and_says_its_advice_once(store, monkeypatch):
    def follow(target, run, look):
        for step in range(1, 8):
            store.add(STEP | {"step": step} | ({"time/step": 600} if step == 1 else {}))
            look(run)

    monkeypatch.setattr(console, "out", Console(file=io.StringIO(), soft_wrap=True))
    monkeypatch.setattr(live, "follow", follow)
    live.View(SimpleNamespace(store=store), None, store.start()).follow(RUN)
    said = console.out.file.getvalue().splitlines()
    assert said[0] == "step 1/100  reward 0.500"
    assert re.fullmatch(r"step 2/100  reward 0.500  1h38m left, ends \d\d:\d\d", said[1])
    assert said[4] == ADVICE and len(said) == 8


def test_watch_trusts_only_the_steps_of_the_latest_attempt(store):
    def frame():
        progress = watch_frame.Progress(resumed, metrics.update(), [], forecaster.look(resumed, metrics))
        seen, screen = watch_frame.Frame("lab", [], [], [progress], ""), Console(file=io.StringIO(), width=80)
        screen.print(watch_frame.draw(seen, screen, 24))
        return " ".join(screen.file.getvalue().split()), watch.document(seen)["jobs"][0]

    store.start()
    store.add(*(STEP | {"step": step} for step in range(1, 30)))
    store.start()
    resumed = replace(RUN, attempt=2, first_step=21)
    metrics, forecaster = MetricsReader(store, RUN.id), Forecaster(store)
    assert "left" not in frame()[0] and frame()[1]["ends"] is None

    (store.root / RUN.id / "metrics.jsonl").write_text(lines(STEP | {"step": step} for step in range(1, 22)))
    store.add(*(STEP | {"step": step, "steps": 200} for step in range(22, 26)))
    text, document = frame()
    assert "step 25/200 2h55m left, ends" in text and ADVICE in text
    assert document["advice"].settings == {"rollout.lag": 1}


def test_the_report_shows_new_and_old_runs_side_by_side(store):
    old = replace(RUN, id="old-1")
    store.start(), store.start(old)
    store.add(*(STEP | {"step": step, "rollout/lag": 0, "time/save": 1} for step in range(1, 6)))
    store.add({"step": 1, "time/step": 4, "response/tokens": 800, "rollout/gap": 0.1}, run=old)
    page = report.page(store, [RUN, old])
    rows = re.search('<table id="runs".*?</table>', page, re.S)[0].split("<tr>")[1:]
    assert [[cell.strip() for cell in re.findall(r'number">([^<]*)', row)][-4:] for row in rows] == [
        ["Tokens a second", "Learners idle", "Samplers idle", "Groups with no signal"],
        ["12,346", "67%", "33%", "25%"],
        ["200", "", "", ""],
    ]
    assert page.count(ADVICE) == 1 and ">100%<" in page
