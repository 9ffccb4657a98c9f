"""Writes the run folder: the state, the attempts, the log and the trackers' files."""
