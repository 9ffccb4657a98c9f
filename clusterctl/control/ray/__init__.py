"""Talks to a running Ray cluster from the laptop: its REST API, its dashboard and a job's package."""
