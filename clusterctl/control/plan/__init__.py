"""Planning: decides whether a job fits a cluster, and where its roles go, before any GPU is taken.

This package runs on the laptop, for `plan` and as a step of every `submit`.
"""
