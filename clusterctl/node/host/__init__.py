"""Runs on a node, and wraps its operating system.

It covers processes, limits, the network, commands, containers and the runtime's Python.
"""
