"""What `submit` and `eval` show while a run is in progress, and when the run has ended."""

import itertools
import re
import time

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from clusterctl.cli.verb import Call
from clusterctl.cli.views import scores
from clusterctl.cli.views.log_printer import LogPrinter
from clusterctl.cli.views.time_left import time_left
from clusterctl.common.config import sources
from clusterctl.common.config.job import CommandJob, Job
from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.steps import SHOWN, step_line
from clusterctl.control import console
from clusterctl.control.ray import temp_space
from clusterctl.control.runs.failures import first_cause
from clusterctl.control.runs.follow import follow
from clusterctl.control.runs.forecast import Forecast, Forecaster
from clusterctl.control.runs.logs import LogReader
from clusterctl.control.runs.metrics import MetricsReader, SampleReader, latest, read_scores
from clusterctl.control.runs.runs import Run, warn_of_lost_lines
from clusterctl.control.runs.target import Target
from clusterctl.control.runs.waiting import Queue
from clusterctl.node.files import file_io

SAMPLES_SHOWN = 3
# A note or a warning for the user in a run's log. Ray puts an actor's name in brackets before its output.
_FOR_USER = re.compile(rf"(\([^)]*\) )?({protocol.NOTE}|{protocol.WARNING})(.*)")


class View:
    """Shows a run's progress: as a bar on a terminal, and otherwise as a line for each new step.

    For a job that runs the user's own command, the whole log is shown instead. `earlier` is the run that is
    being resumed, whose old log and steps are not shown again.
    """

    def __init__(self, target: Target, earlier: Run | None, job: Job) -> None:
        self.target = target
        self.whole_log = isinstance(job, CommandJob)
        self._evaluates = isinstance(job, TrainJob) and not job.kind.trains
        self._earlier_files = target.store.remote(file_io.tree)(earlier.id) if earlier else {}
        self._log_start = self._earlier_files.get(protocol.LOG, [0])[0]
        self._queue = Queue()
        self._forecaster = Forecaster(target.store)
        self._advised: set[str] = set()  # the job's keys for which advice has been printed

        text = TextColumn("{task.description}", markup=False)
        self._bar = Progress(
            SpinnerColumn(), BarColumn(20), text, console=console.out, disable=not console.out.is_terminal
        )
        self._task = self._bar.add_task("evaluating" if self._evaluates else "starting", total=None)

    def follow(self, run: Run) -> Run:
        """Shows a run's progress until the run ends, and returns the ended run."""
        self._log = LogReader(self.target.store, run.id, self._log_start)
        self._metrics = MetricsReader(self.target.store, run.id)
        if self._earlier_files:
            self._metrics.update()

        if self.whole_log or not console.out.is_terminal:
            with LogPrinter() as self._printer:
                return follow(self.target, run, self._show_update)
        with self._bar:
            return follow(self.target, run, self._show_update)

    def _show_update(self, run: Run) -> None:
        """Shows what the run has added since the last poll: log lines for the user, and a new step."""
        self._queue.show(run)
        lines = self._log.new(to_end=not run.live)
        if self.whole_log:
            self._printer.show(lines)
            return

        for line in lines:
            if not line.repeated:
                _show_if_for_user(line.text)

        previous_step = self._metrics.step
        self._metrics.update()
        if self._metrics.step not in (previous_step, 0):
            self._show_step(self._forecaster.look(run, self._metrics))

    def _show_step(self, forecast: Forecast) -> None:
        """Shows the latest step's metrics and the time left, and any advice that has not been shown yet."""
        metrics = self._metrics
        values = {key: latest(metrics.curves[key]) for key in SHOWN if key in metrics.curves}
        text = step_line(metrics.step, metrics.steps, values)
        ends = time.time() if metrics.step == metrics.steps else forecast.ends
        if ends:
            text += f"  {time_left(ends)}"

        self._bar.update(self._task, description=text, completed=metrics.step, total=metrics.steps)
        if not console.out.is_terminal:
            console.say(text)

        if forecast.advice and not self._advised & forecast.advice.settings.keys():
            self._advised |= forecast.advice.settings.keys()
            console.say(str(forecast.advice), "cyan")

    def _explain_failure(self, run: Run) -> None:
        """Prints the likely cause of a run's failure: a full disk, or the first error in the run's log."""
        full = temp_space.full_nodes(self.target.api) if self.target.api else []
        for line in full:
            console.say(f"A possible cause: {line}", "bold")

        log = LogReader(self.target.store, run.id, self._log_start)
        texts = (line.text for line in log.new(to_end=True) if not line.progress)
        cause = first_cause(itertools.chain(texts, run.message.splitlines()))
        if not cause or (full and "No space left" in cause.line):
            return

        nodes = self.target.api.nodes() if self.target.api else []
        if cause.ip:
            node_name = next((node.name for node in nodes if node.ip == cause.ip), cause.ip)
        else:
            node_name = next((node.name for node in nodes if node.head), "the head")

        if cause.advice or cause.ip or cause.line not in run.message:
            console.say(f"The first error, on {node_name}: {cause.line}", "bold")
        if cause.advice:
            console.say(f"What to change: {cause.advice}")

    def conclude(self, run: Run, call: Call) -> None:
        """Prints how a run ended, and the commands that the user may want next."""
        warn_of_lost_lines(run)
        if run.status != protocol.SUCCEEDED or run.undone:
            self._show_failure(run, call)
        else:
            self._show_success(run, call)

    def _show_failure(self, run: Run, call: Call) -> None:
        """Prints why a run failed or was stopped, and how to read its log or resume it."""
        status = f"stays {run.status}" if run.undone else run.status
        reason = f": {run.message}" if run.message else ""
        console.fail(f"{run.id} {status}{reason}")
        if run.status != protocol.STOPPED:
            self._explain_failure(run)

        console.say(f"The whole log: {call.hint('logs', run.id)}")
        checkpoints = f"{run.id}/{protocol.CHECKPOINTS}"
        if not self.whole_log and self.target.store.remote(file_io.tree)(checkpoints):
            console.say(f"Go on from its checkpoint: {call.hint('submit', '--resume', run.id)}")

    def _show_success(self, run: Run, call: Call) -> None:
        """Prints a successful run's scores or sample responses, and how to fetch its results."""
        store = self.target.store
        folder = store.path(run.id)
        fetch = ("fetch", run.id, f"runs/{run.id}")

        if self._evaluates:
            scores.show(read_scores(store, run.id))
            responses = call.hint(*fetch, "--only", protocol.SAMPLES)
            console.say(f"{run.id} {run.status}. Fetch its responses with: {responses}", "green")
            return

        if self.whole_log:
            console.say(f"{run.id} {run.status}. Its folder is {folder} on the head", "green")
            console.say(f"Fetch it with: {call.hint(*fetch)}")
            return

        _show_samples(SampleReader(store, run.id).update())
        console.say(f"{run.id} {run.status}. The model is in {folder}/{protocol.MODEL} on the head", "green")
        console.say(f"Fetch it with: {call.hint(*fetch, '--only', protocol.MODEL)}")
        console.say(f"Other jobs, `eval` and `serve` take it as {sources.RUN}{run.id}")


def _show_if_for_user(text: str) -> None:
    """Prints a line of a run's log if the line is marked as a note or a warning for the user."""
    match = _FOR_USER.fullmatch(console.plain(text))
    if not match:
        return

    _, marker, message = match.groups()
    if marker == protocol.WARNING:
        console.warn(message)
    else:
        console.say(message)


def _show_samples(samples: SampleReader) -> None:
    """Prints a few responses from a run's first step and from its last step.

    Responses to held-out prompts are preferred, because those prompts are the same at both steps.
    """
    split = "eval" if "eval" in samples.first else "train"
    if split not in samples.first:
        return

    for title, groups in (("Before", samples.first), ("After", samples.last)):
        console.say(f"{title} (step {groups[split][0].step})", "bold")
        for sample in groups[split][:SAMPLES_SHOWN]:
            prompt = " ".join(sample.prompt.split())
            response = " ".join(sample.response.split())
            reward = "-" if sample.reward is None else f"{sample.reward:.2f}"
            console.say(f"  {reward:>5}  {prompt[-60:]} -> {response[:100]}")
