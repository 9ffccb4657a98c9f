"""Reads data files, builds prompts and finds models on hubs. Runs both on the laptop and on the nodes."""
