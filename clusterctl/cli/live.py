"""What `submit` shows while a job runs, and when it has ended."""

import itertools
import re

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from clusterctl import console
from clusterctl.cli.verb import Call
from clusterctl.config.job import CommandJob, Job
from clusterctl.jobs.causes import first_cause
from clusterctl.jobs.follow import follow
from clusterctl.jobs.records import Metrics, Samples, latest
from clusterctl.jobs.runs import Run, Target
from clusterctl.jobs.store import Lines
from clusterctl.runner import protocol

SAMPLES_SHOWN = 3
SHOWN = {"reward/mean": "reward", "kl": "KL", "loss": "loss"}
# Ray puts the actor's name in brackets before what it prints.
_FOR_USER = re.compile(rf"(\([^)]*\) )?({protocol.NOTE}|{protocol.WARNING})(.*)")


class View:
    """A bar on a terminal, and elsewhere a line whenever the step has changed."""

    def __init__(self, target: Target, earlier: Run | None, job: Job) -> None:
        self.target, self.whole_log = target, isinstance(job, CommandJob)
        self._before = target.store.call("tree", earlier.id) if earlier else {}
        self._waiting = ""
        text = TextColumn("{task.description}", markup=False)
        self._bar = Progress(
            SpinnerColumn(), BarColumn(20), text, console=console.out, disable=not console.out.is_terminal
        )
        self._task = self._bar.add_task("starting", total=None)

    def follow(self, run: Run) -> Run:
        log_size = self._before.get(protocol.LOG, [0])[0]
        self._log = Lines(self.target.store, f"{run.id}/{protocol.LOG}", log_size)
        self._metrics = Metrics(self.target.store, run.id)
        if self._before:
            self._metrics.update()
        if self.whole_log or not console.out.is_terminal:
            return follow(self.target, run, self._look)
        with self._bar:
            return follow(self.target, run, self._look)

    def _look(self, run: Run) -> None:
        if run.status == protocol.QUEUED and run.message != self._waiting:
            self._waiting = run.message
            console.say(f"{run.status}: {run.message}", "yellow")
        for line in self._log.new(to_end=not run.live):
            found = _FOR_USER.fullmatch(console.plain(line))
            if self.whole_log:
                console.say(line)
            elif found:
                (console.warn if found[2] == protocol.WARNING else console.say)(found[3])
        if not self.whole_log:
            before = self._metrics.step
            if self._metrics.update().step not in (before, 0):
                self._show_step()

    def _show_step(self) -> None:
        metrics = self._metrics
        parts = [f"step {metrics.step}" + (f"/{metrics.steps}" if metrics.steps else "")]
        parts += [
            f"{label} {latest(metrics.curves[key]):.3f}"
            for key, label in SHOWN.items()
            if key in metrics.curves
        ]
        if metrics.seconds_left is not None:
            parts.append(f"{console.duration(metrics.seconds_left)} left")
        text = "  ".join(parts)
        self._bar.update(self._task, description=text, completed=metrics.step, total=metrics.steps)
        if not console.out.is_terminal:
            console.say(text)

    def _explain(self, run: Run) -> None:
        log = Lines(self.target.store, self._log.path, self._before.get(protocol.LOG, [0])[0])
        cause = first_cause(itertools.chain(log.new(to_end=True), run.message.splitlines()))
        if not cause:
            return
        nodes = self.target.api.nodes() if self.target.api else []
        node = next(
            (n.name for n in nodes if n.ip == cause.ip or (n.head and not cause.ip)), cause.ip or "the head"
        )
        if cause.advice or cause.ip or cause.line not in run.message:
            console.say(f"The first error, on {node}: {cause.line}", "bold")
        if cause.advice:
            console.say(f"What to change: {cause.advice}")

    def conclude(self, run: Run, call: Call) -> None:
        """Say how the run ended and what to do next."""
        if run.status != protocol.SUCCEEDED:
            console.fail(f"{run.id} {run.status}" + (f": {run.message}" if run.message else ""))
            if run.status == protocol.FAILED:
                self._explain(run)
            console.say(f"The whole log: {call.hint('logs', run.id)}")
            if not self.whole_log and self.target.store.call("tree", f"{run.id}/{protocol.CHECKPOINTS}"):
                console.say(f"Go on from its checkpoint: {call.hint('submit', '--resume', run.id)}")
            return
        folder = f"{self.target.store.root}/{run.id}"
        if self.whole_log:
            console.say(f"{run.id} {run.status}. Its folder is {folder} on the head", "green")
            console.say(f"Fetch it with: {call.hint('fetch', run.id, f'runs/{run.id}')}")
            return
        _show_samples(Samples(self.target.store, run.id).update())
        console.say(f"{run.id} {run.status}. The model is in {folder}/{protocol.MODEL} on the head", "green")
        console.say(
            f"Fetch it with: {call.hint('fetch', run.id, f'runs/{run.id}', '--only', protocol.MODEL)}"
        )


def _show_samples(samples: Samples) -> None:
    """The same prompts before and after, where there was an evaluation."""
    split = "eval" if "eval" in samples.first else "train"
    for title, groups in (
        (("Before", samples.first), ("After", samples.last)) if split in samples.first else ()
    ):
        console.say(f"{title} (step {groups[split][0].step})", "bold")
        for sample in groups[split][:SAMPLES_SHOWN]:
            prompt, response = (" ".join(text.split()) for text in (sample.prompt, sample.response))
            console.say(f"  {sample.reward or 0:5.2f}  {prompt[-60:]} -> {response[:100]}")
