"""Steps that need root, with the real sudo, apt and nftables. Private mounts keep this machine as it is."""

import shutil
import subprocess

import pexpect
import pytest

from tests.control.runtimes.kit import settles

PASSWORD = "open 'sesame'"
PRIVATE = "/etc/security/limits.d /var/lib/sudo /etc/apt /var/lib/apt /var/cache/apt /var/lib/dpkg /var/log"
APT = """
mkdir -p /etc/apt/{apt.conf.d,preferences.d} /run/repo/tool/{DEBIAN,mnt} /var/lib/dpkg/{info,updates}
touch /var/lib/dpkg/status; cd /run/repo; touch tool/mnt/tool
printf '%s: %s\\n' Package tool Version 1 Architecture all Maintainer a Description b > tool/DEBIAN/control
dpkg-deb -b tool tool.deb
{ cat tool/DEBIAN/control; echo Filename: ./tool.deb; echo Size: $(stat -c %s tool.deb)
  echo SHA256: $(sha256sum < tool.deb | cut -c -64); } > Packages
echo 'deb [trusted=yes] file:/run/repo ./' > /etc/apt/sources.list
"""


def allow(node, rule):
    node.write_etc("sudoers", f"Defaults !lecture, !syslog\n{rule}\n")


@pytest.fixture(scope="module")
def shared_lab(make_module_lab):
    if not shutil.which("sudo") or not shutil.which("apt-get"):
        pytest.skip("needs sudo and apt; run `make system-packages`")
    lab = make_module_lab(2, runtime=None)
    hashed = subprocess.check_output(["openssl", "passwd", "-6", PASSWORD], text=True).strip()
    for node in lab.hosts.values():
        node.set_login(password_hash=hashed)
        allow(node, "")
        script = f"set -e; for at in {PRIVATE}; do mount -t tmpfs -o mode=755 none $at; done"
        node.sh(f"{script}; mount --bind /mnt/etc/sudoers /etc/sudoers; {APT}", user="root")
    return lab


@pytest.fixture
def lab(shared_lab):
    for node in shared_lab.hosts.values():
        allow(node, "ada ALL=(ALL) NOPASSWD: ALL")
    return shared_lab


def test_limits_settle(lab):
    lab.run("play", "limits", "--check")
    assert not lab["n1"].sh("ls /etc/security/limits.d").stdout
    settles(lab, "limits")
    assert lab["n1"].sh("stat -c '%U %a' /etc/security/limits.d/*").stdout == "root 644\n"


def test_root_may_not_sync_over_a_users_home(lab):
    lab.write("few/file", "")
    lab.write("book.toml", {"steps": [{"sync": "few", "to": "/home/ada", "sudo": True}]})
    assert "would delete all else" in lab.run("play", "book.toml", code=1).output
    assert (lab["n1"].home / ".ssh").exists() and not (lab["n1"].home / "file").exists()


def test_system_packages_settle_and_then_need_no_root(lab):
    lab.write("book.toml", {"steps": [{"system": ["tool"], "sudo": True}]})
    settles(lab, "book.toml")
    assert lab["n2"].sh("ls /mnt/tool").stdout
    allow(lab["n1"], "")
    assert lab.json("play", "book.toml")["nodes"]["n1"]["ok"] == 1


def test_the_firewall_opens_to_the_nodes_alone(lab):
    lab.inventory(nodes={"n2": {"ip": None}})
    chain = (
        "type filter hook input priority 0; tcp dport 22 accept; tcp flags syn reject with icmpx no-route;"
    )
    lab["n1"].sh(f"echo 'table inet site {{ chain in {{ {chain} }}; }}' | nft -f -", user="root")

    def passes(machine, ip):
        return "refused" in machine.sh(f"echo >/dev/tcp/{ip}/7", check=False).stderr

    lab.run("play", "firewall", "--check")
    assert not passes(lab["n2"], lab["n1"].ip)
    settles(lab, "firewall")
    assert passes(lab["n2"], lab["n1"].ip)
    assert not passes(lab.laptop, lab["n1"].ssh_ip)


def test_a_password_is_asked_for_once_and_only_at_a_terminal(lab):
    for node in lab.hosts.values():
        allow(node, "ada ALL=(ALL) ALL")
    assert "run this at a terminal" in lab.run("exec", "--sudo", "--", "id", code=1).output
    program, *arguments = lab.argv("exec", "--sudo", "--", "id -un; cat")
    terminal = pexpect.spawn(program, arguments, encoding="utf-8", timeout=60)
    terminal.expect("Password for sudo on n1: ")
    terminal.sendline(PASSWORD)
    output = terminal.read()
    assert terminal.wait() == 0 and output.split() == ["n1,n2", "|", "root"]
