"""Finds a step whose evaluation was abandoned by a stop, so that a resume can run that evaluation."""

import json
from pathlib import Path

from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.records import Metrics

MARK = "evaluation_pending"  # a key on the step's line of metrics, until the complete line replaces it


def reopen(folder: Path) -> Metrics | None:
    """Returns the last step's metrics if its evaluation is pending, and removes that evaluation's samples."""
    lines = (folder / protocol.METRICS).read_bytes().splitlines()
    metrics: Metrics = json.loads(lines[-1]) if lines else {}
    if not metrics.pop(MARK, None):
        return None
    with (folder / protocol.SAMPLES).open("rb+") as samples:
        size = 0
        for line in samples:
            sample = json.loads(line)
            if sample["step"] == metrics["step"] and sample["split"] == "eval":
                break
            size += len(line)
        samples.truncate(size)
    return metrics
