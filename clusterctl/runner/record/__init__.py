"""The runner's writing to the run folder, on the head: the state, the attempts, the log and the trackers."""
