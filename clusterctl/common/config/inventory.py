"""The inventory: which machines make the cluster, and how to reach them."""

import contextlib
import ipaddress
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import pydantic
from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PlainValidator, model_validator

from clusterctl.common.config.base import Env, Gbps, HostName, Name, Section, SettingsFile, Text, matching
from clusterctl.common.config.load import read_toml, validate
from clusterctl.common.config.sources import user_path
from clusterctl.errors import BadInput

LOCAL = "local"  # the host that is this machine, reached without SSH
NODE_LABEL = "clusterctl/node"  # the Ray label that holds a node's name
MAX_DEVICES = 1024
LEAST_OBJECT_STORE = 75 << 20  # Ray's limit, in bytes
_OTHER_RAY_PORTS = (6379, 10001)  # of the GCS and of Ray Client, which people mistake for the dashboard's


def _ip(text: str) -> str:
    try:
        return str(ipaddress.IPv4Address(text))
    except ValueError:
        raise ValueError(f'"{text}" is not an IPv4 address like "10.0.0.1"; a name goes in host') from None


def _devices(value: Any) -> int | list[int]:
    """Checks a count of GPUs or NPUs, or a list of their indices."""
    numbers = value if isinstance(value, list) else [value]
    are_valid = all(type(number) is int and 0 <= number <= MAX_DEVICES for number in numbers)
    if are_valid and len(set(numbers)) == len(numbers):
        return value
    raise ValueError(f"{value!r} must be a count, like 8, or a list of different indices, like [0, 1]")


def _size(value: Any) -> int:
    """Returns the bytes of a number, or of a text such as "16GiB"."""
    if type(value) in (int, str):
        with contextlib.suppress(pydantic.ValidationError):
            return int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(value))
    raise ValueError(f'{value!r} is not a size; write it like "16GiB"')


def _address(text: str) -> str:
    """Returns the URL of Ray's dashboard, with a scheme and without a slash at its end."""
    parts = urlsplit(text if "://" in text else f"http://{text}")
    if parts.username or parts.password:
        raise ValueError("must hold no user or password; name the token's file in cluster.token_file")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port in _OTHER_RAY_PORTS:
        raise ValueError(
            f'"{text}" is not the address of Ray\'s dashboard; use "http://{parts.hostname or "HEAD"}:8265"'
        )
    return parts.geturl().rstrip("/")


Ip = Annotated[str, AfterValidator(_ip)]
Port = Annotated[int, Field(ge=1, le=65535)]
Devices = Annotated[int | list[int], PlainValidator(_devices, json_schema_input_type=int | list[int])]
Size = Annotated[int, PlainValidator(_size, json_schema_input_type=int | str)]
Folder = Annotated[Text, matching("~|~?/.*", "lies on the nodes, so it must begin with / or ~/")]
Program = Annotated[
    Text, matching(r"(~/|[\w/])[^\n]*", 'is not a program; write it like "/usr/bin/python3.9"')
]
_IMAGE_RULE = matching(r"\w[\w./:@-]*", 'is not the name of an image; write it like "org/name:tag"')


class Cluster(Section):
    """The settings of the cluster as a whole."""

    name: Name = Field(
        default="default",
        description=(
            "Identifies the cluster on a node, together with your user. Clusters of other names or users "
            "can run beside it."
        ),
    )
    head: Name | None = Field(
        default=None, description="The node that runs Ray's head. The default is the first node."
    )
    port: Annotated[int, Field(ge=1024, le=65535)] | None = Field(
        default=None, description="Ray's port on the head. The default is 6379, or the next free port."
    )
    storage: Folder | None = Field(
        default=None,
        description=(
            "A folder that all nodes share. Run folders go to `clusterctl-ACCOUNT/runs` in it. Without it, "
            "they go to `runs` in the head's `data_dir`. See "
            "docs/guides/share-a-cluster.md#use-one-storage-for-several-accounts."
        ),
    )
    run_readers: Literal["owner", "group", "everyone"] = Field(
        default="owner", description="Who may read a new run's folder, with its log, code and `env`."
    )
    address: Annotated[str, AfterValidator(_address)] | None = Field(
        default=None,
        description=(
            "The dashboard's URL of a head that was started elsewhere. See docs/guides/log-in.md#without-ssh."
        ),
    )
    token_file: Text | None = Field(
        default=None,
        description="The file with the token of the head at `address`, relative to the inventory's folder.",
    )
    via: HostName | None = Field(default=None, description="An SSH host from which `address` can be reached.")
    start_at_boot: bool = Field(
        default=False,
        description=(
            "Makes the nodes start Ray at boot, until `down`. It uses a lingering systemd user unit, or "
            "else cron."
        ),
    )


