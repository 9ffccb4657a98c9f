"""Fabric connections that drive the system's OpenSSH, over one shared login for each route to a host.

Paramiko checks no host keys, reads only part of ~/.ssh/config and cannot reuse a login with a one-time code.
"""

import contextlib
import hashlib
import os
import pwd
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

import fabric
import paramiko

from clusterctl.common.config.inventory import LOCAL, Login
from clusterctl.control.ssh import ssh_route
from clusterctl.control.ssh.channel import ProcessChannel
from clusterctl.control.ssh.diagnose import jump_refusal
from clusterctl.errors import BadInput, Error
from clusterctl.node import Refusal, paths
from clusterctl.node.files import file_io

LOGIN_SECONDS = 300  # for a person to answer ssh's questions
JUMP_SECONDS = 30
SFTP_SECONDS = 120  # of silence

# Given with -F, which unlike -o also reaches the ssh that dials a jump host. The first value of an
# option counts, so what stands before the user's files is forced, and what follows is a default.
_CONFIG = """\
BatchMode {batch}
ControlMaster auto
LogLevel INFO
{forced}Match all
Include "{home}/.ssh/config"
Include /etc/ssh/ssh_config
{default}Match all
ControlPersist 12h
ConnectTimeout 8
ServerAliveInterval 10
"""
_SFTP_FOLDERS = "/usr/lib/openssh:/usr/lib/ssh:/usr/libexec/openssh:/usr/libexec"
_SESSION = ["-T", "-x", "-o", "ClearAllForwardings=yes", "-o", "PermitLocalCommand=no"]


@cache
def _fabric_config() -> fabric.Config:
    """Returns Fabric's default configuration with an empty ssh_config.

    Paramiko's parser then never reads the user's ~/.ssh/config.
    """
    return fabric.Config(ssh_config=paramiko.SSHConfig(), lazy=True)


class _Connection(fabric.Connection):
    """A Fabric connection whose sessions are local processes instead of Paramiko channels."""

    _sftp: paramiko.SFTPClient | None  # Fabric's, which its `close` closes

    def __init__(self, login: Login) -> None:
        super().__init__(login.host, login.user, login.port, config=_fabric_config())
        self._set(login=login)

    def open(self) -> None:
        """Does nothing, since each session logs in by itself or joins the shared SSH login."""

    def sftp(self) -> paramiko.SFTPClient:
        """Returns an SFTP client for the host, which Fabric's `put` and `get` use."""
        if self._sftp is None:
            channel = self._sftp_session()
            channel.settimeout(SFTP_SECONDS)
            try:
                self._sftp = paramiko.SFTPClient(channel)
            except (paramiko.SSHException, OSError):
                channel.close()
                raise Error(f"{self.host} has no SFTP server; check that `sftp {self.host}` works") from None
        return self._sftp


class Local(_Connection):
    """A connection to this machine itself, which runs commands in `sh` without SSH."""

    def create_session(self) -> ProcessChannel:
        return ProcessChannel(["sh", "-c"])

    def _sftp_session(self) -> ProcessChannel:
        channel = self.create_session()
        channel.exec_command(f"PATH={_SFTP_FOLDERS} sftp-server")
        return channel


