"""Loads and checks a job, gathers the files that are shipped with it, and prepares a resume or a repeat.

This package runs on the laptop.
"""
