"""Runs on a node: builds Python environments, and finds models in the Hugging Face and ModelScope caches."""
