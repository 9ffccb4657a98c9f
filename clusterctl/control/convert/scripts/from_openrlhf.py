"""Converts the flags of an OpenRLHF launch script into the keys of a job.

Each function removes the flags that it has converted from `flags`. `same_engine` is True if the new job also
runs on OpenRLHF, so that a flag without a job key can be kept under [extra].
"""

import itertools

from clusterctl.common.config.tasks import CRITIC, POLICY
from clusterctl.control.convert.scripts.imported import Imported, move
from clusterctl.control.convert.scripts.script import SIMPLE_RL, Script
from clusterctl.control.engines.external import Options, number
from clusterctl.control.engines.memory.estimate import MANY_CHECKPOINTS
from clusterctl.control.engines.openrlhf import flags as openrlhf
from clusterctl.control.engines.openrlhf import recipes, rules
from clusterctl.control.engines.openrlhf.options import CORRECTION

# Where OpenRLHF's defaults differ from a job's.
PPO_DEFAULTS = {
    "rollout.batch_size": 1024,
    "train.batch_size": 128,
    "critic.adam.lr": 9e-6,
    "train.seed": 42,
    "data.input_key": "input",
}
EVAL_DEFAULTS = {"eval.temperature": 0.6, "eval.n_samples_per_prompt": 4}
TWINS = {"critic.adam.weight_decay": 0.0, "critic.max_norm": 1.0}  # one undotted flag used to set both roles
BOX_DEFAULTS = {"algo.advantage.lambd": 0.95, "critic.value_clip": 0.2, "train.micro_batch_size": 4}
SFT_DEFAULTS = {"train.batch_size": 128, "adam.lr": 5e-6, "train.seed": 42, "data.input_key": "input"}
SCHEDULE = {"lr_scheduler": "cosine_with_min_lr", "lr_warmup_ratio": 0.03}
_CORRECTIONS = {"tis": ("token", "clip"), "icepop": ("token", "mask"), "seq-mask-tis": ("seq", "mask")}
_SLEEP = ("vllm.enable_sleep", "ds.enable_sleep")
ADVANTAGES = {theirs: ours for ours, theirs in openrlhf.ESTIMATORS.items()}


def ppo(script: Script, flags: Options, result: Imported, same_engine: bool) -> None:
    """Converts the flags of a PPO script for OpenRLHF or simpleRL-reason into job keys in `result`."""
    is_simplerl = script.trainer == SIMPLE_RL
    defaults: Options = dict(PPO_DEFAULTS)
    if is_simplerl:
        defaults |= BOX_DEFAULTS
    elif "eval.dataset" in flags:
        defaults |= EVAL_DEFAULTS
    flags |= defaults | flags

    _placement(flags, result, is_simplerl, same_engine)
    _reward(flags, result, is_simplerl, same_engine)
    _schedule(flags, result, ("actor.", "critic."), same_engine)
    _correction(flags, result)
    _recipes(flags, result, same_engine)

    twins = ["critic.max_norm"] if script.flat else []
    unclipped = _unclipped(flags, "actor.max_norm", *twins)
    move(flags, result, openrlhf.PPO_FLAGS, {} if script.flat else TWINS, but="train.schedule")
    flags |= unclipped

    _shared(flags, result, "actor", "data.prompt_dataset")
    result.set("data.answer", flags.pop("data.label_key", None))
    result.set("data.train_split", flags.pop("data.prompt_split", None))
    _lengths(flags, result, same_engine)
    result.set("train.epochs", flags.pop("train.num_episodes", 1))
    _micro_batch(flags, result)
    _algorithm(flags, result)
    result.set("rollout.gpu_memory_utilization", flags.pop("vllm.gpu_memory_utilization", None))
    critic_warmup = number(flags, "critic.freezing_steps", -1, -1) + 1
    result.set("train.critic_warmup", critic_warmup or None)

    for name in ("prompt_max_len", "critic.freezing_steps"):
        flags.pop(name, None)
    if same_engine:
        flags.setdefault("reward.clip_range", [-10, 10])