class OpenSSH(_Connection):
    """A connection whose sessions are `ssh` processes that share one login (OpenSSH's ControlMaster)."""

    def create_session(self, *options: str) -> ProcessChannel:
        command = self._command(*_SESSION, *self._overrides, *options)
        return ProcessChannel(command, _env_without_prompts())

    def _sftp_session(self) -> ProcessChannel:
        channel = self.create_session("-s")
        channel.exec_command("sftp")
        return channel

    def log_in(self) -> bool:
        """Logs in with ssh's prompts at the terminal, and returns True on success.

        The login is kept for the sessions that follow.
        """
        command = [*self._command(*_SESSION, *self._overrides, batch=False), "exit"]
        with contextlib.suppress(subprocess.TimeoutExpired):
            done = subprocess.run(command, stdin=DEVNULL, stdout=DEVNULL, timeout=LOGIN_SECONDS)
            return done.returncode != 255
        return False

    def log_out(self) -> None:
        """Ends clusterctl's shared SSH login to the host, once its sessions have ended.

        A shared login that the user's own ssh configuration set up is left alone.
        """
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(self._command("-S", self._socket, "-O", "stop"), capture_output=True, timeout=5)

    @cached_property
    def _socket(self) -> str:
        """The path of the control socket for the shared login to the host.

        A shared login forwards the ssh-agent that it was started with, so each ssh-agent gets a separate
        socket.
        """
        agent = os.environ.get("SSH_AUTH_SOCK", "") if self.login.forward_agent else ""
        return _socket_for(self._hop, agent)

    def jump_to_pass(self) -> str | None:
        """Returns the ProxyJump or ProxyCommand through which a new session must connect.

        Returns None if there is neither, or if the session can join a shared login that is already open.
        """
        jump = self._settings.get("proxyjump") or self._settings.get("proxycommand")
        if jump:
            with contextlib.suppress(subprocess.TimeoutExpired):
                check = self._command(*self._overrides, "-O", "check")
                if subprocess.run(check, capture_output=True, timeout=5).returncode == 0:
                    return None
        return jump

    def check_jump(self) -> None:
        """Logs in to the jump host only, and raises `Unreachable` if the jump host refuses the login.

        An ordinary session cannot detect that, since ssh discards the jump host's messages while
        ControlPersist is on.
        """
        options = ["-oControlPersist=no", "-oControlMaster=no", "-oPreferredAuthentications=none"]
        command = [*self._command(*_SESSION, *self._overrides, *options), "exit"]
        with tempfile.TemporaryFile() as output, contextlib.suppress(subprocess.TimeoutExpired):
            pipes: dict[str, Any] = {"stdin": DEVNULL, "stdout": DEVNULL, "stderr": output}
            subprocess.run(
                command, env=_env_without_prompts(), start_new_session=True, timeout=JUMP_SECONDS, **pipes
            )
            output.seek(0)
            refusal = jump_refusal(self.host, output.read().decode(errors="replace"))
            if refusal:
                raise refusal

    @cached_property
    def _hop(self) -> ssh_route.Hop:
        """The ssh settings of the host and the route to it, as `ssh -G` reports them."""
        if not shutil.which("ssh"):
            raise Error("there is no `ssh` on this machine's PATH; install OpenSSH's client")
        return ssh_route.resolve(_ssh(), self._login_options(), self.login.host)

    @property
    def _settings(self) -> dict[str, str]:
        return self._hop.settings

    @property
    def _overrides(self) -> list[str]:
        """The ssh options that override unsuitable settings in the user's ssh configuration.

        Unsuitable are settings that forbid a shared login, run a command of their own or accept a changed
        host key. OpenSSH before 7.6 knows neither RemoteCommand nor accept-new.
        """
        uses_users_socket = "controlpath" in self._settings and not self._hop.needs_own_socket
        options = [] if uses_users_socket else ["-S", self._socket]
        if "remotecommand" in self._settings:
            options += ["-o", "RemoteCommand=none"]
        if self._settings.get("stricthostkeychecking") == "false":
            checking = "ask" if _is_before_7_6() else "accept-new"
            options += ["-o", f"StrictHostKeyChecking={checking}"]
        return options

    def _command(self, *options: str, batch: bool = True) -> list[str]:
        return [*_ssh(self._hop.jumps, batch), *options, *self._login_options(), "--", self.login.host]

    def _login_options(self) -> list[str]:
        """Returns the ssh options for the login settings in the inventory, such as user, port and key."""
        login = self.login
        if login.key and not Path(login.key).is_file():
            raise BadInput(f"the key {login.key} is not a file; correct `key` in the inventory")

        options = []
        for flag, value in (("-l", login.user), ("-p", login.port), ("-i", login.key), ("-J", login.jump)):
            if value:
                options += [flag, str(value)]
        if login.key:
            options += ["-o", "IdentitiesOnly=yes"]
        if login.forward_agent is not None:
            options.append("-A" if login.forward_agent else "-a")
        return options


def _ssh(jumps: Sequence[ssh_route.Hop] = (), batch: bool = True) -> list[str]:
    """Returns the start of an `ssh` command, with a configuration file that shares logins to the jump
    hosts.
    """
    # The rules are reversed so that, of two jump hosts with the same name, the later one counts.
    forced = [hop for hop in reversed(jumps) if hop.needs_own_socket]
    text = _CONFIG.format(
        batch="yes" if batch else "no",
        home=pwd.getpwuid(os.getuid()).pw_dir,  # where ssh itself looks, whatever HOME says
        forced=_socket_rules(forced),
        default=_socket_rules(jumps[:1]),
    )
    config = _folder() / f"config-{_digest(text)}"
    if not config.exists():
        file_io.write(config, text.encode())
    return ["ssh", "-F", str(config)]


def _socket_rules(hops: Iterable[ssh_route.Hop]) -> str:
    """Returns the ssh_config lines that give each of these hosts its own control socket."""
    return "".join(f'Match originalhost "{hop.name}"\nControlPath {_socket_for(hop)}\n' for hop in hops)


def _socket_for(hop: ssh_route.Hop, agent: str = "") -> str:
    return f"{_folder()}/%C-{_digest(hop.route + agent)}"


def _folder() -> Path:
    """Returns the user's private folder for control sockets and generated ssh configuration files."""
    try:
        return paths.private(paths.private(paths.user_tmp()) / "ssh")
    except Refusal as error:
        raise Error(str(error)) from None


def _env_without_prompts() -> dict[str, str]:
    return os.environ | {"SSH_ASKPASS_REQUIRE": "never"}


@cache
def _is_before_7_6() -> bool:
    output = subprocess.run(["ssh", "-V"], capture_output=True, text=True, timeout=30).stderr
    return bool(re.match(r"OpenSSH_([1-6]\.|7\.[0-5])", output))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def connect(login: Login) -> fabric.Connection:
    """Returns a Fabric connection for the login, without opening a session yet."""
    return Local(login) if login.host == LOCAL else OpenSSH(login)
