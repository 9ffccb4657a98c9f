"""A submitted run, from the control side: its state, files, logs and metrics."""