def _micro_batch(flags: Options, result: Imported) -> None:
    """Converts OpenRLHF's micro-batch size, which is either in tokens or in sequences."""
    if flags.pop("train.dynamic_batch_enable", False):
        result.set("train.micro_tokens", flags.pop("train.max_tokens_per_gpu", 16192))
        flags.pop("train.micro_batch_size", None)
        return

    result.set("train.micro_batch", flags.pop("train.micro_batch_size", 1))
    if flags.get("rollout.micro_batch_size") == result.job["train"]["micro_batch"]:
        del flags["rollout.micro_batch_size"]


def _algorithm(flags: Options, result: Imported) -> None:
    """Converts OpenRLHF's flags for the advantage estimator, the KL penalty, entropy and dual clipping."""
    estimator = str(flags.get("algo.advantage.estimator", "gae"))
    result.set("algorithm.advantage", ADVANTAGES.get(estimator, "reinforce++"))
    if estimator in ADVANTAGES:
        flags.pop("algo.advantage.estimator", None)

    result.set("algorithm.kl_in", "loss" if flags.pop("algo.kl.use_loss", False) else "reward")
    kind = "k3" if flags.pop("use_kl_estimator_k3", False) else flags.pop("algo.kl.estimator", None)
    result.set("algorithm.kl_estimator", kind)
    result.set("algorithm.entropy_coef", flags.pop("actor.entropy_coef", None))
    result.set("algorithm.dual_clip", flags.pop("actor.dual_clip", None))


def _unclipped(flags: Options, name: str, *twins: str) -> Options:
    """Removes and returns the flag `name` if its value turns gradient clipping off, and else returns {}.

    No job key can turn clipping off, so the caller puts the flag back after converting the others. The flags
    in `twins` get the same value.
    """
    limit = flags.get(name)
    if not isinstance(limit, int | float) or limit > 0:
        return {}
    return dict.fromkeys((name, *twins), flags.pop(name))


def _correction(flags: Options, result: Imported) -> None:
    """Rewrites OpenRLHF's old flags for importance-sampling correction as the current ones."""
    scheme = str(flags.pop(f"{CORRECTION}type", "tis"))
    if flags.pop(f"{CORRECTION}enable", False):
        level, mode = _CORRECTIONS.get(scheme, (scheme, "mask"))
        flags |= {f"{CORRECTION}level": level, f"{CORRECTION}mode": mode}
        result.notes.append(f"the correction {scheme} is now {CORRECTION}level {level}, with the mode {mode}")


def _recipes(flags: Options, result: Imported, same_engine: bool) -> None:
    """Converts OpenRLHF's flags for DAPO and GSPO: clip range, loss, length penalty and filtering.

    A flag is left unconverted where the job key would mean something different.
    """
    clips = flags.get(recipes.CLIPS)
    if isinstance(clips, list) and len(clips) == 2:
        low, high = flags.pop(recipes.CLIPS)
        flags["actor.eps_clip"] = low
        result.set("algorithm.clip_high", high)

    loss = flags.get(recipes.LOSS)
    if loss == "ppo" or (loss == "gspo" and not recipes.gspo_fault(flags)):
        result.set("algorithm.loss", flags.pop(recipes.LOSS))
        flags.setdefault("actor.eps_clip", 0.2)  # a job's GSPO has other defaults

    tokens = flags.get(recipes.OVERLONG)
    factor = flags.get(recipes.PENALTY, 1.0)
    is_token_count = isinstance(tokens, int | float) and tokens > 0 and tokens % 1 == 0
    if is_token_count and factor and "rollout.max_new_tokens" in flags:
        result.set("algorithm.overlong_tokens", int(flags.pop(recipes.OVERLONG)))
        result.set("algorithm.overlong_penalty", flags.pop(recipes.PENALTY, None))

    if flags.get(recipes.FILTER) and not same_engine:
        result.notes.append(
            "OpenRLHF filters groups by their mean reward; if every reward is 0 or 1, and its range is "
            "0 to 1, rollout.refill = true drops the same groups"
        )


def _lengths(flags: Options, result: Imported, same_engine: bool) -> None:
    """Splits OpenRLHF's limit on a sequence's total tokens into limits for the prompt and the response."""
    total = number(flags, "data.max_len", 2048)
    response = result.job["rollout"].get("max_new_tokens")
    flags.pop("data.max_len", None)

    if response is None:  # in OpenRLHF, a response may then take all that its prompt leaves
        response = total // 2
        if same_engine:
            flags |= {"data.max_len": total, "rollout.max_new_tokens": False}
        else:
            result.set("rollout.max_new_tokens", response)
            result.notes.append(
                f"the {total} tokens of a sequence are split evenly; see rollout.max_new_tokens"
            )

    if isinstance(response, int) and total > response:
        result.set("data.max_prompt_tokens", total - response)


