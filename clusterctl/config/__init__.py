"""TOML files become validated models."""
