"""The built-in trainer, on Ray, DeepSpeed and vLLM. It runs on the cluster.

Imports point down this list: loop and evaluation, tasks, objectives, rollout, workers, sampling, model.
"""
