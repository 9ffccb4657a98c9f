"""The TCP ports on which a job's processes listen in the lab."""

import re

# Ray gives each driver and worker one port, which asks for the cluster's token.
_RAYS_OWN = "grep -rho --include='python-core-*' 'listening on port [0-9]*' /tmp/clusterctl-*"
_OF_JOBS = "grep -la CLUSTERCTL_PROCESS_OF= /proc/[0-9]*/environ"


def listening(node):
    """Returns the address of each listening socket of a job's process, less Ray's own."""
    rays = set(re.findall(r"\d+", node.sh(_RAYS_OWN, check=False).stdout))
    marked = set(map(int, re.findall(r"\d+", node.sh(_OF_JOBS, check=False).stdout)))
    found = []
    for line in node.sh("ss -Hltnp").stdout.splitlines():
        address, _, port = line.split()[3].rpartition(":")
        if port not in rays and marked & set(map(int, re.findall(r"pid=(\d+)", line))):
            found.append(address)
    return found
