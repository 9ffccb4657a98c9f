"""Each way of logging in, against an sshd that is set up that way."""

import io
import re

import pexpect
import pytest

from tests.lab.lab import CONTROL, REPO
from tests.lab.machine import run

WORDS = "correct horse"
OTP_KEY = "3132333435363738393031323334353637383930"


@pytest.fixture
def lab(make_lab):
    return make_lab(2)


def works(lab, **options):
    """`down` logs in to every node and runs our code there, and needs no Ray."""
    return lab.json("down", **options)["stopped"] == []


def at_terminal(lab, *arguments, answers=()):
    """Answers each expected question in turn. Any other question times out."""
    command = lab.argv(*arguments, env={"TERM": "dumb"})
    child = pexpect.spawn(command[0], command[1:], encoding="utf-8", timeout=120)
    child.logfile_read = io.StringIO()
    for question, answer in answers:
        child.expect(question)
        child.sendline(answer)
    child.expect(pexpect.EOF)
    child.close()
    return child.exitstatus, child.logfile_read.getvalue()


def with_agent(lab):
    lab.laptop.sh(
        "ssh-agent -a /tmp/agent >/dev/null && SSH_AUTH_SOCK=/tmp/agent ssh-add -q && mv "
        ".ssh/id_ed25519 hidden"
    )
    return {"SSH_AUTH_SOCK": "/tmp/agent"}


def test_a_named_key(lab):
    lab.laptop.sh("mv .ssh/id_ed25519 'my key'")
    assert lab.run("down", code=1).stderr.count("it refused the login") == 2
    lab.inventory(ssh={"key": "~/my key"})
    assert works(lab)
    lab.inventory(ssh={"key": "no-key"})
    assert "the key /home/ada/no-key is not a file" in lab.run("down", code=2).stderr


def test_a_key_with_a_passphrase(lab):
    lab.laptop.sh(f"ssh-keygen -qp -a 1 -N '{WORDS}' -P '' -f .ssh/id_ed25519")
    assert at_terminal(lab, "down", answers=[("passphrase", WORDS)] * 2)[0] == 0


def test_an_agent_which_is_forwarded_only_on_request(lab):
    agent = with_agent(lab)
    assert "Could not open" in lab.run("exec", "--", "ssh-add -l", env=agent, code=1).output
    lab.inventory(ssh={"forward_agent": True})
    assert "ED25519" in lab.run("exec", "--", "ssh-add -l", env=agent).stdout
    # Only the user's files: a checkout under /tmp shows its libraries there.
    search = "find /home/ada /tmp -user ada -type f -exec grep -l 'PRIVATE KEY' {} +"
    assert "/home/ada/hidden" in lab.laptop.sh(search, check=False).stdout
    assert not any(node.sh(search, check=False).stdout for node in lab.hosts.values())


def test_a_login_node_that_has_only_a_forwarded_agent(make_lab):
    lab = make_lab(2, control_on_nodes=True)
    lab["n1"].write(".ssh/known_hosts", (lab.home / ".ssh/known_hosts").read_text())
    lab.inventory(["n2"], nodes={"n2": {"host": lab["n2"].ssh_ip}})
    lab["n1"].write("inventory.toml", (lab.home / "inventory.toml").read_text())
    agent = with_agent(lab)
    assert lab.laptop.sh(f"ssh n1 {CONTROL}/bin/clusterctl down", env=agent, check=False).returncode == 1
    assert (
        "Nothing of cluster lab"
        in lab.laptop.sh(f"ssh -A n1 {CONTROL}/bin/clusterctl down", env=agent).stdout
    )


def test_certificates_for_the_user_and_the_hosts(lab):
    authority = lab.root / "authority"
    run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", authority])
    public = authority.with_suffix(".pub").read_text()
    run(["ssh-keygen", "-qs", authority, "-I", "ada", "-n", "ada", lab.root / "ada-key.pub"])
    lab.laptop.write(".ssh/signed", (lab.root / "ada-key-cert.pub").read_text())
    lab.laptop.write(".ssh/config", "CertificateFile ~/.ssh/signed\n")
    lab.laptop.write(".ssh/known_hosts", f"@cert-authority n* {public}")
    for node in lab.hosts.values():
        run(
            [
                "ssh-keygen",
                "-qs",
                authority,
                "-h",
                "-I",
                node.name,
                "-n",
                node.name,
                node.disk / "etc/host_key.pub",
            ]
        )
        node.write_etc("users.pub", public)
        node.sshd(
            "TrustedUserCAKeys /mnt/etc/users.pub",
            "AuthorizedKeysFile none",
            "HostCertificate /mnt/etc/host_key-cert.pub",
        )
    assert works(lab)


def test_jump_hosts_from_the_inventory_and_from_an_included_config(make_lab):
    lab = make_lab(3)
    known = "".join(f"{node.ip} {node.host_key}\n" for node in lab.hosts.values())
    lab.laptop.write(".ssh/known_hosts", (lab.home / ".ssh/known_hosts").read_text() + known)
    lab.inventory(["n1", "n2"], ssh={"jump": "n1"}, nodes={"n2": {"host": lab["n2"].ip}})
    assert works(lab)
    lab.laptop.write(".ssh/config", "Include lab.d/*\nRequestTTY force\nRemoteCommand tmux\n")
    lab.laptop.write(
        ".ssh/lab.d/far", f"Match originalhost far\n HostName {lab['n3'].ip}\n ProxyJump n1,{lab['n2'].ip}\n"
    )
    lab.inventory(["n3"], nodes={"n3": {"host": "far"}})
    assert works(lab)
    assert f"from {lab['n2'].ip}" in (lab["n3"].disk / "etc/sshd.log").read_text()


