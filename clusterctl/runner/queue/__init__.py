"""The job queue, which runs in each runner on the head. It decides when a run starts, and on which nodes."""
