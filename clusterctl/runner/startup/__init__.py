"""Hooks that run at the start of each Python process of a job, on any node.

This folder is on the job's PYTHONPATH, so that Python imports its sitecustomize.py.
"""
