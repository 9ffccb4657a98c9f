"""Start Ray on a few machines over SSH, and train language models on it by PPO."""

__version__ = "0.2.0"
