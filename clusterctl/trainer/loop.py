"""The training loop: a run from its start, or from its checkpoint, to the trained model."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean, pstdev

from clusterctl.config import sources
from clusterctl.config.ppo import PpoJob
from clusterctl.errors import Error
from clusterctl.rewards import context_of, load_scorer
from clusterctl.runfolder import protocol, records
from clusterctl.runfolder.records import Metrics, note, timed
from clusterctl.trainer import checkpoints, warnings
from clusterctl.trainer.model import lora
from clusterctl.trainer.objectives import Objective
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.rollout.prompt_set import SAMPLING, PromptSet, random
from clusterctl.trainer.rollout.source import RewardFailed, RolloutSource, SynchronousSource
from clusterctl.trainer.rollout.trajectory import Trajectory
from clusterctl.trainer.workers.actors import Slots
from clusterctl.trainer.workers.learner import ADAPTER, POLICY, REFERENCE, WEIGHTS, Learner
from clusterctl.trainer.workers.roles import RemoteScorer, Workers, choose_backend


class Stopped(Exception):
    """The user asked the run to stop, and its state is saved."""


def train(job: PpoJob, folder: Path, start: str, site_of: Callable[..., Slots] = Slots) -> None:
    def check_stop() -> None:
        if (folder / protocol.STOP).exists():
            raise Stopped

    store = checkpoints.Checkpoints(folder / protocol.CHECKPOINTS)
    checkpoint = None if start == protocol.FRESH else store.latest()
    if checkpoint is None and start == protocol.RESUME:
        raise Error(f"there is no checkpoint in {store.folder} to resume from; submit the job as a new run")
    if checkpoint and lora.is_on_experts(checkpoint.tensor_names(POLICY)):
        job.train._lora_on_experts = True
    prompts = PromptSet(job)
    if checkpoint and checkpoint.step > prompts.steps:
        raise Error(
            f"the checkpoint is of step {checkpoint.step}, but the job ends at {prompts.steps}; "
            "raise train.steps"
        )
    backend, objective = choose_backend(job), Ppo(job)
    on_gpu = job.reward.model is not None and job.placement.device == "cuda"
    with ExitStack() as stack:
        context = context_of(job.data, prompts.train + prompts.eval, job.working_dir)
        scorer = None if on_gpu else stack.enter_context(closing(load_scorer(job.reward, False, context)))
        slots = site_of(job, check_stop)
        workers = Workers(
            prompts.job_at_real_lengths, slots, backend, prompts.stop_tokens, objective.roles, objective.loss
        )
        source = SynchronousSource(folder, prompts, workers, scorer or RemoteScorer(job.reward, slots))
        trainer = Trainer(folder, prompts, workers, source, objective)
        trainer.restore(checkpoint)
        trainer.train()


class Trainer:
    """Takes trajectories from a rollout source, trains on them by an objective, and records the run."""

    def __init__(
        self, folder: Path, prompts: PromptSet, workers: Workers, source: RolloutSource, objective: Objective
    ) -> None:
        self.folder, self.prompts, self.workers = folder, prompts, workers
        self.job, self.source, self.objective = prompts.job, source, objective
        self.store = checkpoints.Checkpoints(folder / protocol.CHECKPOINTS)
        self.trained_roles = [role for role in objective.roles if role != REFERENCE]
        self.warnings = warnings.Warnings(self.job.rollout)
        self.step_number = self.position = 0  # the last finished step, and the source's position after it
        self.saved: int | None = None  # the step of the latest checkpoint

    def train(self) -> None:
        before = self.evaluate() if self.step_number == 0 and self.prompts.eval else {}
        while self.step_number < self.prompts.steps:
            if (self.folder / protocol.STOP).exists():
                self.save()
                raise Stopped
            metrics: Metrics = {"step": self.step_number + 1, "steps": self.prompts.steps}
            try:
                with timed(metrics, "step"):
                    self.step(metrics)
                if self.step_number == 1:
                    metrics |= {name.replace("eval/", "initial/"): value for name, value in before.items()}
                self.after_step(metrics)
            except RewardFailed:
                if self.step_number:
                    self.save()
                raise
        with checkpoints.atomically(self.folder / protocol.MODEL) as folder:
            self.export(folder)
        if self.job.train.lora_rank:
            with checkpoints.atomically(self.folder / protocol.ADAPTER) as folder:
                self.export_adapter(folder)

    def step(self, metrics: Metrics) -> None:
        number = self.step_number + 1
        rng = random(self.job, SAMPLING, number)
        batch = RolloutBatch(self.source.collect(number, rng, metrics))
        with timed(metrics, "forward"):
            prepared = self.objective.prepare(self.workers, batch, number, self.prompts.steps, rng)
        with timed(metrics, "update"):
            metrics |= self.objective.update(self.workers, prepared)
        metrics |= _summary(batch.trajectories)
        metrics["memory/learner"] = max(self.workers.learners.run(Learner.peak_memory))
        self.step_number, self.position = number, self.source.position

    def after_step(self, metrics: Metrics) -> None:
        """Records the step. Evaluates and saves a checkpoint when these are due."""
        step, wanted = self.step_number, self.job.checkpoint
        last = step == self.prompts.steps
        saving = wanted.every > 0 and (last or step % wanted.every == 0)
        ranking = saving and wanted.keep > 0
        due = self.job.train.eval_every > 0 and step % self.job.train.eval_every == 0
        try:
            if self.prompts.eval and (last or due or (ranking and self.job.score.startswith("eval/"))):
                with timed(metrics, "eval"):
                    metrics |= self.evaluate()
        finally:  # the step counts even if its evaluation fails
            records.append(self.folder / protocol.METRICS, [metrics])
        self.warnings.check(metrics)
        if ranking:
            self.store.offer(step, metrics[self.job.score], wanted.keep, wanted.order, self.export_both)
        if saving:
            self.save()
        if ranking:
            self.store.prune(wanted.keep, wanted.order)

    def evaluate(self) -> Metrics:
        trajectories = self.source.evaluate(self.step_number)
        summary = _summary(trajectories)
        reward = summary["reward/mean"]
        note(f"step {self.step_number}: reward {reward:.3f} on {len(trajectories)} held-out prompts")
        return {"eval/reward": reward, "eval/length": summary["response/length"]}

    def restore(self, checkpoint: checkpoints.SavedCheckpoint | None) -> None:
        """Loads the checkpoint, if there is one, and removes whatever the run folder holds of later steps."""
        if checkpoint:
            for role in self.trained_roles:
                self.workers.restore(role, checkpoint.read(role))
            self.step_number = self.saved = checkpoint.step
            self.position = self.source.position = checkpoint.prompts
            note(f"resumed from the checkpoint of step {checkpoint.step}")
        self.store.cut_back(self.step_number)
        for file in (protocol.METRICS, protocol.SAMPLES):
            records.cut_back(self.folder / file, self.step_number or -1)

    def save(self) -> None:
        if self.saved == self.step_number:
            return
        spent: Metrics = {}
        with timed(spent, "save"):
            states = {role: self.workers.read(role) for role in self.trained_roles}
            self.store.save(self.step_number, self.position, states)
        self.saved = self.step_number
        note(f"saved the checkpoint of step {self.saved} in {spent['time/save']:.1f} s")

    def export(self, folder: Path) -> None:
        """Writes the policy in the form that transformers loads."""
        self.prompts.save_settings(folder, "float32" if self.job.train.lora_rank else self.workers.dtype)
        checkpoints.write(folder / "model.safetensors", self.workers.read(WEIGHTS))

    def export_adapter(self, folder: Path) -> None:
        """Writes the LoRA adapter in the form that peft and vLLM load."""
        config = self.workers.learners.run(Learner.adapter_config)[0]
        base = sources.local_path(self.job.model.path) or self.job.model.path.removeprefix(sources.MODELSCOPE)
        config.base_model_name_or_path, config.inference_mode = str(base), True
        config.save_pretrained(folder)
        checkpoints.write(folder / lora.WEIGHTS_FILE, self.workers.read(ADAPTER))

    def export_both(self, folder: Path) -> None:
        self.export(folder)
        if self.job.train.lora_rank:
            self.export_adapter(folder / protocol.ADAPTER)


def _summary(trajectories: list[Trajectory]) -> Metrics:
    scores = [trajectory.reward().total for trajectory in trajectories]
    lengths = [len(trajectory.places) for trajectory in trajectories]
    return {
        "reward/mean": fmean(scores),
        "reward/std": pstdev(scores),
        "reward/min": min(scores),
        "reward/max": max(scores),
        "response/tokens": sum(lengths),
        "response/length": fmean(lengths),
        "response/cut_off": fmean(not trajectory.finished for trajectory in trajectories),
    }
