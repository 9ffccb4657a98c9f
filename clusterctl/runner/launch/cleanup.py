"""`python -m clusterctl.runner.launch.cleanup SUBMISSION`: ends a run's processes on every node.

Ray ends a job's workers, but neither its detached actors nor a daemon that a worker has started.
"""

import contextlib
import os
import sys
import threading

SECONDS = 120  # Ray gives up on a silent node sooner, and its supervisor then ends its processes


def command(submission: str) -> list[str]:
    """Returns the command line that runs this module for a submission."""
    return [sys.executable, "-m", __name__, submission]


def clean_up(submission: str) -> None:
    """Removes a run's detached actors and groups, and kills its processes on the other nodes.

    Each problem is printed as a line.
    """
    import ray

    from clusterctl.node.host import procs
    from clusterctl.runner import nodes

    nodes.connect()
    try:
        _release(submission)
    except (ImportError, AttributeError, TypeError) as error:  # it uses private parts of Ray
        print(f"cannot find the job's detached actors with this Ray ({error})", flush=True)

    calls = []
    for node_id, name in nodes.others().items():
        calls.append((name, nodes.start(node_id, procs.end, submission, [None], 0, procs.RUN_MARK)))
    for name, call in calls:
        try:
            ray.get(call)
        except ray.exceptions.RayError as error:
            print(f"{name}: {nodes.cause(error)}", flush=True)


def _release(submission: str) -> None:
    """Removes the run's detached actors, which Ray might restart, and its detached placement groups."""
    import ray
    from ray.util.placement_group import PlacementGroup

    drivers = ray._private.worker.global_worker.gcs_client.get_all_job_info(job_or_submission_id=submission)
    ours = tuple(job.hex() for job in drivers)  # the ID of an actor or a group ends with its job's

    for named in ray.util.list_named_actors(all_namespaces=True):
        with contextlib.suppress(ValueError):  # it has just ended
            actor = ray.get_actor(**named)
            if actor._actor_id.hex().endswith(ours):
                ray.kill(actor)

    for group, facts in ray.util.placement_group_table().items():
        if group.endswith(ours) and facts["state"] != "REMOVED":
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(bytes.fromhex(group))))


if __name__ == "__main__":
    deadline = threading.Timer(SECONDS, os._exit, [1])
    deadline.daemon = True
    deadline.start()
    clean_up(sys.argv[1])
