"""One module per trainer: a job becomes a command and a resource demand. No I/O."""
