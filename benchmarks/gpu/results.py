"""Both trainers' metrics become the same figures, and those become the speed-up."""

from dataclasses import dataclass
from statistics import fmean, geometric_mean

from clusterctl.common.config.memory_choices import GIB
from clusterctl.common.runfolder.records import Metrics

OURS, VERL = TRAINERS = "clusterctl", "verl"
PHASES = {  # the metrics that add up to each: ours, then verl's
    "sync": ("time/sync",),
    "generate": ("time/generate",),
    "forward": (
        "time/forward",
        *(f"verl/timing_s/{name}" for name in ("old_log_prob", "ref", "values", "adv")),
    ),
    "update": ("time/update", "time/train", "verl/timing_s/update_critic"),
}
COLUMNS = ("first", "steps", "length", *PHASES, "other", "step", "peak GiB", "tokens/s")
HEADING = f"{'':<22}" + "".join(f"{name:>9}" for name in COLUMNS)


def cycle(lag: int) -> int:
    """One step may do the sampling of so many, so only whole cycles are measured. The first warms up."""
    return 1 + lag


@dataclass(frozen=True)
class Run:
    case: str
    lag: int
    trainer: str

    def __str__(self) -> str:
        return f"{self.case:<5}lag {self.lag} {self.trainer:<11}"


@dataclass(frozen=True)
class Result:
    steps: list[Metrics]  # those that count
    sequences: int  # in each
    first_step: float  # seconds from `submit` to its end
    peak: int  # bytes

    def mean(self, *names: str) -> float:
        return fmean(sum(step.get(name, 0) for name in names) for step in self.steps)

    @property
    def speed(self) -> float:
        """Trained response tokens a second."""
        return self.sequences * self.mean("response/length") / self.mean("time/step")

    def __str__(self) -> str:
        phases = [self.mean(*names) for names in PHASES.values()]
        whole = self.mean("time/step")
        seconds = "".join(f"{one:>9.2f}" for one in (*phases, max(0, whole - sum(phases)), whole))
        return (
            f"{self.first_step:>9.1f}{len(self.steps):>9}{self.mean('response/length'):>9.0f}{seconds}"
            f"{self.peak / GIB:>9.1f}{self.speed:>9.0f}"
        )


def speed_ups(speeds: dict[Run, float]) -> list[str]:
    """The last lines. A ratio is to verl's fastest run with no more lag, and needs one with as much."""
    lines = []
    ratios = []
    for run, speed in speeds.items():
        peers = [speeds.get(Run(run.case, lag, VERL), 0) for lag in range(run.lag + 1)]
        if run.trainer == VERL or not (peers[0] or peers[-1]):
            continue
        ratios += [speed / max(peers)] if peers[-1] else []
        said = [f"{ratios[-1]:.2f} times verl"] if peers[-1] else []
        said += [f"{speed / peers[0]:.2f} times verl with no lag"] if run.lag and peers[0] else []
        lines.append(f"{run.case} at lag {run.lag}: {', '.join(said)}")
    return lines + ([f"speed-up {geometric_mean(ratios):.2f}"] if ratios else [])
