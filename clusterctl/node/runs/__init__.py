"""The runs on a node's disk: their state, histories, backups and working copies, and freeing their space.

This code runs on the nodes and uses only the standard library. The laptop and the runner call it there.
"""
