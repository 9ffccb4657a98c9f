"""Data files, prompts and hubs, for the planner and for every trainer."""
