"""What the log and the metrics of a row of `make gpu-check` must show."""

import re

from tests.gpu_check.gpu_rows import DEFAULTS, EVERYWHERE, HOSTS, PATCHES, SPLIT, STEPS, Failed

MAX_GAP = 0.1  # between the sampler's log-probs and the trainer's; bf16 rounding stays well below
MIN_KL = 0.02  # a policy that has moved this far would show a larger gap, had the sync done nothing
SHORT = 64  # tokens; sequences up to this stay within one block of an attention kernel


def judge(check, metrics, log, device):
    """What was seen, or `Failed`."""
    if [line["step"] for line in metrics] != list(range(1, STEPS + 1)):
        raise Failed("steps are missing or doubled")
    gap, kl = max(line.get("rollout/gap", 0) for line in metrics), metrics[-1]["kl"]
    route = check.route and (check.route if device == "cuda" or check.route == PATCHES else "plain")
    sleeps = device == "cuda" and route and SPLIT not in check.settings
    freed = min(map(float, re.findall(r"Sleep mode freed ([\d.]+) GiB", log)), default=0)
    hosts = len(set(re.findall(r"note: \w+ \d+ is on (\S+)", log)))
    turned_off = re.findall(r"fast path off: (.*); the run takes", log)
    wanted = [*check.logs, *(f"fast path on: {name}" for name in (*EVERYWHERE, *check.fast_paths))]
    lacking = [text for text in wanted if text not in log and device == "cuda"]
    longest = max(line["response/longest"] for line in metrics)
    on_defaults = check.job == DEFAULTS  # whose rate moves the policy too little to test a sync
    for wrong, problem in [
        (turned_off, f"a fast path is off: {'; '.join(dict.fromkeys(turned_off))}"),
        (lacking, f"the log lacks: {'; '.join(lacking)}"),
        (on_defaults and longest <= SHORT, f"no response is longer than {SHORT} tokens"),
        (not any(line["policy/grad_norm"] for line in metrics), "no step had a gradient"),
        (gap > MAX_GAP, f"the sampler's log-probs are {gap:.3f} from the trainer's"),
        (
            kl < MIN_KL and not on_defaults,
            f"the policy hardly moved (KL {kl:.4f}), so the syncs prove nothing; raise train.lr",
        ),
        (route and f"weight transfer: {route}" not in log, f"the weights did not go by {route}"),
        ("gets a full weight sync" in log, "a patch was refused"),
        (sleeps and not freed, "sleep freed no memory"),
        (check.resumes and "resumed from the checkpoint of step 2" not in log, "it did not resume"),
        (check.group == HOSTS and hosts != check.gpus, f"it ran on {hosts} of {check.gpus} hosts"),
    ]:
        if wrong:
            raise Failed(problem)
    seen = [
        f"gap {gap:.4f}",
        f"KL {kl:.3f}",
        route and f"by {route}",
        sleeps and f"sleep frees {freed:g} GiB",
        hosts > 1 and f"on {hosts} hosts",
    ]
    return ", ".join(filter(None, seen))
