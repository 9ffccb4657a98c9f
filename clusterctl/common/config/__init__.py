"""Reads inventories, jobs and playbooks from TOML into validated models."""
