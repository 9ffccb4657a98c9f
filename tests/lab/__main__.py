"""`python -m tests.lab [HOSTS]`: a shell on the laptop of a new lab, which ends with the shell."""

import subprocess
import sys

from tests.lab import copy_for_all
from tests.lab.lab import CONTROL, REPO, Lab, why_not
from tests.lab.machine import PATH

if reason := why_not():
    sys.exit(reason)
with Lab(int(sys.argv[1]) if sys.argv[1:] else 3) as lab:
    copy_for_all(REPO / "examples", lab.home)
    lab.write("ppo.toml", (REPO / "ppo.toml").read_text())
    print(
        f"Nodes {', '.join(lab.hosts)} are on. Try `ssh n1`, "
        "`clusterctl up` and `clusterctl submit ppo.toml`."
    )
    variables = {"PATH": f"{CONTROL}/bin:{PATH}", "TERM": "xterm-256color", "PS1": r"ada@laptop:\w\$ "}
    subprocess.run(lab.laptop.argv("bash", "--norc", env=variables))
