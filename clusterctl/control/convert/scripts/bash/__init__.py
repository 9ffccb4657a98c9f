"""Simulates the parts of bash that launch scripts use. It never runs a program.

`shell.Shell` is built from these modules.
"""
