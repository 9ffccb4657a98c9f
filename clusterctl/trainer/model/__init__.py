"""The language model in one process: loading it, its forward pass, LoRA, ZeRO, and exporting weights."""
