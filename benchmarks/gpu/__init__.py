"""`make bench-gpu`: the built-in trainer and verl, from one job file, on this machine."""
