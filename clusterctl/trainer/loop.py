"""The training loop: a run from its start, or from its checkpoint, to the trained model."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder import protocol, records
from clusterctl.common.runfolder.records import Metrics, note, timed, warn
from clusterctl.errors import Error
from clusterctl.trainer import checkpoints, pending_evaluation, warnings
from clusterctl.trainer.model import lora
from clusterctl.trainer.objectives import Objective
from clusterctl.trainer.reward_watch import RewardWatch
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.rollout.position import DataPosition
from clusterctl.trainer.rollout.prompt_set import SAMPLING, PromptSet, random
from clusterctl.trainer.rollout.source import RewardFailed, RolloutSource
from clusterctl.trainer.save_schedule import SaveSchedule
from clusterctl.trainer.saving import Saver
from clusterctl.trainer.stopping import StopRequest
from clusterctl.trainer.tasks import ReinforcementTask, SupervisedTask, objective_of
from clusterctl.trainer.workers import same_base
from clusterctl.trainer.workers.actors import OutOfMemory
from clusterctl.trainer.workers.memory_fit import MemoryFit
from clusterctl.trainer.workers.placement_group import Slots
from clusterctl.trainer.workers.role_table import POLICY, trained_among
from clusterctl.trainer.workers.worker_groups import Workers, choose_backend


def train(
    job: TrainJob,
    folder: Path,
    start: str,
    make_slots: Callable[..., Slots] = Slots,
    stop: StopRequest | None = None,
) -> None:
    """Trains a job in its run folder. `start` says whether it begins afresh or from the latest checkpoint.

    If a GPU runs out of memory, the run goes on from its latest checkpoint, and leaves more memory free.
    """
    stop = stop or StopRequest(folder)
    store = checkpoints.Checkpoints(folder / protocol.CHECKPOINTS)
    checkpoint = None if start == protocol.FRESH else store.latest()
    if checkpoint is None and start == protocol.RESUME:
        raise Error(f"there is no checkpoint in {store.folder} to resume from; submit the job as a new run")
    if checkpoint and lora.is_on_experts(checkpoint.tensor_names(POLICY)):
        job.train._lora_on_experts = True

    prompts = PromptSet(job)
    if checkpoint:
        _check_resume(prompts, checkpoint)

    task: ReinforcementTask | SupervisedTask
    if job.kind.samples:
        task = ReinforcementTask(folder, prompts, choose_backend(job.sampling))
    else:
        task = SupervisedTask(prompts)

    with closing(task):
        slots = make_slots(job)
        objective = objective_of(prompts.job)
        sized_job = prompts.job_at_real_lengths
        backoff = None
        while True:
            memory = MemoryFit(prompts.job_at_real_lengths, task.backend, backoff)
            try:
                wait_for_scorer = task.start_scorer(slots)
                workers = Workers(
                    sized_job,
                    slots,
                    task.backend,
                    prompts.stop_tokens,
                    objective.roles,
                    objective.loss,
                    wait_for_scorer,
                    memory,
                )
                source = task.source(workers)
                with closing(Trainer(folder, prompts, workers, source, objective, stop)) as trainer:
                    trainer.restore(checkpoint)
                    return trainer.train()
            except OutOfMemory as error:
                backoff = memory.backoff_after(error)
                if not backoff:
                    raise

            stop.allow()
            checkpoint = store.latest()
            step = checkpoint.step if checkpoint else 0
            warn(f"a GPU ran out of memory, so the run goes on from step {step} and leaves more of it free")
            slots.clear()


def _check_resume(prompts: PromptSet, checkpoint: checkpoints.SavedCheckpoint) -> None:
    """Refuses a resume that has no step left to take, or whose held-out prompts may have been trained on."""
    has_other_rows = checkpoint.prompts > 0 and prompts.resume(checkpoint).drawn == 0
    if checkpoint.step > prompts.steps or (has_other_rows and checkpoint.step == prompts.steps):
        raise Error(
            f"the checkpoint is of step {checkpoint.step}, but the job ends at {prompts.steps}; "
            "raise train.steps"
        )
    if checkpoint.is_final and checkpoint.step == prompts.steps:
        raise Error(
            f"the run has finished its {prompts.steps} steps, so there is nothing to do; raise train.epochs"
        )

    has_other_sets = checkpoint.data and checkpoint.data["held_out"] != prompts.record["held_out"]
    if has_other_rows and has_other_sets and prompts.overlap:
        raise Error(
            f"data.eval has changed and shares {prompts.overlap:,} prompts with data.train, on which the run "
            'may have trained already; hold out other prompts, or set data.overlap = "allow" to score on them'
        )
    if has_other_rows:
        warn(
            f"the training rows differ from those of step {checkpoint.step}, so they are read from their "
            f"start, and the run ends at step {prompts.steps}"
        )


class Trainer:
    """Takes episodes from a rollout source, trains on them by an objective, and records the run."""

    def __init__(
        self,
        folder: Path,
        prompts: PromptSet,
        workers: Workers,
        source: RolloutSource,
        objective: Objective,
        stop: StopRequest,
    ) -> None:
        self.folder = folder
        self.prompts = prompts
        self.workers = workers
        self.job = prompts.job
        self.source = source
        self.objective = objective
        self.stop = stop
        self.saver = Saver(checkpoints.Checkpoints(folder / protocol.CHECKPOINTS), prompts, workers)
        self.schedule = SaveSchedule(self.job.checkpoint)
        self.trained_roles = trained_among(objective.roles)
        self.warnings = warnings.Warnings(self.job)
        self.reward_watch = RewardWatch(self.job)

        self.step_number = 0  # of the last finished step
        self.position = DataPosition()  # in the data, after that step
        self.saved: int | None = None  # the step of the latest checkpoint
        self.carried: Metrics = {}  # metrics that are written with those of the next step

    def train(self) -> None:
        """Takes the remaining steps, and exports the trained model."""
        self.stop.defer()
        if self.step_number == 0 and self.prompts.eval:
            self.evaluate_initial()
        unevaluated = pending_evaluation.reopen(self.folder)
        if unevaluated:
            self.after_step(unevaluated | {"steps": self.prompts.steps})

        while self.step_number < self.prompts.steps:
            self.stop.check(self.save)
            metrics: Metrics = {"step": self.step_number + 1, "steps": self.prompts.steps}
            try:
                self.step(metrics)
                self.after_step(metrics)
            except RewardFailed:
                if self.step_number:
                    self.save()
                raise

        self.saver.wait()
        with checkpoints.atomically(self.folder / protocol.MODEL) as folder:
            self.export(folder)
        if self.job.train.lora_rank:
            with checkpoints.atomically(self.folder / protocol.ADAPTER) as folder:
                self.saver.export_adapter(folder)

    def evaluate_initial(self) -> None:
        """Evaluates the untrained policy. Its scores are recorded with the first step, under `initial/`."""
        with self.stop.abandonable(self.abandon_step):
            initial = self.evaluate()
        self.carried = {name.replace("eval/", "initial/", 1): value for name, value in initial.items()}
        if self.prompts.overlap:
            self.carried["data/overlap"] = self.prompts.overlap

    def step(self, metrics: Metrics) -> None:
        """Collects episodes, trains on them, and adds the step's metrics to `metrics`."""
        number = self.step_number + 1
        rng = random(self.job, SAMPLING, number)
        self.workers.sampling = 0.0
        with timed(metrics, "step"):
            with self.stop.abandonable(self.abandon_step):  # no weight changes in here
                batch = RolloutBatch(self.source.collect(number, rng, metrics))
                with timed(metrics, "forward"):
                    prepared = self.objective.prepare(self.workers, batch, number, self.prompts.steps, rng)
            with timed(metrics, "update"):
                metrics |= self.objective.update(self.workers, prepared)
            metrics |= self.source.summarize(batch.episodes)

        metrics |= self.workers.usage(metrics["time/step"])
        metrics |= self.carried
        metrics["speed/tokens"] = metrics["response/tokens"] / metrics["time/step"]
        self.step_number = number
        self.position = self.source.position
        self.carried = {}

    def after_step(self, metrics: Metrics) -> None:
        """Records the step. Evaluates and starts a checkpoint when these are due."""
        step = self.step_number
        is_last = step == self.prompts.steps
        is_ranked = self.job.checkpoint.keep > 0 and self.schedule.is_regular(step, is_last)
        is_ranked_by_evaluation = is_ranked and self.job.score.startswith("eval/")
        eval_every = self.job.train.eval_every
        is_evaluation_step = eval_every > 0 and step % eval_every == 0
        try:
            if self.prompts.eval and (is_last or is_evaluation_step or is_ranked_by_evaluation):
                abandon = partial(self.abandon_evaluation, metrics.copy())
                with self.stop.abandonable(abandon), timed(metrics, "eval"):
                    metrics |= self.evaluate()
        finally:  # the step counts even if its evaluation fails
            self.record(metrics)

        self.warnings.check(metrics)
        self.reward_watch.check(metrics)
        self.saver.check()
        self.save_if_due(metrics, metrics.get(self.job.score) if is_ranked else None)

    def save_if_due(self, metrics: Metrics, score: float | None) -> None:
        """Starts a checkpoint if the schedule asks for one, or if the policy is among the best.

        Without a checkpoint of a best policy, a resume could lose both it and the one that it displaced.
        """
        step = self.step_number
        is_last = step == self.prompts.steps
        is_best = self.saver.would_keep(step, score)
        if is_best or self.schedule.is_due(step, is_last, metrics["time/step"], self.saver.is_writing()):
            with timed(self.carried, "save"):
                self.start_save(score)
            self.schedule.record(self.carried["time/save"])

    def record(self, metrics: Metrics) -> None:
        """Writes the step's line in the metrics file."""
        if self.saved == self.step_number:  # its evaluation was pending, so it has a line already
            records.cut_back(self.folder / protocol.METRICS, self.step_number - 1)
        records.append(self.folder / protocol.METRICS, [metrics])

    def abandon_step(self) -> None:
        """Saves the last finished step. It is called on a stop, from another thread than the loop's."""
        if self.saved != self.step_number:
            self.saver.take_over_workers()
        self.save()

    def abandon_evaluation(self, metrics: Metrics) -> None:
        """Records the step with its evaluation marked as pending, and saves it. It is called on a stop."""
        self.record(metrics | {pending_evaluation.MARK: 1})
        self.abandon_step()

    def evaluate(self) -> Metrics:
        return self.source.evaluate(self.step_number)

    def restore(self, checkpoint: checkpoints.SavedCheckpoint | None) -> None:
        """Loads the checkpoint, if there is one, and removes whatever the run folder holds of later steps."""
        digest = self.workers.base_digest
        if digest:
            self.prompts.record["base"] = digest
            same_base.check_resume(digest, checkpoint)
        if checkpoint:
            for role in self.trained_roles:
                self.workers.restore(role, checkpoint)
            self.step_number = checkpoint.step
            self.saved = checkpoint.step
            self.position = self.prompts.resume(checkpoint)
            self.source.position = self.position
            note(f"resumed from the checkpoint of step {checkpoint.step}")

        self.saver.store.cut_back(self.step_number)
        if checkpoint:
            self.saver.resume_ranking(checkpoint)
        for file in (protocol.METRICS, protocol.SAMPLES):
            records.cut_back(self.folder / file, self.step_number or -1)

    def start_save(self, score: float | None = None) -> None:
        """Starts a checkpoint of the last finished step, unless it has one. A `score` ranks its policy."""
        if self.saved != self.step_number:
            self.saver.start(self.step_number, self.position, self.trained_roles, score)
            self.saved = self.step_number
        elif score is not None:  # of an evaluation that was pending
            self.saver.start(self.step_number, self.position, [], score)

    def save(self) -> None:
        """Saves the last finished step, and waits until its checkpoint is complete."""
        self.start_save()
        self.saver.wait()

    def export(self, folder: Path) -> None:
        self.saver.export(folder)

    def close(self) -> None:
        self.source.close()
        self.saver.close()
