"""Starts, wraps and inspects the processes of a job. It runs on the nodes where the job runs."""
