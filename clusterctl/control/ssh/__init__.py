"""Reaches nodes from the laptop over SSH: logins, calls to the agent, file transfer and HTTP requests."""