class Ssh(Section):
    """How clusterctl logs in to nodes."""

    user: HostName | None = Field(default=None, description="The account to log in to.")
    port: Port | None = Field(default=None, description="The port of `sshd`.")
    key: Text | None = Field(
        default=None, description="A private key's file, relative to the inventory's folder."
    )
    forward_agent: bool | None = Field(
        default=None, description="Lends your SSH agent to `exec` and to playbook steps."
    )
    jump: HostName | None = Field(
        default=None, description="A jump host, or several with commas between them."
    )
    python: Program | None = Field(
        default=None,
        description=(
            "The interpreter for clusterctl's own code on a node, 3.8 or later. The default is `python3`, "
            "or the newest `python3.N` on the PATH where that is missing or too old. A node overrides it "
            "with `ssh_python`."
        ),
    )


class Login(Ssh):
    """The SSH settings for one machine."""

    host: HostName


class Runtime(Section):
    """The Python environment in which Ray and the jobs run: an existing one, or one that `up` builds."""

    python: Text | None = Field(
        default=None, description="An interpreter that exists on the nodes, or inside `image`."
    )
    activate: Text | None = Field(
        default=None,
        description=(
            "A line of bash that runs first, such as `source ~/miniforge3/bin/activate rl`. With `image`, "
            "it runs inside the container."
        ),
    )
    preset: Literal["builtin", "openrlhf", "verl", "ray"] | None = Field(
        default=None,
        description=(
            'An environment for `up` to build. The default is `"builtin"`, or on a local node '
            "clusterctl's own Python if that has Ray. See docs/guides/set-up-python.md."
        ),
    )
    packages: list[Text] = Field(
        default_factory=list, description="Further requirements for the environment that `up` builds."
    )
    image: Annotated[str, _IMAGE_RULE] | None = Field(
        default=None,
        description="A container image in which to start Ray. See docs/guides/use-containers.md.",
    )
    tool: Literal["docker", "podman"] | None = Field(
        default=None,
        description=(
            "What runs the image. The default is Docker if this user may use it, and otherwise Podman."
        ),
    )
    mounts: list[Folder] = Field(
        default_factory=list,
        description=(
            "Folders to mount in the container, as `PATH` or `PATH:PATH-INSIDE`. Add `:ro` to make one "
            "read-only."
        ),
    )
    options: list[Text] = Field(default_factory=list, description="More options for `docker run`.")

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if (self.tool or self.mounts or self.options) and not self.image:
            raise ValueError("tool, mounts and options are for a container; add image, or remove them")
        if (self.python or self.activate or self.image) and (self.preset or self.packages):
            raise ValueError(
                "python, activate and image name an environment that exists, "
                "while preset and packages build one; keep one kind"
            )
        return self


class GpuModel(Section):
    """A node's GPUs of one model, for a plan that cannot ask the node."""

    name: Text = Field(description="The model's name, as `nvidia-smi` prints it.")
    count: Annotated[int, Field(ge=1, le=MAX_DEVICES)] | None = Field(
        default=None,
        description="How many GPUs of this model the node has. It is required if there are several models.",
    )
    memory: Size | None = Field(
        default=None,
        description=(
            'The memory of each, such as `"80GiB"`. On a node of identical GPUs, `gpu_memory` overrides it.'
        ),
    )
    capability: NonNegativeFloat | None = Field(
        default=None, description="The compute capability, such as 8.0."
    )


