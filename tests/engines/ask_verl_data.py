"""Runs in verl's environment: reads a converted folder as its rollout does, scores, and logs."""

import json
import sys

import numpy as np
from omegaconf import OmegaConf
from verl.trainer.ppo.reward import get_custom_reward_fn
from verl.utils import hf_tokenizer
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.utils.logger import LocalLogger
from verl.utils.tokenizer.continuous_token_wiring import create_continuous_token_builder

folder, model, template = sys.argv[1:]
tokenizer, config = hf_tokenizer(model), OmegaConf.create({"filter_overlong_prompts": False})
row = RLHFDataset(f"{folder}/eval.jsonl", tokenizer, config)[0]
builder = create_continuous_token_builder(tokenizer, chat_template_kwargs={"chat_template": template})
function = {"path": f"{folder}/reward.py", "name": "compute_score"}
score = get_custom_reward_fn(OmegaConf.create({"reward": {"custom_reward_function": function}}))(
    data_source=row["data_source"],
    solution_str="yes yes yes",
    ground_truth=row["reward_model"]["ground_truth"],
    extra_info=row["extra_info"],
)
LocalLogger().log({"critic/score/mean": np.float64(score), "timing_s/step": 2.5, "actor/kl_loss": 1e-5}, 1)
print(json.dumps(builder.build_initial_tokens(list(row["raw_prompt"]))))
