"""Works with submitted runs from the user's machine: their status, logs, metrics, files and backups.

This code runs only on the user's machine. It reaches the run folders on the head through a `Store`.
"""
