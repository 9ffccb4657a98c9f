"""Estimates a job's memory and disk use from the model's config. Runs on the laptop, for the planner.

`estimate` is the entry point. docs/guides/plan-a-job.md gives the formulas.
"""
