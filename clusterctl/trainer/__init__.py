"""Runs in the runtime: the built-in PPO, on Ray, DeepSpeed and vLLM."""
