"""Translates a job's loss, upper clip and overlong penalty into the flags of OpenRLHF 0.11.2."""

from clusterctl.common.config.external import ExternalPpoJob
from clusterctl.common.config.training import Rollout
from clusterctl.control.engines import external
from clusterctl.control.engines.external import KeyRule, Options
from clusterctl.control.engines.openrlhf.rules import GROUPED

CLIPS = "actor.eps_clip_low_high"
LOSS = "actor.policy_loss_type"
OVERLONG = "reward.overlong_buffer_len"
PENALTY = "reward.overlong_penalty_factor"
FILTER = "algo.dynamic_filtering_enable"
ASYNC = "train.async_enable"
KEYS = {  # for each key of a job, the flag with which [extra] must not contradict it
    "algorithm.clip_high": (CLIPS,),
    "algorithm.loss": (LOSS,),
    "algorithm.overlong_tokens": (OVERLONG,),
    "algorithm.overlong_penalty": (PENALTY,),
    "rollout.refill": (FILTER,),
    "rollout.refill_rounds": (FILTER,),
    "rollout.lag": (ASYNC,),
}


def flags(job: ExternalPpoJob) -> Options:
    """Returns OpenRLHF's flags for the job's loss, upper clip and overlong penalty.

    A key that the job leaves out adds no flag, so that [extra] is free to set that flag.
    """
    algorithm = job.algorithm
    found: Options = {}
    if algorithm.clip_high:
        low = job.extra.get("actor.eps_clip", algorithm.clip)  # the pair of clips replaces this flag
        found[CLIPS] = [low, algorithm.clip_high]
    if algorithm.overlong_tokens:
        found[PENALTY] = algorithm.overlong_penalty

    given = external.given(job)
    if "algorithm.loss" in given:
        found[LOSS] = algorithm.loss
    if "algorithm.overlong_tokens" in given:
        found[OVERLONG] = algorithm.overlong_tokens or False
    if "rollout.refill" in given:
        found[FILTER] = False
    if "rollout.lag" in given:
        found[ASYNC] = False
    return found


def gspo_fault(flags: Options) -> str | None:
    """Returns why OpenRLHF's GSPO loss, with these flags, differs from ours; or None if they agree."""
    kl_in_reward = flags.get("algo.kl.init_coef", 0.01) and not flags.get("algo.kl.use_loss")
    if flags.get("algo.advantage.estimator") not in GROUPED or kl_in_reward:
        return (
            'averages the advantages of a response; use "grpo", "dr_grpo" or "rloo", with any KL in the loss'
        )
    if flags.get("algo.advantage.is_correction_level", "off") != "off":
        return "changes its ratio under a mismatch correction; remove algorithm.mismatch_cap"
    if flags.get("actor.dual_clip"):
        return "would apply the dual clip; remove algorithm.dual_clip"
    return None


def check(job: ExternalPpoJob, flags: Options) -> None:
    """Raises BadSetting for job keys that OpenRLHF lacks, or that would change meaning with these flags."""
    loss = job.algorithm.loss
    rollout = job.rollout
    fault = loss == "gspo" and gspo_fault(flags)
    external.refuse(
        [
            KeyRule(
                "algorithm.loss",
                loss == "cispo",
                'algorithm.loss is "cispo", which OpenRLHF does not have; use "ppo" or "gspo"',
            ),
            KeyRule("algorithm.loss", fault, f'algorithm.loss is "gspo", but OpenRLHF\'s {fault}'),
            KeyRule(
                "rollout.lag",
                rollout.lag,
                f"rollout.lag is {rollout.lag}, but OpenRLHF cannot limit the lag; remove it, "
                f"or set extra.{ASYNC} for its own way to sample ahead",
            ),
            KeyRule(
                "rollout.refill",
                rollout.refill,
                "rollout.refill has no equivalent in OpenRLHF, whose filter goes by a group's mean reward "
                f"and shortens the run; remove it, or set extra.{FILTER} for that",
            ),
            KeyRule(
                "rollout.refill_rounds",
                rollout.refill_rounds != Rollout().refill_rounds,
                f"rollout.refill_rounds is {rollout.refill_rounds}, but OpenRLHF has no refill; remove it",
            ),
        ]
    )