def sft(script: Script, flags: Options, result: Imported, same_engine: bool) -> None:
    """Converts the flags of an OpenRLHF SFT script into job keys in `result`."""
    result.set("task", "sft")
    flags |= SFT_DEFAULTS | flags
    if not flags.get("data.apply_chat_template"):
        flags.setdefault("data.input_template", "User: {}\nAssistant: ")
    _schedule(flags, result, ("",), same_engine)

    targets = flags.get("ds.lora.target_modules")
    if isinstance(targets, str):
        flags["ds.lora.target_modules"] = None if targets == "all-linear" else [targets]
    if flags.get("ds.lora.rank") == -1:
        del flags["ds.lora.rank"]

    unclipped = _unclipped(flags, "max_norm")
    move(flags, result, openrlhf.SFT_FLAGS, {}, but="train.schedule")
    flags |= unclipped

    _shared(flags, result, "model", "data.dataset")
    result.set("data.answer", flags.pop("data.output_key", None))
    result.set("data.train_split", flags.pop("data.dataset_split", None))
    result.set("train.epochs", flags.pop("train.max_epochs", 2))
    result.set("train.micro_batch", flags.pop("train.micro_batch_size", 8))
    alpha = flags.pop("ds.lora.alpha", 16)
    result.set("train.lora_alpha", alpha if result.job["train"].get("lora_rank") else None)

    nodes, gpus_per_node = script.ranks()
    if gpus_per_node:
        result.set("placement.learners", nodes * gpus_per_node)
    else:
        result.notes.append(
            "the script uses one node's GPUs, but the job will use all that it can; see placement.learners"
        )
    if flags.pop("data.multiturn", None) or "answer" not in result.job["data"]:
        result.dropped.append("training on whole texts or chats; set data.answer to the column to learn")


def _shared(flags: Options, result: Imported, model: str, dataset: str) -> None:
    """Converts the OpenRLHF flags that PPO and SFT have in common: model, data, evaluation and saving.

    `model` is the prefix of the trained model's flags, and `dataset` is the flag for the training data.
    """
    result.set("model.path", flags.pop(f"{model}.model_name_or_path", None))
    _data(flags, result, dataset, reads_weights="reward" in result.job or model == "model")
    result.set("train.batch", flags.pop("train.batch_size"))
    result.set("train.gradient_checkpointing", flags.pop(f"{model}.gradient_checkpointing_enable", False))
    if "eval" in result.job["data"]:
        result.set("data.eval_split", flags.pop("eval.split", "train"))
        result.set("train.eval_every", max(0, number(flags, "eval.steps", -1, -1)) or None)
    _checkpoints(flags, result)

    if flags.pop("ds.param_dtype", "bf16") != "bf16":
        flags["ds.param_dtype"] = "fp16"
    for name in ("eval.steps", "ckpt.save_steps", "ckpt.load_enable", "bf16", "flash_attn"):
        flags.pop(name, None)  # the last three are always on


def _data(flags: Options, result: Imported, dataset: str, reads_weights: bool) -> None:
    """Converts OpenRLHF's flags for the data sources and the prompt template.

    With `reads_weights`, the weights for mixing several sources are removed and reported as lost.
    """
    train = flags.pop(dataset, None)
    result.set("data.train", train.split(",") if isinstance(train, str) and "," in train else train)
    if reads_weights:
        for name in ("data.prompt_probs", "data.dataset_probs"):
            weights = flags.pop(name, "")
            if "," in str(weights):
                result.dropped.append(f"mixing the data by {weights}: every row of every source is used")

    result.set("data.eval", flags.pop("eval.dataset", None))
    result.set("data.prompt", flags.pop("data.input_key"))
    text = str(flags.pop("data.input_template", "{}")).replace("{}", "{prompt}")
    chat = flags.pop("data.apply_chat_template", False)
    result.set("data.template", "chat" if chat else text.replace("{{", "{").replace("}}", "}"))


