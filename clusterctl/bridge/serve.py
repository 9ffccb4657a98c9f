"""`python -m clusterctl.bridge.serve` runs vLLM's server on a node, until the laptop disconnects.

The server opens no TCP port. It listens on a Unix socket in a private folder, which clusterctl tunnels to the
laptop.
"""

import contextlib
import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import ray

from clusterctl.bridge import serve_key
from clusterctl.common.chat.renderer import Renderer
from clusterctl.common.config.serve import ServeJob
from clusterctl.common.data import hub, tokenizer
from clusterctl.common.data.model_files import ModelReader, Unknown
from clusterctl.common.runfolder import loopback, protocol, record
from clusterctl.errors import BadInput, BadRow, Error
from clusterctl.node import paths
from clusterctl.node.agent import tunnel
from clusterctl.node.files import file_io
from clusterctl.node.runs import run_models, run_state
from clusterctl.runner.launch.command_actor import KILL_SECONDS, CommandActor
from clusterctl.runner.nodes import remote

ROOM_SECONDS = 600
CALL_SECONDS = 120
END_SECONDS = 15
START_SECONDS = 4 * 3600  # the model may have to be downloaded
VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    **loopback.VARIABLES,  # keeps the ports between vLLM's own processes on the loopback interface
    "VLLM_USE_RUST_FRONTEND": "0",  # which would not run our middleware
    "VLLM_API_KEY": "",
}
ON_CPUS = {"VLLM_TARGET_DEVICE": "cpu", "TORCHDYNAMO_DISABLE": "1"}  # a node need not have a compiler
CPU_OPTIONS = ("--enforce-eager", "--dtype=float32", f"--kv-cache-memory-bytes={1 << 30}")
SERVER = ("vllm.entrypoints.cli.main", "serve")
LORA_SERVER = ("clusterctl.trainer.sampling.vllm_server",)


def command(job: ServeJob, model: Path, folder: Path) -> list[str]:
    """Returns the command line of vLLM's server, which listens on a socket in `folder`."""
    tensor_parallel_size = job.gpus or 1
    fixed = {
        "uds": folder / tunnel.SOCKET,
        "middleware": f"{serve_key.__name__}.{serve_key.RequireKey.__name__}",
        "served-model-name": job.served_as,
        "tensor-parallel-size": tensor_parallel_size,
        "distributed-executor-backend": "mp" if tensor_parallel_size > 1 else "uni",
    }

    # Later options win, so the user's can override the defaults, but not the fixed ones.
    options = [f"--generation-config={folder}"]
    if not job.gpus:
        options += CPU_OPTIONS
    options += job.options
    options += [f"--{key}={value}" for key, value in fixed.items()]

    server = LORA_SERVER if run_models.adapter_of(model) else SERVER
    return ["python", "-m", *server, str(model), *options]


def generation_config(model: Path) -> dict[str, Any]:
    """Returns the server's generation config, which holds only the model's stop tokens.

    The server then samples as training and `eval` do: they stop at those tokens, and ignore the top-k, top-p
    and penalty in the model's own config.
    """
    try:
        own = tokenizer.from_files(ModelReader(str(model), model, online=False))
    except Unknown as error:
        raise BadInput(f"the model in {model} cannot be served: {error}") from None
    stop_tokens = own.stop_tokens
    if own.chat_template:
        with contextlib.suppress(BadInput, BadRow):  # a template that we cannot train with is still served
            stop_tokens = Renderer(own, {}).markup.stop_tokens
    return {"eos_token_id": stop_tokens or None}


