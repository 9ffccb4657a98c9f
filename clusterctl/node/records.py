"""The typed records that the laptop and a node exchange. They are sent and stored as plain JSON."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:  # Python 3.8 lacks it, and never evaluates these annotations
    from typing import NotRequired


class ContainerSpec(TypedDict):
    """The settings for running the runtime's Python in a Docker or Podman container."""

    cluster: str
    image: str  # this key and the next three are those of the inventory's [runtime]
    tool: str | None
    mounts: list[str]
    options: list[str]
    folders: list[str]  # where runs are kept
    gpus: int | list[int] | None
    npus: int | list[int] | None
    id: NotRequired[str | None]  # the image's ID on this node


class RuntimeSpec(TypedDict):
    """How to run the Python that has Ray: the arguments of `runtime.resolve`."""

    python: str | None
    activate: str | None
    env: dict[str, str]
    container: NotRequired[ContainerSpec]


class NodeSpec(TypedDict):
    """The settings with which a node's supervisor process starts Ray. They are stored in spec.json."""

    cluster: str
    node: str
    head: bool
    ip: str
    head_ip: str
    runs: str | None  # the folder of runs, on the head
    arguments: list[str]  # for `ray start`
    runtime: RuntimeSpec
    port: NotRequired[int]  # the head's Ray port; 0 lets the head choose
    dashboard_port: NotRequired[int]
    format: NotRequired[int]


class ServiceState(TypedDict, total=False):
    """The state of Ray on a node. The supervisor stores the keys that come before `running` in state.json."""

    format: int
    phase: str  # down, starting, healthy, restarting, failed; or unsupervised, if only Ray is left
    supervisor: str | None  # a process, as `procs.identity` names it
    ray: str | None
    agent_port: int
    proven: bool  # Ray has been healthy with these settings before
    cause: str  # of the last failure
    log_path: str | None  # the log of the process that died; `service.wait` fills in the supervisor's
    restarts: int
    running: bool
    spec: NodeSpec
    token: str | None  # only from `service.access`
    log: str  # only from `service.wait`


class Interface(TypedDict):
    """One IPv4 address of a node, with the network interface that has the address."""

    name: str
    ip: str
    prefix: int
    speed: int  # Mbit/s; 0 if the driver does not say
    mtu: int
    up: bool


class DetectedGpu(TypedDict):
    """One NVIDIA GPU of a node, as nvidia-smi lists it."""

    index: int
    uuid: str
    memory: int  # bytes; 0 if the driver does not say
    name: str
    capability: float | None
    mig: bool


class GpuFacts(TypedDict):
    """The GPUs and the GPU driver that were detected on a node."""

    gpus: list[DetectedGpu]  # NVIDIA's GPUs
    driver: str
    fault: str  # why nvidia-smi failed, if it did
    fault_kind: str  # with a `fault`: the `kind` of a nvidia_smi.DriverFailure
    on_bus: int  # the number of NVIDIA GPUs on the PCI bus
    amd: int  # the number of AMD GPUs


# The compilers' paths, whether Python.h exists, and nvcc's CUDA release.
Toolchain = TypedDict(
    "Toolchain",
    {"c": "str | None", "c++": "str | None", "headers": bool, "nvcc": str, "cuda": "str | None"},
    total=False,
)


class NodeFacts(TypedDict, total=False):
    """What a node reports about its hardware, its software and the state of its Ray."""

    # From `facts.brief`:
    machine: str  # the kernel's boot ID, then the network namespace
    interfaces: list[Interface]
    service: ServiceState
    # Added by `facts.gather`:
    hostname: str
    ssh_ip: str | None
    cpus: int
    memory: int
    gpus: list[DetectedGpu]
    driver: str
    gpu_facts: GpuFacts
    npus: int
    starts_at_boot: bool
    versions: dict[str, str]  # of the runtime's Python, packages and CUDA
    runtime_error: str
    runtime_fix: str  # for the error, if one is known
    # From `health.gather`:
    proxies: list[str]
    no_proxy: str
    compiler: str | None
    tools: Toolchain
    gpu_users: list[dict[str, Any]]
    free: dict[str, int]  # bytes, by folder
    free_memory: int | None
    open_files: int
    processes: int | None
    locked_memory: int
    rdma: bool
    logind: dict[str, bool]


class File(TypedDict):
    """A file to download for a Python environment, such as a wheel."""

    name: str
    url: str
    sha256: str | None  # None if the index gives none, until the file is downloaded
    size: int
    login: NotRequired[str | None]  # an Authorization header, which never leaves the laptop


class Interpreter(TypedDict, total=False):
    """A Python interpreter that is either installed on a node or sent there as an archive."""

    version: str
    path: str
    headers: bool
    archive: File  # in place of `path`, for a Python that is sent to the nodes


class NodePlatform(TypedDict, total=False):
    """The facts that decide which wheels fit a node. The laptop adds the last three keys."""

    arch: str
    glibc: str
    driver: int  # the major version of NVIDIA's driver; 0 with no GPU
    pythons: list[Interpreter]
    installed: dict[str, tuple[str, list[str]]]  # each package's version and requirements
    capabilities: tuple[float, ...]
    tools: Toolchain
    env: dict[str, str]


class InstallSet(TypedDict):
    """The Python, the uv program and the wheels that one installation needs."""

    python: Interpreter
    uv: File
    wheels: list[File]
    toolkit: NotRequired[list[File]]  # the wheels of CUDA's compiler; see toolchain.py


class Lock(InstallSet):
    """The lock file (lock.json) of a Python environment: everything that the environment is built from."""

    name: str  # the environment's folder
    wish: str  # a digest of the requirements that the inventory asked for
    arch: str  # this key and the next two are the least that a node must have
    glibc: str
    driver: int
    format: NotRequired[int]