def _checkpoints(flags: Options, result: Imported) -> None:
    """Converts OpenRLHF's flags for how often checkpoints are saved, and how many are kept."""
    result.set("checkpoint.every", max(0, number(flags, "ckpt.save_steps", -1, -1)))
    keep = flags.pop("ckpt.max_num", 3)
    if isinstance(keep, int) and keep > MANY_CHECKPOINTS:
        result.dropped.append(f"keeping {keep} checkpoints; see checkpoint.keep")
    elif result.job["checkpoint"]["every"]:
        result.set("checkpoint.keep", 1 if keep in (0, -1) else keep)

    paths = [str(flags.pop(name)) for name in ("ckpt.output_dir", "ckpt.path") if name in flags]
    if paths:
        result.dropped.append(f"saving to {paths[0]}: the model and the checkpoints go to the run folder")


def _schedule(flags: Options, result: Imported, prefixes: tuple[str, ...], same_engine: bool) -> None:
    """Converts OpenRLHF's learning-rate schedule, or keeps it as flags if the job runs on OpenRLHF.

    No job key expresses OpenRLHF's default schedule: a warm-up of 3%, then a cosine down to a tenth.
    """
    chosen = {name: flags.pop(f"{prefixes[0]}{name}", default) for name, default in SCHEDULE.items()}
    if same_engine:
        for name, prefix in itertools.product(chosen, prefixes):
            flags.setdefault(prefix + name, chosen[name])
    else:
        schedule = str(chosen["lr_scheduler"]).partition("_")[0]
        result.set("train.schedule", schedule if schedule in ("constant", "linear", "cosine") else None)
        result.dropped.append(f"a warm-up for {chosen['lr_warmup_ratio']} of the run; see train.warmup_steps")


def _placement(flags: Options, result: Imported, is_simplerl: bool, same_engine: bool) -> None:
    """Converts OpenRLHF's GPU counts and colocation flags into the job's [placement]."""
    sizes = rules.role_sizes(flags, is_simplerl)
    gpus = {role: nodes * gpus_per_node for role, (nodes, gpus_per_node) in sizes.items()}
    shared = flags.get("train.colocate_all") and not flags.get("train.async_enable")
    critic_is_separate = flags.get("train.colocate_critic_reward") or not flags.get("train.colocate_all")
    result.set("placement.mode", "shared" if shared else "split")
    result.set("placement.learners", gpus[POLICY])
    result.set("placement.critics", gpus.get(CRITIC) if critic_is_separate else None)
    result.set("placement.engines", flags.pop("vllm.num_engines", None) or None)

    for name in [name for name in flags if name.endswith(("num_nodes", "num_gpus_per_node"))]:
        del flags[name]
    if not (flags.pop("train.colocate_actor_ref", False) or flags.get("train.colocate_all")):
        result.notes.append("the reference now shares the policy's GPUs")
    if same_engine and flags.get("train.colocate_all") and not shared:  # only vLLM has GPUs of its own
        flags["train.colocate_critic_reward"] = bool(critic_is_separate)
    else:
        for name in ("train.colocate_all", "train.colocate_critic_reward", *_SLEEP):
            flags.pop(name, None)


def _reward(flags: Options, result: Imported, is_simplerl: bool, same_engine: bool) -> None:
    """Converts an OpenRLHF script's reward (a model, a Python file or a URL) into the job's [reward]."""
    url = flags.get("reward.remote_url") or flags.get("train.agent_func_path")
    if not url and "reward.model_name_or_path" in flags:
        result.set("reward.model", flags.pop("reward.model_name_or_path"))
    elif is_simplerl:
        flags.setdefault("data.label_key", "answer")
        result.set("reward.rule", "math")
        result.notes.append(
            f"simpleRL-reason's trainer becomes the engine {result.job['engine']}, and its reward the rule "
            "math: 1 for a right answer, else 0, with no penalty for a missing box"
        )
    elif same_engine:
        result.notes.append("there is no [reward]: OpenRLHF calls the script's own, on the data as it is")
    elif "train.agent_func_path" in flags or not url:
        result.lose_reward("the agent's reward" if url else "a reward that the script does not name")
    elif str(url).endswith(".py"):
        result.set("reward.function", f"{url}:reward_func")
    else:
        result.set("reward.url", str(url).partition(",")[0])
        result.notes.append("the reward service is now sent prompts, responses and answers; adapt it")
    if not same_engine:
        flags.pop("reward.remote_url", None)
