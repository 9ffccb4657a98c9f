"""Start Ray on a few machines over SSH, and train language models on it by PPO."""

import sys

from clusterctl.released import Finder

__version__ = "0.1.0"

sys.meta_path.insert(0, Finder())
