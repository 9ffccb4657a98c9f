"""Runs in the runtime, for every engine: owns the run folder, starts the engine, retries."""
