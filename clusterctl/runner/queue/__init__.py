"""The job queue: decides when a run may start, and on which nodes."""
