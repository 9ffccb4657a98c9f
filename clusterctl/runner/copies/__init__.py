"""Copies a run's files between nodes: backups of checkpoints, and the workers' working copies.

This code runs on the head, apart from run_models.py, which runs on the node that needs a model.
"""
