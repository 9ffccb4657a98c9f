"""Parses OpenRLHF's flags and verl's overrides, and maps OpenRLHF's old flag names to today's."""

import math
import re
from typing import Any

from clusterctl.control.engines.external import Options


def _under(prefix: str, names: str) -> dict[str, str]:
    """Builds a map from OpenRLHF's old flat flag names to its dotted names, which start with `prefix`.

    `names` is separated by spaces. Each entry is `old:new`, or just `name` if only the prefix was added.
    """
    renamed = {}
    for entry in names.split():
        old, _, new = entry.partition(":")
        renamed[old] = prefix + (new or old)
    return renamed


# OpenRLHF's flags were flat until 0.10.2.
_FLAT = (
    _under("ds.", "zero_stage adam_offload param_dtype attn_implementation packing_samples ring_attn_size")
    | _under("ds.", "zpg grad_accum_dtype overlap_comm use_liger_kernel load_in_4bit deepcompile")
    | _under("ds.", "value_head_prefix")
    | _under("ds.", "ring_head_stride:ring_attn_head_stride ds_tensor_parallel_size:tensor_parallel_size")
    | _under("ds.", "deepspeed_enable_sleep:enable_sleep use_ds_universal_ckpt:use_universal_ckpt")
    | _under("ds.lora.", "lora_rank:rank lora_alpha:alpha lora_dropout:dropout target_modules")
    | _under("data.", "input_key label_key output_key input_template apply_chat_template multiturn max_len")
    | _under("data.", "max_samples dataloader_num_workers disable_fast_tokenizer dataset dataset_probs")
    | _under("train.", "train_batch_size:batch_size micro_train_batch_size:micro_batch_size max_epochs seed")
    | _under("ckpt.", "save_path:output_dir ckpt_path:path save_steps max_ckpt_num:max_num")
    | _under("ckpt.", "load_checkpoint:load_enable save_hf_ckpt:save_hf disable_ds_ckpt:disable_ds")
    | _under("eval.", "eval_dataset:dataset eval_steps:steps eval_split:split eval_temperature:temperature")
    | _under("logger.", "logging_steps use_tensorboard:tensorboard_dir use_wandb:wandb.key")
    | _under("logger.wandb.", "wandb_project:project wandb_run_name:run_name wandb_org:org wandb_group:group")
    | _under("", "use_ms max_ckpt_mem:ckpt.max_mem full_determinism:train.full_determinism_enable")
)
FLAT_PPO = (
    _FLAT
    | {
        f"{role}_{size}": f"{role}.{size}"
        for role in ("actor", "ref", "critic", "reward")
        for size in ("num_nodes", "num_gpus_per_node")
    }
    | _under("actor.", "pretrain:model_name_or_path actor_learning_rate:adam.lr eps_clip eps_clip_low_high")
    | _under("actor.", "dual_clip entropy_loss_coef:entropy_coef l2:adam.weight_decay adam_betas:adam.betas")
    | _under("actor.", "lr_scheduler lr_warmup_ratio max_norm aux_loss_coef policy_loss_type")
    | _under("actor.", "gradient_checkpointing:gradient_checkpointing_enable")
    | _under("critic.", "critic_pretrain:model_name_or_path critic_learning_rate:adam.lr value_clip")
    | _under("critic.", "freezing_actor_steps:freezing_steps save_value_network")
    | _under("reward.", "reward_pretrain:model_name_or_path remote_rm_url:remote_url")
    | _under("reward.", "normalize_reward:normalize_enable reward_clip_range:clip_range")
    | _under("reward.", "stop_properly_penalty_coef overlong_buffer_len overlong_penalty_factor")
    | _under("ref.", "ref_reward_offload:offload")
    | _under("train.", "colocate_actor_ref colocate_critic_reward colocate_all_models:colocate_all")
    | _under("train.", "async_train:async_enable async_queue_size partial_rollout:partial_rollout_enable")
    | _under("train.", "use_dynamic_batch:dynamic_batch_enable train_max_tokens_per_gpu:max_tokens_per_gpu")
    | _under("train.", "agent_func_path enable_ema num_episodes")
    | _under("vllm.", "vllm_num_engines:num_engines vllm_tensor_parallel_size:tensor_parallel_size")
    | _under("vllm.", "vllm_gpu_memory_utilization:gpu_memory_utilization vllm_enable_sleep:enable_sleep")
    | _under("vllm.", "vllm_sync_backend:sync_backend enforce_eager enable_prefix_caching")
    | _under("rollout.", "rollout_batch_size:batch_size micro_rollout_batch_size:micro_batch_size top_p")
    | _under("rollout.", "n_samples_per_prompt temperature max_new_tokens generate_max_len:max_new_tokens")
    | _under("algo.", "advantage_estimator:advantage.estimator gamma:advantage.gamma lambd:advantage.lambd")
    | _under("algo.kl.", "init_kl_coef:init_coef kl_estimator:estimator use_kl_loss:use_loss")
    | _under("algo.", "kl_target:kl.target dynamic_filtering:dynamic_filtering_enable")
    | _under("data.", "prompt_data:prompt_dataset prompt_data_probs:prompt_probs prompt_split")
    | _under("eval.", "eval_n_samples_per_prompt:n_samples_per_prompt")
    | _under("actor.", "freeze_visual_encoder")
    | _under("actor.", "gradient_checkpointing_use_reentrant:gradient_checkpointing_reentrant")
    | _under("algo.", "dynamic_filtering_reward_range:dynamic_filtering_range kl_horizon:kl.horizon")
    | _under("algo.advantage.", "no_advantage_std_norm:no_std_norm")
    | _under("algo.advantage.is_correction_", "enable_vllm_is_correction:enable vllm_is_correction_type:type")
    | _under("algo.advantage.is_correction_", "vllm_is_truncated_threshold:threshold")
    | _under("data.", "image_key max_images_per_prompt")
    | _under("rollout.", "vllm_generate_batch_size rollout_max_tokens_per_gpu:max_tokens_per_gpu")
    | _under("", "best_metric_key:ckpt.best_metric_key ema_beta:train.ema_beta")
    | _under("vllm.", "vllm_sync_with_ray:sync_with_ray")
)
FLAT_SFT = (
    _FLAT
    | _under("model.", "pretrain:model_name_or_path gradient_checkpointing:gradient_checkpointing_enable")
    | _under("adam.", "learning_rate:lr l2:weight_decay adam_betas:betas")
    | _under("", "lr_scheduler lr_warmup_ratio min_lr_ratio max_norm optim")
    | _under("model.", "aux_loss_coef pretrain_mode:pretrain_mode_enable")
    | _under("model.", "gradient_checkpointing_use_reentrant:gradient_checkpointing_reentrant")
    | _under("data.", "dataset_split train_split:dataset_split tokenizer_chat_template")
)


