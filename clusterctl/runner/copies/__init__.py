"""Copies a run's files between nodes: backups of checkpoints, and the workers' working copies."""
