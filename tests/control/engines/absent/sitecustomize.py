"""Has `nccl.py` imported in place of vLLM's NCCL communicator, in the trainer and in vLLM's workers."""

import sys
from importlib.util import spec_from_file_location
from pathlib import Path


class Finder:
    @staticmethod
    def find_spec(name, *_):
        if name == "vllm.distributed.device_communicators.pynccl":
            return spec_from_file_location(name, Path(__file__).with_name("nccl.py"))
        return None


sys.meta_path.insert(0, Finder)
