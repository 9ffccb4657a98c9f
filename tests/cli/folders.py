"""Run folders placed on the head, as a trainer would have left them."""

import json

HOSTILE = (
    "</div></td><script>document.title = 'run'</script><img src=x> [bold]\x1b]0;run\x07\x1b[2J \ud800 结束"
)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def ppo_metrics(steps, gain):
    for step in range(1, steps + 1):
        row = {"step": step, "steps": steps, "reward/mean": gain * step / steps, "kl": step / 100}
        row |= {"response/length": 100 + step, "time/step": 5, "time/generate": 3, "time/update": 2}
        yield (
            row
            | ({"initial/reward": 0.05} if step == 1 else {})
            | ({} if step % 5 else {"eval/reward": gain})
        )


def place(lab, run_id, job=None, metrics="", samples="", started=1e9):
    name = run_id.partition("-")[0]
    state = {"format": 1, "name": name, "status": "SUCCEEDED", "message": "", "cluster": "lab"}
    state |= {"started": started, "ended": started + 90, "submission": run_id}
    stored = {"format": 1, "id": run_id, "job": {"name": name} | (job or {}), "versions": {"ray": "2.61.0"}}
    contents = {"state.json": json.dumps(state), "job.json": json.dumps(stored)}
    for file, text in (contents | {"metrics.jsonl": metrics, "samples.jsonl": samples}).items():
        lab["n1"].write(lab.run_dir(run_id).relative_to(lab["n1"].home) / file, text)
