"""The run folder's file names and records. Standard library only."""