def value_of(text: str) -> Any:
    """Converts a command-line word to a bool, an int or a finite float if it is one; else returns it."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?\d{1,18}", text):
        return int(text)
    number = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text)
    return float(text) if number and math.isfinite(float(text)) else text


def flags(words: list[str]) -> tuple[Options, list[str]]:
    """Parses a command line as argparse would. Returns the flags' values, and the words of no flag."""
    found: dict[str, list[Any]] = {}
    stray: list[Any] = []
    values = stray
    for word in words:
        name = re.fullmatch(r"--([\w.-]+)(?:=(.*))?", word, re.DOTALL)
        if name:
            values = [] if name[2] is None else [value_of(name[2])]
            found[name[1]] = values
        elif values and word.startswith(("$", "`")):  # a shell expansion, with unknown options
            stray.append(word)
        else:
            values.append(value_of(word))

    options: Options = {}
    for flag, given in found.items():
        if not given:
            options[flag] = True
        elif len(given) == 1:
            options[flag] = given[0]
        else:
            options[flag] = given
    return options, stray


def overrides(words: list[str]) -> tuple[Options, list[str]]:
    """Parses a command line as Hydra would. Returns the overrides, and the words that are not overrides."""
    pairs = [re.fullmatch(r"([+~]*[\w.@/]+)=(.*)", word, re.DOTALL) for word in words]
    stray = [word for word, pair in zip(words, pairs, strict=True) if not pair]
    return {pair[1]: _hydra_value(pair[2]) for pair in pairs if pair}, stray


def _hydra_value(text: str) -> Any:
    """Parses the value of a Hydra override: a list, a quoted string or a scalar."""
    text = text.strip()
    if text[:1] + text[-1:] == "[]":
        return [_hydra_value(item) for item in re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text[1:-1])]
    return text[1:-1] if text[:1] + text[-1:] in ("''", '""') else value_of(text)
