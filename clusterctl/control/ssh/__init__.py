"""Reaches nodes over SSH: logins, calls to the agent, fan-out, file transfer and Ray's REST API."""