class Node(Ssh):
    """One machine of the cluster. Its SSH settings override those of [ssh]."""

    host: HostName | None = Field(
        default=None,
        description=(
            "The name or address that `ssh` connects to. The default is the node's name. `local` is this "
            "machine, with no SSH."
        ),
    )
    ip: Ip | None = Field(
        default=None,
        description="The IPv4 address for Ray, NCCL and Gloo. By default `up` finds one, and prints it.",
    )
    link_gbps: Gbps | None = Field(
        default=None,
        description=(
            "The speed of the node's link in Gbit/s, for `plan`. By default it is measured, or reported by "
            "the network interface. See docs/guides/train-over-ethernet.md."
        ),
    )
    gpus: Devices | None = Field(
        default=None,
        description=(
            "The GPUs to use, as a count or a list of indices. By default they are detected. Give two "
            "clusters on one host different lists. See docs/guides/set-up-python.md#choose-the-gpus."
        ),
    )
    npus: Devices | None = Field(default=None, description="The NPUs to use, in the same forms as `gpus`.")
    gpu_memory: Size | None = Field(
        default=None, description='The memory of each GPU, such as `"80GiB"`, for `plan`.'
    )
    gpu_models: list[GpuModel] = Field(
        default_factory=list,
        description=(
            "The models of the node's GPUs, for a plan that cannot ask the node. See docs/guides/mix-gpus.md."
        ),
    )
    cpus: NonNegativeInt | None = Field(
        default=None,
        description="The number of CPUs that Ray may schedule. The default is those that the login may use.",
    )
    object_store_memory: Size | None = Field(
        default=None,
        description=(
            'The size of Ray\'s object store, such as `"16GiB"`. The default is 30% of the memory that the '
            "login may use."
        ),
    )
    resources: dict[Name, NonNegativeFloat] = Field(
        default_factory=dict, description="Ray's custom resources on this node."
    )
    labels: dict[Name, Name] = Field(default_factory=dict, description="Ray's labels for this node.")
    data_dir: Folder | None = Field(
        default=None,
        description=(
            "The folder for runs, checkpoints and environments. The default is `~/.clusterctl/NAME`, with "
            "the cluster's name."
        ),
    )
    python: Text | None = Field(default=None, description="This node's own value for `runtime.python`.")
    ssh_python: Program | None = Field(default=None, description="This node's own value for `ssh.python`.")
    activate: Text | None = Field(default=None, description="This node's own value for `runtime.activate`.")
    env: Env = Field(default_factory=dict, description="This node's own values for the variables of `[env]`.")
    prestarted: bool = Field(
        default=False,
        description="Somebody else starts Ray on this node, and clusterctl never logs in. It needs `ip`.",
    )

    @model_validator(mode="after")
    def _check_resources(self) -> Self:
        if self.gpus and self.npus:
            raise ValueError("has both gpus and npus, but Ray takes one kind on a node; remove one")
        if len(self.gpu_models) > 1 and not all(model.count for model in self.gpu_models):
            raise ValueError("gpu_models has several models, so each needs a count; add one")
        if self.object_store_memory is not None and self.object_store_memory < LEAST_OBJECT_STORE:
            raise ValueError(
                f"object_store_memory is {self.object_store_memory} bytes, below Ray's least of 75 MiB; "
                'write a size like "16GiB"'
            )
        for name in ("CPU", "GPU", "NPU"):
            if name in self.resources:
                raise ValueError(f"resources.{name} is Ray's own; set {name.lower()}s instead")
        return self