class ServerActor(CommandActor):
    """The Ray actor that starts, watches and stops vLLM's server on the node that has its GPUs."""

    def open(self) -> dict[str, str]:
        """Creates a private folder for the server's socket, and returns its path and the node's id.

        The folder is put beside the cluster's token file, because a container shares that place with its
        node.
        """
        token = os.environ.get("RAY_AUTH_TOKEN_PATH")
        within = Path(token).parent if token else paths.private(paths.user_tmp())
        self.folder = Path(tempfile.mkdtemp(prefix="serve-", dir=within))
        (self.folder / tunnel.SEEN).touch()
        return {"node": ray.get_runtime_context().get_node_id(), "folder": str(self.folder)}

    def launch(self, job: ServeJob) -> None:
        """Downloads the model if needed, and starts vLLM's server."""
        variables = VARIABLES | ({} if job.gpus else ON_CPUS) | {serve_key.HASH: job.key_hash}
        model = hub.model_folder(job.model.path)
        file_io.write_json(self.folder / "generation_config.json", generation_config(model))
        self.start(command(job, model, self.folder), variables)

    def silence(self) -> float:
        """Returns the number of seconds since the laptop's last heartbeat."""
        return time.time() - (self.folder / tunnel.SEEN).stat().st_mtime

    def answers(self) -> bool:
        """True if the server is up. Raises an error if it accepts a request without the API key."""
        with socket.socket(socket.AF_UNIX) as link:
            try:
                link.settimeout(2)
                link.connect(str(self.folder / tunnel.SOCKET))
                link.sendall(b"GET /health HTTP/1.0\r\n\r\n")
                status = link.makefile("rb").readline().split()[1:2]
            except OSError:
                return False
        if status and status != [b"401"]:
            raise Error(
                "this vLLM answers without the key, so it is not served; use the runtime's own version"
            )
        return bool(status)

    def close(self) -> None:
        """Stops the server, and deletes the folder of its socket."""
        self.send(signal.SIGTERM)
        if self._process:
            self._process.wait(END_SECONDS)
        self.send(signal.SIGKILL)
        file_io.delete(self.folder)


def _call(server: Any, method: Any, seconds: float = CALL_SECONDS) -> Any:
    """Calls a method of the server's actor without arguments, and waits for the result."""
    return ray.get(remote(server, method)(), timeout=seconds)


def serve(job: ServeJob, server: Any, place: dict[str, str], folder: Path) -> int:
    """Starts vLLM's server and relays its log, until it exits, is stopped or loses the laptop.

    `place` gives the node and the folder of the server's socket. Returns the exit status.
    """
    file_io.write_json(folder / protocol.SERVER, place | {"ready": False})
    launched = remote(server, ServerActor.launch)(job)
    ready = False
    deadline = time.monotonic() + START_SECONDS
    while not (folder / protocol.STOP).exists():
        if _call(server, ServerActor.silence) > job.gone_after:
            run_state.stop(str(folder), run_state.read(folder).get("attempt", 1))
            raise Error(f"the laptop that it served had been gone for {job.gone_after:g} s")
        if not ready and time.monotonic() > deadline:
            raise Error(f"vLLM did not begin to answer in {START_SECONDS // 3600} hours; see the run's log")
        if not ray.wait([launched], timeout=0.5)[0]:
            continue
        ray.get(launched)
        output, code = _call(server, ServerActor.poll)
        sys.stdout.buffer.write(output)
        sys.stdout.flush()
        if code is not None:
            return 1
        if not ready and _call(server, ServerActor.answers):
            ready = True
            file_io.write_json(folder / protocol.SERVER, place | {"ready": True})
    return protocol.EXIT_STOPPED


def run(job: ServeJob, folder: Path) -> int:
    """Waits for a node with free resources, serves the model there, and returns the exit status."""
    file_io.delete(folder / protocol.SERVER)
    ray.init(log_to_driver=False, logging_level="error")
    server = ray.remote(ServerActor).options(num_cpus=job.cpus, num_gpus=job.gpus, max_concurrency=2).remote()
    opened = remote(server, ServerActor.open)()
    deadline = time.monotonic() + ROOM_SECONDS
    while not ray.wait([opened], timeout=0.5)[0]:
        if (folder / protocol.STOP).exists():
            return protocol.EXIT_STOPPED
        if time.monotonic() > deadline:
            raise Error(f"no node had room for the server in {ROOM_SECONDS} s; see `clusterctl status`")
    try:
        return serve(job, server, ray.get(opened), folder)
    finally:
        file_io.delete(folder / protocol.SERVER)
        ray.wait([remote(server, ServerActor.close)()], timeout=END_SECONDS + KILL_SECONDS)


def main() -> int:
    """Serves the model of the current run folder, and records the message of an expected error there."""
    folder = Path(os.environ[protocol.RUN_DIR])
    try:
        return run(ServeJob.model_validate(record.running_job(folder)), folder)
    except (Error, ray.exceptions.RayError) as error:
        message = str(getattr(error, "cause", error))  # Ray wraps an error from the server's node
        (folder / protocol.ERROR).write_text(message + "\n", encoding="utf-8")
        print(f"error: {message}", flush=True)
        return 1


if __name__ == "__main__":
    sys.exit(main())
