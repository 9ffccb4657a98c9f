"""A job's `pip` packages, as Ray's runtime environment takes them."""

from typing import Any

from clusterctl.config.job import Job


def runtime_env(job: Job) -> dict[str, Any]:
    return {"pip": job.pip} if job.pip else {}
