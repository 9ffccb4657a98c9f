"""The part of `VllmEngine` that takes in new weights."""

from clusterctl.trainer.sampling import WeightForm
from clusterctl.trainer.sampling.vllm_adapter import LoraAdapter
from clusterctl.trainer.sampling.vllm_rpc import WorkerExtension, call_workers
from clusterctl.trainer.sampling.vllm_transfer import TransferReceiver


class WeightReceiver(TransferReceiver):
    adapter: LoraAdapter | None
    asleep: bool

    def prepare_for_weights(self) -> None:
        self.loading = False
        call_workers(self.llm, WorkerExtension.sum_what_is_loaded)

    def form(self) -> WeightForm:
        return "adapter" if self.adapter else "checkpoint"

    def begin_update(self) -> None:
        if self.asleep:
            self.llm.wake_up(["weights"])  # the cache waits until the learners' buffers are gone

    def load_weights(self, bucket: bytes) -> None:
        if self.adapter:
            self.adapter.receive(bucket)
            return
        if not self.loading:
            self.llm.start_weight_update()
            self.loading = True
        call_workers(self.llm, WorkerExtension.load_bucket, bucket)

    def end_update(self) -> None:
        if self.loading:
            self.llm.finish_weight_update()
            if self.spec.job.placement.device == "cpu":
                call_workers(self.llm, WorkerExtension.repack_experts)
        if self.asleep:
            self.llm.wake_up()
        self.asleep = self.loading = False
        if self.adapter:
            self.adapter.install(self.llm)
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which was computed with the old weights")

    def checksums(self) -> list[dict[str, int]]:
        if self.adapter:
            return [self.adapter.checksums]
        return call_workers(self.llm, WorkerExtension.take_checksums)
