"""`make bench-trl`: GRPO and SFT by the built-in trainer, beside TRL."""
