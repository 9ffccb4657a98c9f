"""Methods that vLLM adds to each of its workers, for `LLM.collective_rpc` to call by name."""

from typing import Any

import safetensors.torch
import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer.packed_tensor import local_rebuild_args

from clusterctl.trainer.sampling.vllm_transfer import PROBE, gpu_uuid


class Extension:
    def load_bucket(self: Any, bucket: bytes) -> None:
        """The model's own loaders fuse the tensors and keep this worker's part of each."""
        with set_current_vllm_config(self.vllm_config), torch.no_grad():
            self.get_model().load_weights(safetensors.torch.load(bucket).items())

    def ipc_problem(self: Any, handles: dict[str, tuple]) -> str | None:
        """Why this worker cannot read its learner's memory. An exception would upset the other workers."""
        try:
            arguments = local_rebuild_args(handles, gpu_uuid(), self.device.index)
            return None if rebuild_cuda_tensor(*arguments).tolist() == PROBE else "it reads the wrong bytes"
        except Exception as error:
            return str(error).partition("\n")[0] or repr(error)
