"""Stand-ins for what this machine lacks: NVIDIA's tool, and environments with other versions."""


def nvidia(node, count, driver="580.65", users=None):
    """`users` gives a PID for each GPU that is in use."""
    gpus = "".join(f"{index}, GPU-{index}, 81559, NVIDIA H100 80GB HBM3\n" for index in range(count))
    apps = "".join(f"GPU-{index}, {pid}, 9000 MiB\n" for index, pid in (users or {}).items())
    node.install(
        "nvidia-smi",
        f"""#!/bin/sh
case "$1" in
  --query-gpu=index,uuid,memory.total,name) printf '{gpus}' ;;
  --query-gpu=driver_version) echo {driver} ;;
  --query-compute-apps=gpu_uuid,pid,used_memory) printf '{apps}' ;;
  *) exit 2 ;;
esac
""",
    )


def fake_runtime(node, versions, cuda):
    """~/env: a real interpreter, and the records of packages that are not there."""
    node.sh("/usr/bin/python3 -m venv --without-pip env")
    packages = next((node.home / "env/lib").iterdir()).relative_to(node.home) / "site-packages"
    for name, version in versions.items():
        node.write(f"{packages}/{name}-{version}.dist-info/METADATA", "")
    node.write(f"{packages}/torch/version.py", f"cuda: Optional[str] = {cuda!r}\n")
