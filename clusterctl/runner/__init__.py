"""Supervises a job of any engine on the cluster: it owns the run folder, starts the engine and retries."""
