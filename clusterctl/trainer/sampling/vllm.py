"""The sampling back end that uses vLLM.

`vllm_transfer` sends weights to the engine. `vllm_rpc` and `vllm_worker` run in vLLM's worker processes.
"""

import os
import socket
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from clusterctl.common.config.memory_choices import GIB, engine_share
from clusterctl.common.config.train_job import SamplingJob
from clusterctl.common.data import lora_merge
from clusterctl.common.data.hub import model_folder
from clusterctl.common.runfolder.records import note, warn
from clusterctl.errors import BadInput
from clusterctl.trainer import private
from clusterctl.trainer.model import loading, lora
from clusterctl.trainer.sampling import (
    EngineSpec,
    PollResult,
    Request,
    Response,
    Sampler,
    vllm_adapter,
    vllm_limits,
)
from clusterctl.trainer.sampling.responses import ResponseBuilder
from clusterctl.trainer.sampling.stop_strings import stop_strings_of
from clusterctl.trainer.sampling.vllm_adapter import LoraAdapter
from clusterctl.trainer.sampling.vllm_receiver import WeightReceiver
from clusterctl.trainer.sampling.vllm_requests import RunningRequests
from clusterctl.trainer.sampling.vllm_rpc import PRIVATE_PARTS, WorkerExtension, call_workers
from clusterctl.trainer.sampling.vllm_transfer import route, sender

__all__ = ["ENGINE", "sender", "why_unusable"]

RELEASE = "0.35."  # vLLM's interface for weights changes from one release to the next
USUAL_ROUNDS = 32  # decoding rounds in one poll, if the driver gives no number
SHARE_IS_TAKEN = "Free memory on device"  # begins vLLM's error when its share of the GPU is not free
CPU_CACHE_BYTES = 1 << 30  # VLLM_CPU_KVCACHE_SPACE overrides it
ON_CPUS = {"VLLM_TARGET_DEVICE": "cpu", "TORCHDYNAMO_DISABLE": "1"}  # a node need not have a compiler


def why_unusable(job: SamplingJob) -> str | None:
    """Returns why the installed vLLM cannot run this job, or None if it can."""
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


def environment(job: SamplingJob) -> dict[str, str]:
    """Returns the environment variables to set before vLLM is imported."""
    return {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL", "WARNING"),
        # The scheduler stays in this process: batches repeat from run to run, and IPC handles reach the
        # workers without VLLM_ALLOW_INSECURE_SERIALIZATION.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        # FlashInfer's sampler is for top-k and top-p, and takes a CUDA toolkit to compile.
        "VLLM_USE_FLASHINFER_SAMPLER": os.environ.get("VLLM_USE_FLASHINFER_SAMPLER", "0"),
        **(ON_CPUS if job.placement.device == "cpu" else {}),
    }


def cache_folder(spec: EngineSpec) -> Path:
    """Returns the folder for this engine's cache of compiled graphs.

    Each engine gets its own folder. Otherwise engines that start together on a node would race to write it.
    """
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "vllm").expanduser()
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or str(spec.index)
    root = Path(os.environ.get("VLLM_CACHE_ROOT", default))
    name = f"engine-{socket.gethostname()}-{gpus}"
    return root if root.name == name else root / name


def engine_arguments(spec: EngineSpec) -> dict[str, Any]:
    """Returns the basic keyword arguments of `vllm.LLM` for an engine, without LoRA, NF4 or batch limits."""
    job = spec.job
    folder = model_folder(spec.job.model.path)
    config = loading.config_of(job.model.path)
    context = getattr(config.get_text_config(), "max_position_embeddings", job.length)
    arguments = {
        "model": str(folder),
        "dtype": spec.dtype,
        "seed": job.train.seed % 2**32,
        "max_model_len": min(job.length, context),
        "language_model_only": loading.is_multimodal(config),
        "use_tqdm_on_load": False,
        "generation_config": "vllm",  # and not the model's own top-k, top-p and penalties
        "logprobs_mode": "processed_logprobs",  # after the temperature
        "enable_prefix_caching": True,
        "tensor_parallel_size": job.placement.tensor_parallel,
        "distributed_executor_backend": "mp" if job.placement.tensor_parallel > 1 else "uni",
        "worker_extension_cls": vllm_adapter.WORKER,
        # Weights sent through Ray need a transfer back end too, for the calls that start and finish a sync.
        "weight_transfer_config": {"backend": "ipc" if route(job) == "ipc" else "nccl"},
    }
    if job.placement.device == "cpu":
        return {**arguments, "enforce_eager": True, "kv_cache_memory_bytes": CPU_CACHE_BYTES}
    return {
        **arguments,
        "enforce_eager": job.rollout.enforce_eager,
        "gpu_memory_utilization": job.rollout.gpu_memory_utilization or _free_share(spec),
        "enable_sleep_mode": spec.sleeps,
    }


def _free_share(spec: EngineSpec) -> float:
    """Returns vLLM's `gpu_memory_utilization`, chosen from the GPU memory that is free right now.

    On a shared GPU the learner has already loaded its models, so their memory is accounted for.
    """
    free, total = torch.cuda.mem_get_info()
    share = engine_share(free, total, spec.backoff)
    if spec.index == 0:
        note(f"rollout.gpu_memory_utilization = {share:g}, for {free / GIB:.1f} GiB of free memory")
    return share


