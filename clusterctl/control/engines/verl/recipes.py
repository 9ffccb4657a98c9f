"""Translates a job's loss, upper clip, overlong penalty and refill into the overrides of verl 0.9.1."""

from clusterctl.common.config.external import ExternalPpoJob
from clusterctl.common.config.training import Rollout
from clusterctl.control.engines import external
from clusterctl.control.engines.external import KeyRule, Options
from clusterctl.control.engines.verl.rules import ACTOR

CLIP_HIGH = f"{ACTOR}.clip_ratio_high"
LOSS = f"{ACTOR}.policy_loss.loss_mode"
AGGREGATION = f"{ACTOR}.loss_agg_mode"
GSPO_MEAN = "seq-mean-token-mean"
MANAGER = "reward.reward_manager"
FILTER = "algorithm.filter_groups"
MODE = "trainer.v1.trainer_mode"
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg"
LONGEST = "reward.reward_kwargs.max_resp_len"
RESPONSE = "data.max_response_length"
LOSSES = {"ppo": "vanilla", "gspo": "gspo", "cispo": "cispo"}
KEYS = {  # for each key of a job, the option with which [extra] must not contradict it
    "algorithm.clip_high": (CLIP_HIGH,),
    "algorithm.loss": (LOSS,),
    "algorithm.overlong_tokens": (f"{OVERLONG}.len",),
    "algorithm.overlong_penalty": (f"{OVERLONG}.penalty_factor",),
    "rollout.refill": (f"{FILTER}.enable",),
    "rollout.refill_rounds": (f"{FILTER}.max_num_gen_batches",),
    "rollout.lag": (MODE,),
}
NO_LIMIT = "verl has no rollout.refill_rounds: it samples until a step is full, for ever if no rewards differ"


def overrides(job: ExternalPpoJob) -> Options:
    """Returns verl's overrides for the job's loss, upper clip, overlong penalty and refill.

    A key that the job leaves out adds no override, so that [extra] is free to set that option.
    """
    algorithm = job.algorithm
    given = external.given(job)
    options: Options = {CLIP_HIGH: algorithm.clip_high} if algorithm.clip_high else {}
    if "algorithm.loss" in given:
        options[LOSS] = LOSSES[algorithm.loss]
    if algorithm.loss == "gspo":
        # By default verl would average over tokens. The critic would inherit the policy's way of averaging.
        options[AGGREGATION] = GSPO_MEAN
        if job.has_critic:
            options["critic.loss_agg_mode"] = "token-mean"

    if "algorithm.overlong_tokens" in given:
        options[f"+{OVERLONG}.enable"] = algorithm.overlong_tokens > 0
        options[f"+{OVERLONG}.len"] = algorithm.overlong_tokens
    if algorithm.overlong_tokens:
        options[f"+{OVERLONG}.penalty_factor"] = algorithm.overlong_penalty
        options[f"+{OVERLONG}.log"] = False
        options[f"+{LONGEST}"] = job.extra.get(RESPONSE, job.rollout.max_new_tokens)
        options[f"{MANAGER}.name"] = "dapo"
    if "rollout.refill" in given:
        options[f"{FILTER}.enable"] = job.rollout.refill
    if job.rollout.refill:
        options[f"{FILTER}.metric"] = filter_metric(algorithm.overlong_tokens > 0)
    if "rollout.lag" in given:
        options[MODE] = "sync"
    return options


def filter_metric(penalised: bool) -> str:
    """Returns the name of the metric by which verl should filter groups whose scores are all equal.

    The score before the overlong penalty is wanted. With that penalty on, verl's reward manager calls it
    "acc".
    """
    return "acc" if penalised else "reward"


def penalises(options: Options) -> bool:
    """Returns whether verl would apply the overlong penalty as a job defines it, with these options.

    Only the reward manager `dapo` has the penalty, and a reward model bypasses that manager.
    """
    return bool(
        options.get(f"{OVERLONG}.enable") is True
        and options.get(LONGEST) == options.get(RESPONSE, 512)
        and options.get(f"{MANAGER}.name") == "dapo"
        and options.get(f"{MANAGER}.source", "register") == "register"
        and (
            options.get("reward.custom_reward_function.path") or not options.get("reward.reward_model.enable")
        )
    )


def filters(options: Options) -> bool:
    """Returns whether verl can drop groups with equal scores (a job's refill), with these options.

    Only the V1 trainer's own sampler does that, and it needs the scores to arrive during sampling.
    """
    judge = "reward.reward_model"
    return bool(
        options.get("trainer.use_v1", True)
        and not options.get("trainer.v1.sampler.custom_sampler.path")
        and (options.get(f"{judge}.enable_resource_pool") or not options.get(f"{judge}.enable"))
    )


def check(job: ExternalPpoJob, overrides: Options) -> None:
    """Raises BadSetting for job keys that verl lacks, or that verl would ignore with these overrides."""
    options = {name.lstrip("+"): value for name, value in overrides.items() if value != "null"}
    algorithm = job.algorithm
    rollout = job.rollout
    external.refuse(
        [
            KeyRule(
                "rollout.lag",
                rollout.lag,
                f"rollout.lag is {rollout.lag}, but verl's asynchronous trainers cannot limit the lag; "
                f'remove it, or set extra.{MODE} = "colocate_async" for their own rules',
            ),
            KeyRule(
                "rollout.refill_rounds",
                rollout.refill_rounds != Rollout().refill_rounds,
                f"rollout.refill_rounds is {rollout.refill_rounds}, but verl refills without a limit; "
                "remove it",
            ),
            KeyRule(
                "rollout.refill",
                rollout.refill and not filters(options),
                "rollout.refill needs verl's V1 trainer with its own sampler, and no reward model on the "
                "learners' GPUs; remove it, or change those",
            ),
            KeyRule(
                "algorithm.overlong_tokens",
                algorithm.overlong_tokens and not penalises(options),
                "algorithm.overlong_tokens needs verl's reward manager dapo, with its penalty on and "
                "max_resp_len at the longest response, and no reward model; remove it, or change those",
            ),
        ]
    )
