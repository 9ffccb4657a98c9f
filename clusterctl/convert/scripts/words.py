"""The released names for expanding a shell word."""

from clusterctl.convert.scripts.bash.expansion import Expander
from clusterctl.convert.scripts.bash.scope import MAX_LENGTH, Variables
from clusterctl.convert.scripts.syntax import Malformed, piece_end

__all__ = ["MAX_LENGTH", "Expander", "Malformed", "Variables", "piece_end"]