class VllmEngine(WeightReceiver):
    """A sampling engine that runs vLLM in this process. `Sampler` describes its public methods."""

    def __init__(self, spec: EngineSpec) -> None:
        self.preload(spec)
        from vllm import LLM

        spec = spec.with_dtype()
        self.spec = spec
        self.stop_strings = stop_strings_of(spec.job)
        self.asleep = False
        if spec.job.placement.device == "cpu" and spec.job.placement.cpus:
            torch.set_num_threads(spec.job.placement.cpus)

        self.adapter: LoraAdapter | None = None  # the adapter in training, which the learners send
        self.merge: lora_merge.LoraMerge | None = None  # an earlier LoRA run's model, run as base and adapter
        try:
            arguments = self._with_nf4(self._with_lora(engine_arguments(spec)))
            self.llm = LLM(**vllm_limits.with_limits(spec.job, arguments, is_nf4=self.quantizes_base))
        except ValueError as error:  # how vLLM refuses a model, a layout or too little memory
            if SHARE_IS_TAKEN in str(error) and not spec.job.rollout.gpu_memory_utilization:
                raise torch.OutOfMemoryError(str(error)) from None  # we chose the share, so the run backs off
            raise BadInput(
                f"vLLM cannot run {spec.job.model.path} as the job asks: {error}\n"
                "Check rollout.gpu_memory_utilization, rollout.vllm and placement.tensor_parallel, "
                'or set rollout.backend = "transformers"'
            ) from None
        note(f"sampler {spec.index}: {vllm_limits.describe(self.llm.llm_engine.vllm_config)}")

        self.running = RunningRequests(self.llm)
        self.prepare_for_weights()
        self.stored_adapter = None
        if self.merge:
            self.stored_adapter = vllm_adapter.load(self.llm, self.merge.adapter, 1)

    def preload(self, spec: EngineSpec) -> None:
        """Sets vLLM's environment variables, imports vLLM, and checks that the internals we use exist."""
        os.environ.update(environment(spec.job), VLLM_CACHE_ROOT=str(cache_folder(spec)))
        private.require("vllm", "LLM")
        for path in PRIVATE_PARTS:  # checked here, since vLLM hides why a worker failed to start
            private.require("vllm", path)

    def _with_lora(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Returns vLLM's arguments with the LoRA settings added, and sets `self.adapter` or `self.merge`.

        vLLM applies the adapter separately from the base weights where it can. Otherwise it samples from
        merged weights in fp32, because merging into bf16 would round the adapter's small changes away.
        """
        from vllm import EngineArgs

        job = self.spec.job
        merge = lora.find_merge_to_undo(self.spec.job, self.spec.dtype)
        uses_lora = job.train.lora_rank or merge
        if not uses_lora or not vllm_adapter.has_kernels(job, self.spec.dtype):
            return arguments

        config = EngineArgs(**arguments).create_model_config()
        on_cpus = job.placement.device == "cpu"
        if merge and vllm_adapter.can_unmerge(job.model.path, merge, config, on_cpus):
            self.merge = merge
            limits = vllm_adapter.engine_arguments(merge.config["r"], merge.layers.values())
            return arguments | limits | {"load_format": vllm_adapter.LOAD_BASE}

        is_ordinary_adapter = not merge and not job.train._lora_on_experts
        if is_ordinary_adapter and vllm_adapter.can_apply(config, job.train.lora_rank, on_cpus):
            self.adapter = LoraAdapter(job)
            if lora_merge.find(model_folder(job.model.path)):  # no sync will bring the learners' base
                arguments = arguments | {"load_format": vllm_adapter.LOAD_ROUNDED}
            return arguments | self.adapter.engine_arguments()

        if self.spec.index == 0:
            warn(vllm_adapter.IN_FP32)
        return arguments | {"dtype": "float32"}

    def _with_nf4(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Returns vLLM's arguments with the NF4 loader added, if the engine must quantize the base itself."""
        job = self.spec.job
        # Without a separate adapter, each sync brings merged weights, which include the learners' base.
        base_is_sent = job.train.lora_rank and not self.adapter
        if job.model.quantization and base_is_sent and self.spec.index == 0:
            warn(vllm_adapter.NF4_UNPACKED)

        self.quantizes_base = job.model.quantization is not None and not base_is_sent
        if self.quantizes_base:
            return arguments | {"load_format": vllm_adapter.LOAD_NF4}
        return arguments

    def base_checksums(self) -> list[dict[str, int]]:
        return call_workers(self.llm, WorkerExtension.base_checksums) if self.quantizes_base else []

    def capacity(self) -> int:
        return self.llm.llm_engine.vllm_config.scheduler_config.max_num_seqs

    def poll(self, added: dict[int, Request], rounds: int | None) -> PollResult:
        start = time.perf_counter()
        rollout = self.spec.job.rollout
        adapter = self.adapter.request if self.adapter else self.stored_adapter
        for key, request in added.items():
            row = ResponseBuilder(request, rollout.longest_response, self.spec.stop_tokens, self.stop_strings)
            self.running.add(key, row, row.temperature(rollout.temperature), adapter)
        return self.running.decode(rounds or USUAL_ROUNDS, start)

    def abort(self) -> dict[int, Response]:
        return self.running.abort()

    def sleep(self) -> None:
        """Frees the engine's GPU memory for the learners, by putting vLLM to sleep."""
        # Level 2 drops the weights too, since new ones come before the next use. Under an adapter none come,
        # and level 1 keeps them on the host. There is no connector to reset; saying so makes vLLM first
        # finish the batch that it scheduled ahead.
        self.llm.sleep(level=1 if self.adapter else 2, reset_connector=False)
        self.asleep = True


ENGINE: type[Sampler] = VllmEngine
