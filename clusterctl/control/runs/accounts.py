"""Makes the folders of the user's account on the nodes, before a job stores anything in them."""

from clusterctl.control.runs.target import Target
from clusterctl.control.ssh.fleet import each, failed
from clusterctl.node.runs import accounts


def prepare(target: Target, has_inputs: bool) -> None:
    """Makes the account's folders in the shared storage or, without one, its inputs folder on every node.

    The inputs folder is made only if `has_inputs`: the job has large inputs, or uses models of other runs.
    """
    cluster = target.inventory.cluster if target.inventory else None
    uploader = target.uploader

    if cluster and cluster.storage:
        target.store.remote(accounts.prepare)("", cluster.run_readers)
    elif uploader and has_inputs:
        folder = uploader.inputs_dir
        _, failures = each(uploader.hosts(), lambda host: host.remote(accounts.prepare_inputs)(folder))
        if failures:
            raise failed(failures, "cannot store the job's inputs:")
