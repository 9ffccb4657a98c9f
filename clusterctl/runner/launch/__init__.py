"""Starts a job's command on the head or on other nodes, and ends its processes afterwards.

This code runs on the head, apart from `CommandActor`, which runs on the command's nodes.
"""
