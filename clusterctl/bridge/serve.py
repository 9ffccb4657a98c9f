"""`python -m clusterctl.bridge.serve`: runs vLLM's server on a node, for as long as the laptop is there.

The server has no port. It listens on a socket in a private folder, which node/agent/tunnel.py
brings to the laptop.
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
    **loopback.VARIABLES,  # for the ports by which its own processes talk
    "VLLM_USE_RUST_FRONTEND": "0",  # which would not run our middleware
    "VLLM_API_KEY": "",
}
ON_CPUS = {"VLLM_TARGET_DEVICE": "cpu", "TORCHDYNAMO_DISABLE": "1"}  # a node need not have a compiler
CPU_OPTIONS = ("--enforce-eager", "--dtype=float32", f"--kv-cache-memory-bytes={1 << 30}")
SERVER = ("vllm.entrypoints.cli.main", "serve")
LORA_SERVER = ("clusterctl.trainer.sampling.vllm_server",)


def command(job: ServeJob, model: Path, folder: Path) -> list[str]:
    width = job.gpus or 1
    ours = {
        "uds": folder / tunnel.SOCKET,
        "middleware": f"{serve_key.__name__}.{serve_key.RequireKey.__name__}",
        "served-model-name": job.served_as,
        "tensor-parallel-size": width,
        "distributed-executor-backend": "mp" if width > 1 else "uni",
    }
    defaults = [f"--generation-config={folder}", *(() if job.gpus else CPU_OPTIONS)]
    options = [*defaults, *job.options, *(f"--{key}={value}" for key, value in ours.items())]
    return ["python", "-m", *(LORA_SERVER if run_models.adapter_of(model) else SERVER), str(model), *options]


def generation_config(model: Path) -> dict[str, Any]:
    """Has the tokens at which training and `eval` stop. Both ignore the model's top-k, top-p and penalty."""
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
    def open(self) -> dict[str, str]:
        """Makes the private folder beside the cluster's token, which a container shares with its node."""
        token = os.environ.get("RAY_AUTH_TOKEN_PATH")
        within = Path(token).parent if token else paths.private(paths.user_tmp())
        self.folder = Path(tempfile.mkdtemp(prefix="serve-", dir=within))
        (self.folder / tunnel.SEEN).touch()
        return {"node": ray.get_runtime_context().get_node_id(), "folder": str(self.folder)}

    def launch(self, job: ServeJob) -> None:
        variables = VARIABLES | ({} if job.gpus else ON_CPUS) | {serve_key.HASH: job.key_hash}
        model = hub.model_folder(job.model.path)
        file_io.write_json(self.folder / "generation_config.json", generation_config(model))
        self.start(command(job, model, self.folder), variables)

    def silence(self) -> float:
        """The seconds since the laptop's last sign of life."""
        return time.time() - (self.folder / tunnel.SEEN).stat().st_mtime

    def answers(self) -> bool:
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
        self.send(signal.SIGTERM)
        if self._process:
            self._process.wait(END_SECONDS)
        self.send(signal.SIGKILL)
        file_io.delete(self.folder)


def _call(server: Any, method: Any, seconds: float = CALL_SECONDS) -> Any:
    return ray.get(remote(server, method)(), timeout=seconds)


def serve(job: ServeJob, server: Any, place: dict[str, str], folder: Path) -> int:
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
        if not ready and (ready := _call(server, ServerActor.answers)):
            file_io.write_json(folder / protocol.SERVER, place | {"ready": True})
    return protocol.EXIT_STOPPED


def run(job: ServeJob, folder: Path) -> int:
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
    folder = Path(os.environ[protocol.RUN_DIR])
    try:
        return run(ServeJob.model_validate(record.running_job(folder)), folder)
    except (Error, ray.exceptions.RayError) as error:
        message = str(getattr(error, "cause", error))  # of a failure on the server's node
        (folder / protocol.ERROR).write_text(message + "\n", encoding="utf-8")
        print(f"error: {message}", flush=True)
        return 1


if __name__ == "__main__":
    sys.exit(main())
