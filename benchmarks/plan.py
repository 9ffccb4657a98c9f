"""How long `clusterctl plan --offline` takes, from the start of the process.

See docs/guides/plan-a-job.md.
"""

import statistics
import tempfile
import time
from pathlib import Path

from clusterctl.common.config.load import read_toml
from tests.control.engines.kit import box_script, inventory, model_folder, run
from tests.lab import REPO
from tests.lab.lab import merged

RUNS = 5


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = model_folder(folder, "7B")
        (folder / "run.sh").write_text(box_script(8, 8, 16, model))
        job = merged(read_toml(REPO / "examples/simplerl-7b.toml"), {"model": {"path": model}})
        chosen = merged(job, {"placement": None, "train": {"batch": 2048}})
        large = merged(job, {"train": {"batch": 2048}, "placement": {"learners": 256, "engines": 512}})
        cases = [
            (f"{name}, layout chosen", chosen | {"engine": name}, 64, 0)
            for name in ("builtin", "openrlhf", "verl")
        ]
        cases += [
            ("builtin, refused with advice", large, 64, 2),
            ("simpleRL-reason's script, refused", {}, 1, 2),
        ]
        for title, document, nodes, code in cases:
            file = "job.toml" if document else "run.sh"
            times = []
            run(folder, "--version", job=document, inventory=inventory(*[8] * nodes))
            for _ in range(RUNS):
                began = time.perf_counter()
                run(folder, "plan", file, "--offline", code=code)
                times.append(time.perf_counter() - began)
            print(f"{statistics.median(times):.2f} s  {nodes} x 8 GPUs, {title}")


if __name__ == "__main__":
    main()
