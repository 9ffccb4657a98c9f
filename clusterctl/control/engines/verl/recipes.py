"""The loss, the upper clip, the overlong penalty and the refill, as the overrides of verl 0.9.1."""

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
KEYS = {  # the option that [extra] may not set otherwise than the key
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
    """A key that is left out adds nothing, so that [extra] may set its options."""
    algorithm = job.algorithm
    given = external.given(job)
    options: Options = {CLIP_HIGH: algorithm.clip_high} if algorithm.clip_high else {}
    if "algorithm.loss" in given:
        options[LOSS] = LOSSES[algorithm.loss]
    if (
        algorithm.loss == "gspo"
    ):  # verl would take a mean over tokens, and hand the policy's mean to the critic
        options |= {AGGREGATION: GSPO_MEAN} | (
            {"critic.loss_agg_mode": "token-mean"} if job.has_critic else {}
        )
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
    return options | ({MODE: "sync"} if "rollout.lag" in given else {})


def filter_metric(penalised: bool) -> str:
    """Groups are compared by their scores before the overlong penalty, which verl's manager calls acc."""
    return "acc" if penalised else "reward"


def penalises(options: Options) -> bool:
    """Whether verl applies a job's penalty. One reward manager has it, and a reward model bypasses that."""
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
    """Whether verl can filter groups. Its V1 trainer's sampler does, by scores that come as it samples."""
    judge = "reward.reward_model"
    return bool(
        options.get("trainer.use_v1", True)
        and not options.get("trainer.v1.sampler.custom_sampler.path")
        and (options.get(f"{judge}.enable_resource_pool") or not options.get(f"{judge}.enable"))
    )


def check(job: ExternalPpoJob, overrides: Options) -> None:
    """Refuses the keys that verl lacks, or would pass over with these overrides."""
    options = {name.lstrip("+"): value for name, value in overrides.items() if value != "null"}
    algorithm = job.algorithm
    rollout = job.rollout
    external.refuse(
        [
            KeyRule(
                "rollout.lag",
                rollout.lag,
                f"rollout.lag is {rollout.lag}, but verl's asynchronous trainers keep no such bound; "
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
