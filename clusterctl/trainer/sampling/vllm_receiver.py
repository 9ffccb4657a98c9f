"""The part of the vLLM sampling engine that loads new weights during a weight sync."""

from collections.abc import Iterator

import safetensors
from torch import Tensor

from clusterctl.common.data.hub import model_folder
from clusterctl.trainer.sampling import WeightForm
from clusterctl.trainer.sampling.patch_receiver import PatchReceiver
from clusterctl.trainer.sampling.vllm_adapter import LoraAdapter
from clusterctl.trainer.sampling.vllm_rpc import WorkerExtension, call_workers
from clusterctl.trainer.sampling.vllm_transfer import TransferReceiver


class WeightReceiver(TransferReceiver, PatchReceiver):
    """The base class of `VllmEngine` that loads new weights, by whichever route they arrive."""

    adapter: LoraAdapter | None
    asleep: bool

    def prepare_for_weights(self) -> None:
        """Makes vLLM's workers record a checksum of every tensor that they load from now on."""
        self.loading = False
        call_workers(self.llm, WorkerExtension.checksum_loaded_weights)

    def form(self) -> WeightForm:
        return "adapter" if self.adapter else "checkpoint"

    def begin_update(self) -> None:
        if self.asleep:
            self.llm.wake_up(["weights"])  # the cache waits until the learners' buffers are gone

    def load_weights(self, bucket: bytes) -> None:
        if self.adapter:
            self.adapter.receive(bucket)
            return
        self._start_loading()
        call_workers(self.llm, WorkerExtension.load_bucket, bucket)

    def starting_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the named tensors in the model's safetensors files, to fill the node's first host copy.

        The tensors in vLLM's memory cannot be used, since vLLM has fused and split them.
        """
        for file in sorted(model_folder(self.spec.job.model.path).glob("model*.safetensors")):
            with safetensors.safe_open(file, "pt") as tensors:
                for name in tensors.offset_keys():
                    yield name, tensors.get_tensor(name)

    def load_host_copy(self) -> None:
        self._start_loading()
        call_workers(self.llm, WorkerExtension.load_host_copy, self.host_copy.address)

    def _start_loading(self) -> None:
        """Tells vLLM that a weight update begins, unless it has already been told in this sync."""
        if not self.loading:
            self.llm.start_weight_update()
            self.loading = True

    def end_update(self) -> None:
        """Ends a weight sync: wakes vLLM fully, installs any new adapter, and clears the prefix cache."""
        if self.loading:
            self.llm.finish_weight_update()
            if self.spec.job.placement.device == "cpu":
                call_workers(self.llm, WorkerExtension.repack_experts)
        if self.asleep:
            self.llm.wake_up()
        self.asleep = False
        self.loading = False

        if self.adapter:
            self.adapter.install(self.llm)
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which was computed with the old weights")

    def checksums(self) -> list[dict[str, int]]:
        if self.adapter:
            return [self.adapter.checksums]
        return call_workers(self.llm, WorkerExtension.take_checksums)
