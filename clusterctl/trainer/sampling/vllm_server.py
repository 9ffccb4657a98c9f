"""`python -m clusterctl.trainer.sampling.vllm_server FOLDER OPTIONS...`: `vllm serve` for a LoRA run's model.

It serves the base with its adapter, as the run's engines sampled from them.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

from clusterctl.data import lora_merge
from clusterctl.node import run_models
from clusterctl.runfolder.records import note, warn
from clusterctl.trainer.sampling import vllm_adapter, vllm_routing

SERVE = ("-m", "vllm.entrypoints.cli.main", "serve")


def options_for(folder: Path, options: list[str]) -> list[str]:
    """Returns the options with those added that apply the adapter. Of two, vLLM takes the later."""
    from vllm import AsyncEngineArgs

    merge = lora_merge.find(folder)
    parsed = _parsed(folder, options)
    config = AsyncEngineArgs.from_cli_args(parsed).create_model_config()
    if not merge or config.dtype == torch.float32:
        return options
    on_cpus = os.environ.get("VLLM_TARGET_DEVICE") == "cpu"
    if not vllm_adapter.can_separate(f"node:{folder}", merge, config, on_cpus):
        warn(vllm_adapter.IN_FP32)
        return [*options, "--dtype=float32"]
    note("the base model is served with its LoRA adapter")
    load_format = vllm_adapter.LOAD_NF4 if run_models.nf4_base_of(folder) else vllm_adapter.LOAD_BASE
    name = parsed.served_model_name[0]
    limits = vllm_adapter.engine_arguments(merge.config["r"], merge.layers.values())
    return [
        f"--middleware={vllm_routing.__name__}.{vllm_routing.ToAdapter.__name__}",  # within the key's check
        *options,
        f"--served-model-name={name}{vllm_routing.BASE}",
        f"--load-format={load_format}",
        f"--worker-extension-cls={vllm_adapter.WORKER}",
        "--enable-lora",
        f"--max-lora-rank={limits['max_lora_rank']}",
        *("--lora-target-modules", *limits["lora_target_modules"]),
        f"--lora-modules={json.dumps({'name': name, 'path': str(merge.adapter)})}",
    ]


def _parsed(folder: Path, options: list[str]) -> Any:
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser()).parse_args([f"--model={folder}", *options])


if __name__ == "__main__":
    model = sys.argv[1]
    os.execv(sys.executable, [sys.executable, *SERVE, model, *options_for(Path(model), sys.argv[2:])])
