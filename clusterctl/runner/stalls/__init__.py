"""Detects a run that makes no progress, and reports where its processes wait. Runs in the runner."""
