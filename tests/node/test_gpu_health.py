"""What a node learns of its GPUs' health from nvidia-smi."""

import getpass
import os
import random

import pytest

from clusterctl.node import Refusal
from clusterctl.node.gpus import gpu_health
from tests.lab import vendors
from tests.lab.vendors import H100, gpu_uuid, saying, smi

NEW, OLD = "580.65.06", "470.256.02"
TOLD = {
    None: ("", ""),
    "ecc": ("uncorrectable ECC errors", ""),
    "remap": ("a row remap is pending", ""),
    "reset": ("needs a reset", ""),
    "lost": ("off the bus", ""),
    "throttled": ("", "throttled by heat"),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpu_health, "on_bus", lambda: 0)

    def write(text):
        (tmp_path / "nvidia-smi").write_text(text)
        (tmp_path / "nvidia-smi").chmod(0o755)

    return write


@pytest.mark.parametrize("driver", [NEW, OLD])
def test_every_gpu_is_reported_with_its_own_fault_and_users(install, driver):
    draw = random.Random(17)
    for kinds in [list(TOLD), ["lost"], *(draw.choices(list(TOLD), k=4) for _ in range(3))]:
        busy = draw.randrange(len(kinds))
        faults = {index: kind for index, kind in enumerate(kinds) if kind}
        install(smi([H100] * len(kinds), driver, {busy: os.getpid()}, faults))
        user = {"pid": os.getpid(), "user": getpass.getuser(), "name": "python3", "memory": "9000 MiB"}
        assert gpu_health.read() == [
            {
                "index": index,
                "uuid": "" if kind == "lost" else gpu_uuid(index),
                "fault": TOLD[kind][0],
                "warning": TOLD[kind][1],
                "users": [user] if index == busy and kind != "lost" else [],
            }
            for index, kind in enumerate(kinds)
        ]


def test_the_desktop_and_what_the_variable_names_are_not_users(install, monkeypatch):
    programs = ["/usr/libexec/gnome-remote-desktop-daemon", "/opt/a/viewer --size=1, 2", "[Not Found]"]
    install(smi([H100] * 3, users={index: (1, program) for index, program in enumerate(programs)}))

    def names():
        return [user["name"] for gpu in gpu_health.read() for user in gpu["users"]]

    assert names() == ["viewer", "unknown"]
    monkeypatch.setenv("CLUSTERCTL_GPU_IGNORE", "other, viewer,")
    assert names() == ["gnome-remote-desktop-daemon", "unknown"]


def test_no_driver_is_no_gpus_and_a_failed_one_is_refused(install, monkeypatch):
    assert gpu_health.read() == []
    install(saying(*vendors.NOT_LOADED))
    assert gpu_health.read() == []
    gpu_health.watch(pytest.fail)
    monkeypatch.setattr(gpu_health, "on_bus", lambda: 1)
    for script, words in [
        (saying(*vendors.NOT_LOADED), "couldn't communicate"),
        (saying(*vendors.MISMATCH), "version mismatch"),
        (saying(255, vendors.LOST), "device handle"),
    ]:
        install(script)
        with pytest.raises(Refusal, match=words):
            gpu_health.read()
    install("#!/bin/sh\nexec /bin/sleep 600\n")
    with pytest.raises(Refusal, match="did not answer"):
        gpu_health.read(0.1)


def test_each_failure_and_recovery_is_logged_once(install, monkeypatch):
    healthy, failed = smi([H100] * 2), smi([H100] * 2, faults={1: "ecc"})
    later, lines = iter([failed, failed, saying(*vendors.MISMATCH), failed, healthy]), []
    install(healthy)
    clock = type("Clock", (), {"sleep": staticmethod(lambda _: install(next(later)))})
    monkeypatch.setattr(gpu_health, "time", clock)
    with pytest.raises(StopIteration):
        gpu_health.watch(lines.append)
    assert [line.partition(' "')[0] for line in lines] == [
        "GPU 1: uncorrectable ECC errors",
        "the GPU driver: nvidia-smi says",
        "the GPU driver is healthy again",
        "GPU 1 is healthy again",
    ]


def test_a_gpu_that_the_driver_calls_unusable_has_a_fault(install):
    install(smi([H100] * 5, faults=dict(enumerate(["drain", "reboot", "prohibited", "fabric"]))))
    assert [gpu["fault"] for gpu in gpu_health.read()] == [
        "needs a reset",
        "needs a reboot of the node",
        "its compute mode is Prohibited",
        "its NVLink fabric is not ready",
        "",
    ]


@pytest.mark.parametrize("driver", [NEW, OLD])
def test_an_exclusive_gpu_admits_one_process_unless_mps_runs(install, monkeypatch, tmp_path, driver):
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    install(smi([H100] * 2, driver, faults={0: "exclusive"}))
    assert [(gpu["fault"], gpu.get("exclusive")) for gpu in gpu_health.read()] == [
        ("", True),
        ("", None),
    ]
    (tmp_path / "control").touch()
    assert not any(gpu.get("exclusive") for gpu in gpu_health.read())


def test_memory_that_no_listed_process_explains_is_a_hidden_users(install):
    faults = {0: "hidden", 1: "desktop", 2: "hidden"}
    install(smi([H100] * 4, users={2: (1, "/usr/bin/Xorg"), 3: "[N/A]"}, faults=faults))
    assert [[(user["name"], user["memory"]) for user in gpu["users"]] for gpu in gpu_health.read()] == [
        [("hidden", "30000 MiB")],
        [],
        [("hidden", "21000 MiB")],
        [("hidden", "9000 MiB")],
    ]
    assert not any(gpu["users"] for gpu in gpu_health.read(ignore="Xorg,hidden"))


@pytest.mark.parametrize("status", [0, 255])
def test_a_failed_query_of_the_processes_is_not_an_empty_list(install, status):
    failure = f'if "compute-apps" in sys.argv[1]: print("Unknown Error"); sys.exit({status})'
    install(smi([H100]).replace("import sys\n", f"import sys\n{failure}\n"))
    with pytest.raises(Refusal, match="Unknown Error"):
        gpu_health.read()
