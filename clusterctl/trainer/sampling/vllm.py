"""Samples with vLLM. `vllm_transfer` brings it the weights, and `vllm_worker` runs in its workers."""

import os
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from clusterctl.config.ppo import PpoJob
from clusterctl.errors import BadInput
from clusterctl.trainer.hub import model_folder
from clusterctl.trainer.sampling import EngineSpec, Request, Response
from clusterctl.trainer.sampling.vllm_transfer import route, sender

__all__ = ["Engine", "sender", "unusable"]

RELEASE = "0.35."  # its interface for weights changes from one release to the next
CPU_CACHE_BYTES = 1 << 30  # VLLM_CPU_KVCACHE_SPACE overrides it
ON_CPUS = {"VLLM_TARGET_DEVICE": "cpu", "TORCHDYNAMO_DISABLE": "1"}  # a node need not have a compiler


def unusable(job: PpoJob) -> str | None:
    try:
        package = metadata.distribution("vllm")
    except metadata.PackageNotFoundError:
        return "vLLM is not installed in the runtime"
    if not package.version.startswith(RELEASE):
        return f"the runtime has vLLM {package.version}, and the trainer is written for {RELEASE}x"
    if job.placement.device == "cpu" and not Path(str(package.locate_file("vllm/_C.abi3.so"))).exists():
        return "the job runs on CPUs, and the runtime's vLLM has no CPU kernels"
    if job.placement.device == "cuda" and package.version.endswith("+cpu"):
        return "the job runs on GPUs, and the runtime's vLLM is built for CPUs"
    return None


def environment(job: PpoJob) -> dict[str, str]:
    """vLLM reads these when it is imported."""
    return {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL", "WARNING"),
        # The scheduler stays in this process: batches repeat from run to run, and IPC handles reach the
        # workers without VLLM_ALLOW_INSECURE_SERIALIZATION.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        **(ON_CPUS if job.placement.device == "cpu" else {}),
    }


def engine_arguments(spec: EngineSpec) -> dict[str, Any]:
    job, folder = spec.job, model_folder(spec.job.model.path)
    length = job.data.max_prompt_tokens + job.rollout.max_new_tokens
    context = getattr(AutoConfig.from_pretrained(folder).get_text_config(), "max_position_embeddings", length)
    arguments = {
        "model": str(folder),
        "dtype": spec.dtype,
        "seed": job.train.seed % 2**32,
        "max_model_len": min(length, context),
        "use_tqdm_on_load": False,
        "generation_config": "vllm",  # and not the model's own top-k, top-p and penalties
        "logprobs_mode": "processed_logprobs",  # after the temperature
        "enable_prefix_caching": True,
        "tensor_parallel_size": job.placement.tensor_parallel,
        "distributed_executor_backend": "mp" if job.placement.tensor_parallel > 1 else "uni",
        "worker_extension_cls": "clusterctl.trainer.sampling.vllm_worker.Extension",
        # Plain buckets need one too, for its start and finish.
        "weight_transfer_config": {"backend": "ipc" if route(job) == "ipc" else "nccl"},
    }
    if job.placement.device == "cpu":
        return {**arguments, "enforce_eager": True, "kv_cache_memory_bytes": CPU_CACHE_BYTES}
    return {
        **arguments,
        "enforce_eager": job.rollout.enforce_eager,
        "gpu_memory_utilization": job.rollout.gpu_memory_utilization,
        "enable_sleep_mode": spec.sleeps,
    }


class Engine:
    def __init__(self, spec: EngineSpec) -> None:
        os.environ.update(environment(spec.job))
        from vllm import LLM

        self.spec = spec
        self.asleep = self.loading = False
        if spec.job.placement.device == "cpu" and spec.job.placement.cpus:
            torch.set_num_threads(spec.job.placement.cpus)
        try:
            self.llm = LLM(**engine_arguments(spec))
        except ValueError as error:  # how it refuses a model, a layout or too little memory
            raise BadInput(
                f"vLLM cannot run {spec.job.model.path} as the job asks: {error}\n"
                "Check rollout.gpu_memory_utilization and placement.tensor_parallel, "
                'or set rollout.backend = "transformers"'
            ) from None

    def generate(self, requests: list[Request], temperature: float) -> list[Response]:
        from vllm import SamplingParams

        settings = [
            SamplingParams(
                temperature=temperature,
                seed=request.seed,
                max_tokens=self.spec.job.rollout.max_new_tokens,
                stop_token_ids=self.spec.stop_tokens,
                ignore_eos=True,  # the stop tokens alone end a response
                logprobs=0,  # of the sampled token only
                flat_logprobs=True,
                detokenize=False,
            )
            for request in requests
        ]
        prompts = [{"prompt_token_ids": request.prompt} for request in requests]
        outputs = [result.outputs[0] for result in self.llm.generate(prompts, settings, use_tqdm=False)]
        return [
            Response(list(output.token_ids), list(output.logprobs.logprobs), output.finish_reason == "stop")
            for output in outputs
        ]

    def sleep(self) -> None:
        # Level 2 drops the weights too, since new ones come before the next use. There is no connector to
        # reset; saying so makes vLLM first finish the batch that it scheduled ahead.
        self.llm.sleep(level=2, reset_connector=False)
        self.asleep = True

    def begin_update(self) -> None:
        if self.asleep:
            self.llm.wake_up(["weights"])  # the cache waits until the learners' buffers are gone

    def load_weights(self, bucket: bytes) -> None:
        if not self.loading:
            self.llm.start_weight_update()
            self.loading = True
        self.llm.collective_rpc("load_bucket", args=(bucket,))

    def end_update(self) -> None:
        if self.loading:
            self.llm.finish_weight_update()
        if self.asleep:
            self.llm.wake_up()
        self.asleep = self.loading = False
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which was computed with the old weights")

    # The rest serves `vllm_transfer`.

    def ipc_problems(self, handles: dict[str, tuple]) -> list[str | None]:
        return self.llm.collective_rpc("ipc_problem", args=(handles,))

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        if "rank_offset" in init_info:  # all engines join one NCCL group, and each counts its workers from 0
            before = self.spec.index * self.spec.job.placement.tensor_parallel
            init_info = {**init_info, "rank_offset": init_info["rank_offset"] + before}
        self.llm.init_weight_transfer_engine({"init_info": init_info})

    def start_weight_update(self) -> None:
        self.llm.start_weight_update()

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.llm.update_weights({"update_info": update_info})

    def finish_weight_update(self, weight_version: str | None) -> None:
        self.llm.finish_weight_update(weight_version)
