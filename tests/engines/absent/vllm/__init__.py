"""Stands in for vLLM: each response is "yes yes a" and the end, in the words of tests/trainer/tiny.py."""

import sys
import uuid
from types import SimpleNamespace

__version__ = "0.29.0"
sys.modules["vllm.inputs"] = SimpleNamespace(TokensPrompt=dict)
sys.modules["vllm.utils"] = SimpleNamespace(random_uuid=lambda: uuid.uuid4().hex)
SamplingParams = AsyncEngineArgs = SimpleNamespace


class AsyncLLMEngine:
    output_processor = SimpleNamespace(get_num_unfinished_requests=lambda: 0)

    @classmethod
    def from_engine_args(cls, _):
        return cls()

    async def generate(self, *_, **__):
        yield SimpleNamespace(
            outputs=[SimpleNamespace(token_ids=[2, 2, 3, 0], finish_reason="stop", logprobs=None)]
        )

    async def _nothing(self, *_, **__):
        pass

    is_sleeping = sleep = wake_up = collective_rpc = reset_prefix_cache = _nothing
