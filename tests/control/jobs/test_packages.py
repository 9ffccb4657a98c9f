"""A job's `pip`: its local files travel with it, and Ray installs them on every node."""

import re

import pytest

from clusterctl.common.config.job import Job
from clusterctl.control.jobs import pack, packages
from clusterctl.errors import BadInput
from tests.control.runtimes.kit import OFFLINE, prepared, wheel

WHEEL = "own-1.0-py3-none-any.whl"
THERE = "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/inputs/pip/SUM"


def for_ray(gathered):
    return [re.sub(r"\b[0-9a-f]{12}\b", "SUM", line) for line in packages.runtime_env(gathered.job)["pip"]]


@pytest.mark.parametrize(
    ("line", "given"),
    [
        (f"my dist/{WHEEL}", f"{THERE}/{WHEEL}"),
        (f"./my dist/{WHEEL}[fast] ; os_name == 'posix'", f"{THERE}/{WHEEL}[fast] ; os_name == 'posix'"),
        (f"own[fast] @ file://HERE/my%20dist/{WHEEL}", f"{THERE}/{WHEEL}[fast]"),
        ("--find-links=my dist", f"--find-links {THERE}/my_dist"),
        ("-c my dist/more.txt", f"-c {THERE}/more.txt"),
        ("-r my dist/more.txt", f"{THERE}/{WHEEL}"),
        (f"node:~/{WHEEL}", f"${{HOME}}/{WHEEL}"),
        (f"own @ node:/opt/{WHEEL}", f"/opt/{WHEEL}"),
        (f"/on/the/nodes/{WHEEL}", None),
        (f"own @ https://files.example/{WHEEL}#sha256=00", None),
        ("own @ git+https://git.example/lab/own.git", None),
        ("-e git+ssh://git@git.example/lab/own.git#egg=own", None),
        ("--index-url https://index.example/simple", None),
        ("backports.zip>=1; os_name == 'posix'", None),
        ("six==1.16.0 --hash=sha256:00", None),
    ],
)
def test_each_kind_of_line_reaches_pip_and_again_on_a_resume(tmp_path, line, given):
    wheel(tmp_path / "my dist", "own")
    (tmp_path / "my dist/more.txt").write_text(f"{WHEEL}  # beside this file\n-r more.txt\n")
    first = pack.gather(Job(pip=[line.replace("HERE", str(tmp_path))]), tmp_path)
    assert for_ray(first) == [given or line]
    for name, file in first.files.items():
        if name.startswith("inputs/"):
            (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "code" / name).write_bytes(file.read_bytes())
    again = pack.gather(first.job, tmp_path / "code")
    assert (again.job.pip, again.files.keys()) == (first.job.pip, first.files.keys())


@pytest.mark.parametrize(
    ("line", "words"),
    [(f"dist/{WHEEL}", "there is no"), ("-e .", "pip wheel --no-deps ."), ("-f .", "holds no wheel")],
)
def test_what_cannot_travel_is_refused(tmp_path, line, words):
    with pytest.raises(BadInput, match=words):
        pack.gather(Job(pip=[line]), tmp_path)


def test_a_large_wheel_goes_over_ssh(tmp_path, monkeypatch):
    monkeypatch.setattr(pack, "BULK_BYTES", 10)
    gathered = pack.gather(Job(pip=[wheel(tmp_path, "own").name]), tmp_path, "~/inputs")
    assert for_ray(gathered) == [f"${{HOME}}/inputs/SUM/{WHEEL}"]
    assert gathered.bulk == {gathered.job.pip[0].removeprefix("node:"): tmp_path / WHEEL}


@pytest.mark.slow
def test_local_wheels_are_installed_in_a_built_runtime_with_no_route_out(make_lab):
    lab = make_lab(2, runtime=None, shared_home=True)
    prepared(lab, "ray")
    next(lab.shared.glob("wheels/pip-*")).unlink()
    lab.inventory(runtime={"preset": "ray"})
    lab.run("up", env=OFFLINE)
    code = "import own, helper, os, ray; print('got', own.WORD, os.uname()[1])"
    job = {"engine": "command", "command": f'python -c "{code}"', "needs": {"workers": 2, "cpus": 2}}
    lab.write("job.toml", job | {"pip": "requirements.txt", "per_worker": True})
    lab.write("requirements.txt", f"/mnt/shared/dist/{WHEEL}\nhelper-1.0-py3-none-any.whl\n")
    helper = wheel(lab.home, "helper")

    def built(word):
        return wheel(
            lab.shared / "dist", "own", needs=["helper", "ray"], files={"own.py": f"WORD = {word!r}"}
        )

    def words(*arguments):
        run = lab.json("submit", *arguments)["id"]
        return run, set(re.findall(r"got (.*)", (lab.run_dir(run) / "log.txt").read_text()))

    built("one")
    first, said = words("job.toml")
    assert said == {"one n1", "one n2"}
    own = built("two")  # the same name and version
    assert words("job.toml")[1] == {"two n1", "two n2"}
    own.unlink()
    helper.unlink()
    lab.run("down")
    lab.run("up")
    assert words("--resume", first)[1] == {"one n1", "one n2"}
    assert (lab.run_dir(first) / "log.txt").read_text().count("got one") == 4
    assert lab.packets_to_outside() == 0
