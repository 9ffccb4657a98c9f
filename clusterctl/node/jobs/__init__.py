"""Starts, wraps and inspects the processes of a job on a node."""
