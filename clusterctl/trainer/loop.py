"""A run from its start, or its checkpoint, to the trained model."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean, pstdev

import numpy as np

from clusterctl.config.ppo import PpoJob
from clusterctl.errors import Error
from clusterctl.rewards import Scorer, load_scorer
from clusterctl.runner import protocol
from clusterctl.trainer import checkpoints, ppo, records, task
from clusterctl.trainer.actors import Site
from clusterctl.trainer.data import Prompt
from clusterctl.trainer.learner import CRITIC, POLICY, WEIGHTS
from clusterctl.trainer.records import Metrics, note, timed
from clusterctl.trainer.rollout import Rollout
from clusterctl.trainer.sampling import Request, Response
from clusterctl.trainer.team import RemoteScorer, Team, choose_backend


class Stopped(Exception):
    """The user asked for it, and all is saved."""


def train(job: PpoJob, folder: Path, start: str, site_of: Callable[..., Site] = Site) -> None:
    def check_stop() -> None:
        if (folder / protocol.STOP).exists():
            raise Stopped

    store = checkpoints.Checkpoints(folder / protocol.CHECKPOINTS)
    checkpoint = None if start == protocol.FRESH else store.latest()
    if checkpoint is None and start == protocol.RESUME:
        raise Error(f"there is no checkpoint in {store.folder} to resume from; submit the job as a new run")
    work = task.Task(job)
    if checkpoint and checkpoint.step > work.steps:
        raise Error(
            f"the checkpoint is of step {checkpoint.step}, but the job ends at {work.steps}; "
            "raise train.steps"
        )
    backend = choose_backend(job)
    on_gpu = job.reward.model is not None and job.placement.device == "cuda"
    with ExitStack() as stack:
        scorer = None if on_gpu else stack.enter_context(closing(load_scorer(job.reward, gpu=False)))
        site = site_of(job, check_stop)
        team = Team(job, site, backend, work.stop_tokens)
        run = Run(folder, work, team, scorer or RemoteScorer(job.reward, site), store)
        run.begin(checkpoint)
        run.finish()


class Run:
    def __init__(
        self, folder: Path, work: task.Task, team: Team, scorer: Scorer, store: checkpoints.Checkpoints
    ) -> None:
        self.folder, self.task, self.team, self.scorer, self.store = folder, work, team, scorer, store
        self.job = work.job
        self.roles = [POLICY, CRITIC] if self.job.has_critic else [POLICY]
        self.warnings = records.Warnings(self.job.rollout)
        self.step = self.position = 0
        self.saved: int | None = None  # the step of the latest checkpoint

    def begin(self, checkpoint: checkpoints.Checkpoint | None) -> None:
        if checkpoint:
            for role in self.roles:
                self.team.restore(role, checkpoint.read(role))
            self.step = self.saved = checkpoint.step
            self.position = checkpoint.prompts
            note(f"resumed from the checkpoint of step {self.step}")
        self.store.cut_back(self.step)
        for file in (protocol.METRICS, protocol.SAMPLES):
            records.cut_back(self.folder / file, self.step or -1)

    def finish(self) -> None:
        before = self.evaluate() if self.step == 0 and self.task.eval else {}
        while self.step < self.task.steps:
            if (self.folder / protocol.STOP).exists():
                self.save()
                raise Stopped
            self.step += 1
            metrics: Metrics = {"step": self.step, "steps": self.task.steps}
            with timed(metrics, "step"):
                self.improve(metrics)
            if self.step == 1:
                metrics |= {name.replace("eval/", "initial/"): value for name, value in before.items()}
            self.conclude(metrics)
        with checkpoints.atomically(self.folder / protocol.MODEL) as folder:
            self.export(folder)

    def improve(self, metrics: Metrics) -> None:
        """One step of PPO."""
        rng = task.random(self.job, task.SAMPLING, self.step)
        distinct = self.task.draw(self.position)
        self.position += len(distinct)
        with timed(metrics, "sync"):
            self.team.sync()
        with timed(metrics, "generate"):
            prompts, responses = self.sample(
                distinct, self.job.rollout.samples, self.job.rollout.temperature, rng
            )
            self.team.rest()
        rollout = Rollout([prompt.tokens for prompt in prompts], responses)
        step = ppo.Step(self.team, rollout, self.step, self.task.steps, rng)
        with timed(metrics, "forward"):
            step.begin()
            with timed(metrics, "reward"):  # while the learners work
                scores = self.score("train", prompts, responses)
            step.measure()
        with timed(metrics, "update"):
            metrics |= step.learn(scores)
        metrics |= {
            "reward/mean": fmean(scores),
            "reward/std": pstdev(scores),
            "reward/min": min(scores),
            "reward/max": max(scores),
            "response/tokens": int(rollout.lengths.sum()),
            "response/length": fmean(len(response.tokens) for response in responses),
            "response/cut_off": fmean(not response.finished for response in responses),
            "memory/learner": max(self.team.learners.call("peak_memory")),
        }

    def conclude(self, metrics: Metrics) -> None:
        """Evaluate, record and save, as far as each is due."""
        wanted = self.job.checkpoint
        last = self.step == self.task.steps
        saving = wanted.every > 0 and (last or self.step % wanted.every == 0)
        ranking = saving and wanted.keep > 0
        due = self.job.train.eval_every > 0 and self.step % self.job.train.eval_every == 0
        if self.task.eval and (last or due or (ranking and self.job.score.startswith("eval/"))):
            with timed(metrics, "eval"):
                metrics |= self.evaluate()
        records.append(self.folder / protocol.METRICS, [metrics])
        self.warnings.check(metrics)
        if ranking:
            self.store.offer(self.step, metrics[self.job.score], wanted.keep, wanted.order, self.export)
        if saving:
            self.save()
        if ranking:
            self.store.prune(wanted.keep, wanted.order)

    def evaluate(self) -> Metrics:
        rng = task.random(self.job, task.EVALUATION, 0)
        prompts, responses = self.sample(self.task.eval, 1, self.job.rollout.eval_temperature, rng)
        reward = fmean(self.score("eval", prompts, responses))
        note(f"step {self.step}: reward {reward:.3f} on {len(prompts)} held-out prompts")
        return {"eval/reward": reward, "eval/length": fmean(len(response.tokens) for response in responses)}

    def sample(
        self, prompts: list[Prompt], samples: int, temperature: float, rng: np.random.Generator
    ) -> tuple[list[Prompt], list[Response]]:
        """Each prompt `samples` times over, and a response to each."""
        groups = [
            [Request(prompt.tokens, seed) for seed in rng.integers(1 << 31, size=samples).tolist()]
            for prompt in prompts
        ]
        return [prompt for prompt in prompts for _ in range(samples)], self.team.generate(groups, temperature)

    def score(self, split: str, prompts: list[Prompt], responses: list[Response]) -> list[float]:
        texts = [self.task.text(response) for response in responses]
        scores = self.scorer.score([p.text for p in prompts], texts, [p.answer for p in prompts])
        lines = [
            {"step": self.step, "split": split, "prompt": prompt.text, "response": text, "reward": score}
            for prompt, text, score in zip(prompts, texts, scores, strict=True)
        ]
        if split == "train":
            lines = lines[:: max(1, len(lines) // records.TRAIN_SAMPLES)][: records.TRAIN_SAMPLES]
        records.append(self.folder / protocol.SAMPLES, lines)
        return scores

    def save(self) -> None:
        if self.saved == self.step:
            return
        spent: Metrics = {}
        with timed(spent, "save"):
            self.store.save(self.step, self.position, {role: self.team.read(role) for role in self.roles})
        self.saved = self.step
        note(f"saved the checkpoint of step {self.step} in {spent['time/save']:.1f} s")

    def export(self, folder: Path) -> None:
        """The policy, as transformers loads it."""
        self.task.save_settings(folder, self.team.dtype)
        checkpoints.write(folder / "model.safetensors", self.team.read(WEIGHTS))
