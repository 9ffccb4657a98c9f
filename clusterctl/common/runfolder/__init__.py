"""The file names and records of a run folder, for both the laptop and the nodes. Standard library only."""
