"""A model in one process: loading, the forward pass, LoRA, ZeRO and the export of weights."""
