"""Starts `vllm serve` for the model of a LoRA run, with the base and the adapter kept separate.

That is how the run's engines sampled from it. Usage:
`python -m clusterctl.trainer.sampling.vllm_server FOLDER OPTIONS...`
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

from clusterctl.common.data import lora_merge
from clusterctl.common.runfolder.records import note, warn
from clusterctl.node.runs import run_models
from clusterctl.trainer.sampling import vllm_adapter, vllm_routing

SERVE = ("-m", "vllm.entrypoints.cli.main", "serve")


def options_for(folder: Path, options: list[str]) -> list[str]:
    """Returns the user's `vllm serve` options, plus those that apply the LoRA adapter in `folder`.

    If an option is given twice, vLLM uses the later one.
    """
    from vllm import AsyncEngineArgs

    merge = lora_merge.find(folder)
    parsed = _parsed(folder, options)
    config = AsyncEngineArgs.from_cli_args(parsed).create_model_config()
    if not merge or config.dtype == torch.float32:
        return options

    on_cpus = os.environ.get("VLLM_TARGET_DEVICE") == "cpu"
    if not vllm_adapter.can_unmerge(f"node:{folder}", merge, config, on_cpus):
        warn(vllm_adapter.IN_FP32)
        return [*options, "--dtype=float32"]

    note("the base model is served with its LoRA adapter")
    load_format = vllm_adapter.LOAD_NF4 if run_models.nf4_base_of(folder) else vllm_adapter.LOAD_BASE
    name = parsed.served_model_name[0]
    limits = vllm_adapter.engine_arguments(merge.config["r"], merge.layers.values())
    return [
        # This comes first, so that it runs inside the middleware that checks the API key.
        f"--middleware={vllm_routing.__name__}.{vllm_routing.AdapterRouter.__name__}",
        *options,
        f"--served-model-name={name}{vllm_routing.BASE}",
        f"--load-format={load_format}",
        f"--worker-extension-cls={vllm_adapter.WORKER}",
        "--enable-lora",
        f"--max-lora-rank={limits['max_lora_rank']}",
        "--lora-target-modules",
        *limits["lora_target_modules"],
        f"--lora-modules={json.dumps({'name': name, 'path': str(merge.adapter)})}",
    ]


def _parsed(folder: Path, options: list[str]) -> Any:
    """Parses `vllm serve` options with vLLM's own parser, and returns the argparse namespace."""
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = make_arg_parser(FlexibleArgumentParser())
    return parser.parse_args([f"--model={folder}", *options])


if __name__ == "__main__":
    model = sys.argv[1]
    serve_options = options_for(Path(model), sys.argv[2:])
    os.execv(sys.executable, [sys.executable, *SERVE, model, *serve_options])
