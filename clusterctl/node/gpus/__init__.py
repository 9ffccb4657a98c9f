"""Detects a node's GPUs, reads their health and use, and holds the leases by which accounts share them.

This code runs on each node, and uses only the standard library.
"""