class Inventory(SettingsFile):
    """An inventory file: the machines of one cluster, and how to reach them."""

    cluster: Cluster = Field(default_factory=Cluster, description="The settings of the cluster as a whole.")
    ssh: Ssh = Field(
        default_factory=Ssh,
        description=(
            "How clusterctl logs in. The defaults are what `ssh` would do, and a node may override each "
            "key. See docs/guides/log-in.md."
        ),
    )
    runtime: Runtime = Field(
        default_factory=Runtime,
        description=(
            "The environment in which Ray and the trainer run. Ray must be 2.55 or later. Ray and Python "
            "must have the same version on every node, down to the patch number."
        ),
    )
    env: Env = Field(
        default_factory=dict,
        description="Variables for Ray and every job. Values are plain text, so `$HOME` is not expanded.",
    )
    nodes: dict[Name, Node] = Field(
        default_factory=dict, description="The machines of the cluster, each under its name."
    )
    _path: Path = Path("inventory.toml")

    @property
    def head(self) -> str:
        """The name of the head: `cluster.head`, or else the first node. It is empty if there is no node."""
        return self.cluster.head or next(iter(self.nodes), "")

    @property
    def managed(self) -> list[str]:
        """The nodes that clusterctl logs in to. Empty if `address` is set and no node is `prestarted`."""
        names = [name for name, node in self.nodes.items() if not node.prestarted]
        if self.cluster.address and len(names) == len(self.nodes):
            return []
        return names

    def login(self, name: str) -> Login:
        """Returns the SSH settings for a node: its own, and those of [ssh] for the rest."""
        node = self.nodes[name]
        own = node.model_dump(include=set(Ssh.model_fields))
        own["python"] = node.ssh_python  # a node's `python` is that of the runtime
        overrides = {key: value for key, value in own.items() if value is not None}
        return self.login_at(node.host or name, overrides)

    def login_at(self, host: str, overrides: dict[str, Any] | None = None) -> Login:
        """Returns the settings of [ssh] for any host, with `overrides` applied."""
        settings = self.ssh.model_dump() | (overrides or {})
        if settings["key"]:
            settings["key"] = str(self.local_file(settings["key"]))
        if settings["jump"] == host:
            settings["jump"] = None
        return Login(host=host, **settings)

    def declared_ip(self, name: str) -> str | None:
        """Returns a node's IP if the inventory gives it. A node that is not managed may have it as `host`."""
        node = self.nodes[name]
        if node.ip or name in self.managed:
            return node.ip
        try:
            return _ip(node.host or name)
        except ValueError:
            return None

    def data_dir(self, name: str) -> str:
        """Returns the folder on a node in which clusterctl keeps this cluster's state."""
        node = self.nodes.get(name)
        if node and node.data_dir:
            return node.data_dir
        return f"~/.clusterctl/{self.cluster.name}"

    @property
    def runs_dir(self) -> str:
        """The folder that holds the runs, as the head sees it.

        In `storage`, this path stands for every account's folder of runs; see node/runs/accounts.py.
        """
        root = self.cluster.storage or self.data_dir(self.head)
        return f"{root.rstrip('/')}/runs"

    @model_validator(mode="after")
    def _check_cluster(self) -> Self:
        self._check_head()
        self._check_ips()
        return self

    def _check_head(self) -> None:
        cluster = self.cluster
        if not self.nodes and not cluster.address:
            raise ValueError(
                'there is no node; add one, like [nodes.gpu1], or host = "local" under it for this machine'
            )
        if cluster.head and cluster.head not in self.nodes:
            raise ValueError(
                f'cluster.head is "{cluster.head}", which is no node; use one of {", ".join(self.nodes)}'
            )
        for key in ("token_file", "via"):
            if getattr(cluster, key) and not cluster.address:
                raise ValueError(
                    f"cluster.{key} serves a head started elsewhere; add cluster.address, or remove it"
                )
        if self.nodes and self.nodes[self.head].prestarted and not cluster.address:
            raise ValueError(
                f'the head {self.head} is prestarted, so add its dashboard as cluster.address = "http://IP:8265"'
            )
        if cluster.address and self.head in self.managed:
            raise ValueError(
                f"cluster.address means a head started elsewhere; add prestarted = true to nodes.{self.head}"
            )

    def _check_ips(self) -> None:
        owners: dict[str, str] = {}  # the node of each IP
        for name, node in self.nodes.items():
            ip = self.declared_ip(name)
            if node.prestarted and not ip:
                raise ValueError(
                    f"nodes.{name} is prestarted, so it is never probed and needs an ip; add one"
                )
            if ip and owners.setdefault(ip, name) != name:
                raise ValueError(
                    f"nodes.{name}.ip is {ip}, and so is nodes.{owners[ip]}.ip; "
                    "give each node its own address"
                )
            if ip and ip.startswith("127.") and len(self.nodes) > 1:
                raise ValueError(
                    f"nodes.{name}.ip is {ip}, which other nodes cannot reach; use its network address"
                )


def load_inventory(path: str | Path) -> Inventory:
    """Reads and checks an inventory file."""
    path = user_path(path)
    if not path.exists():
        raise BadInput(
            f"{path}: no such file; name the inventory with -i, or write one with `clusterctl init HOST...`"
        )

    inventory = validate(Inventory, read_toml(path), path)
    inventory._path = path
    return inventory
