"""The Ray actors that hold the models, and where they run."""