def test_many_hosts_behind_a_jump_host_that_takes_one_login_at_a_time(make_lab):
    lab = make_lab(5)
    lab["n1"].sshd("MaxStartups 1")
    lab.laptop.write(".ssh/config", "Host 198.18.0.*\n ProxyJump n1\n")
    names = list(lab.hosts)[1:]
    lab.inventory(names, nodes={name: {"host": lab[name].ssh_ip} for name in names})
    assert works(lab)


def test_a_login_that_the_user_holds_open_is_used_and_left_open(lab):
    lab.laptop.write(".ssh/config", "ControlPath ~/.ssh/%h.sock\n")
    lab.laptop.sh("for n in n1 n2; do ssh -MNf $n >/dev/null 2>&1; done; rm .ssh/id_ed25519")
    assert works(lab)
    lab.laptop.sh("ssh -O check n1")


def test_a_password_and_a_code_are_asked_once_on_strict_and_noisy_hosts_with_one_home(make_lab):
    lab = make_lab(2, shared_home=True)
    n1, n2 = lab.hosts.values()
    strict = ["AllowTcpForwarding no", "AllowStreamLocalForwarding no", "MaxSessions 1"]  # and no SFTP
    n1.set_login("/usr/bin/tcsh", run(["openssl", "passwd", "-6", "-stdin"], input=WORDS).stdout.strip())
    n1.sshd("PasswordAuthentication yes", "PubkeyAuthentication no", *strict)
    n1.write(".cshrc", "echo '{\"welcome\": 1}'; seq 50000; seq 50000 > /dev/stderr; printf 'no newline'\n")
    n2.write_etc("codes", f"HOTP ada - {OTP_KEY}\n")
    n2.write_etc(
        "pam",
        "auth required pam_oath.so usersfile=/mnt/etc/codes\naccount required pam_permit.so\nsession "
        "required pam_permit.so\n",
    )
    n2.sh("mount --bind /mnt/etc/pam /etc/pam.d/sshd", user="root")
    n2.sshd(
        "UsePAM yes",
        "KbdInteractiveAuthentication yes",
        "AuthenticationMethods publickey,keyboard-interactive",
        *strict,
    )
    assert "only at a terminal" in lab.run("up", code=1).stderr

    code = run(["oathtool", OTP_KEY]).stdout.strip()
    status, said = at_terminal(lab, "up", answers=[("n1's password", WORDS), ("One-time password", code)])
    assert status == 0, said
    lab.write("job.toml", {"engine": "command", "command": "echo done"})
    lab.run("submit", "job.toml")
    lab.run("fetch", "last", "out")
    assert (lab.home / "out/log.txt").read_text() == "done\n"
    assert lab.json("down")["stopped"] == ["n1", "n2"]


@pytest.mark.parametrize(("shell", "rc"), [("fish", ".config/fish/config.fish"), ("zsh", ".zshenv")])
def test_any_login_shell(make_lab, shell, rc):
    lab = make_lab(1)
    lab["n1"].set_login(f"/usr/bin/{shell}")
    lab["n1"].write(rc, "echo hello; touch ~/greeted\n")
    assert works(lab)
    assert (lab["n1"].home / "greeted").exists()


def test_an_unknown_host_key_is_shown_for_consent(lab):
    lab.laptop.sh("ssh-keygen -R n2")
    assert "n2: its host key is not known" in lab.run("down", code=1).stderr
    assert at_terminal(lab, "down", answers=[("continue connecting", "no")])[0] == 1
    status, said = at_terminal(lab, "down", answers=[("continue connecting", "yes")])
    assert status == 0
    assert run(["ssh-keygen", "-lf", lab["n2"].disk / "etc/host_key.pub"]).stdout.split()[1] in said
    assert works(lab)


@pytest.mark.parametrize("config", ["", "StrictHostKeyChecking no\n"])
def test_a_changed_host_key_stops_everything_before_anything_is_sent(lab, config):
    lab.laptop.write(".ssh/config", config)
    lab["n2"].new_host_key()
    lab["n2"].sshd()
    assert "n2: its host key has changed" in lab.run("up", code=1).stderr
    assert "Accepted" not in (lab["n2"].disk / "etc/sshd.log").read_text()
    assert not (lab["n1"].home / ".clusterctl").exists()


def test_a_fabfile_runs_the_tasks_over_a_stock_connection(lab):
    lab.write("fabfile.py", (REPO / "examples/fabfile.py").read_text())
    lab.laptop.install("ssh", "#!/bin/sh\nexit 255\n")  # so only Paramiko can get in
    fab = f"{CONTROL}/bin/fab -H n1"
    assert re.search("n1: alive\nn2: alive\nFilesystem", lab.laptop.sh(f"{fab} up disk").stdout)
    (lab.laptop.disk / "bin/ssh").unlink()
    assert "Stopped n1, n2" in lab.laptop.sh(f"{CONTROL}/bin/fab status down").stdout
    lab["n2"].new_host_key()
    lab["n2"].sshd()
    assert "its host key has changed" in lab.laptop.sh(f"{fab} up", check=False).stderr
