"""Runs other projects' programs inside the runtime: OpenRLHF, verl and vLLM's server.

For the two trainers, it converts the job's data, and records their metrics and the trained model in the run
folder.
"""
