"""A real service, under policies that hang or crash, and with a Ray that is killed or told to stop."""

import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from duetto import DuettoError
from duetto.platform.home import Home
from tests.support.service import Service, eventually, is_running

FAULTY = """
import os, re, sys, time
from duetto.policies.heuristics.greedy import Fifo

FAULTS = {
    "sleeps": lambda: time.sleep(10**6),
    "loops": lambda: [0 for _ in iter(int, 1) if False],
    "holds_the_interpreter": lambda: re.match("(a*)*b", "a" * 99),
    "crashes": lambda: os._exit(1),
    "exits": sys.exit,
}

class Faulty(Fifo):
    def __init__(self, method, fault):
        super().__init__()
        FAULTS[fault]() if method == "__init__" else setattr(self, method, lambda *_: FAULTS[fault]())
"""


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    (folder / "faulty.py").write_text(FAULTY)
    (folder / "policy").mkdir()
    with Service(folder, "--policy", "fifo", "--config-dir", folder, env={"PYTHONPATH": str(folder)}) as service:
        yield service


def switch(service, client, method, fault):
    name = f"{method.strip('_')}-{fault}"
    config = f"{{_target_: faulty.Faulty, method: {method}, fault: {fault}}}"
    (service.home.parent / f"policy/{name}.yaml").write_text(config)
    client.set_policy(name)


@pytest.mark.parametrize(
    ("method", "fault", "cause"),
    [
        ("rank", "holds_the_interpreter", "rank() did not return"),
        ("propose", "loops", "propose() did not return"),
        ("wake_at", "sleeps", "wake_at() did not return"),
        ("rank", "crashes", "died in rank()"),
    ],
)
@pytest.mark.usefixtures("only_if_slow")
def test_a_policy_that_hangs_or_crashes_is_disabled_and_can_be_rolled_back(service, method, fault, cause, request):
    if fault != "sleeps":
        request.getfixturevalue("only_if_slow")
    with service.client() as client:
        with suppress(DuettoError):  # the switch itself may meet the fault
            switch(service, client, method, fault)
        assert client.wait(client.submit(["true"]), timeout=200)[0].state == "succeeded"
        info = client.info()
        assert info["fallbacks"] and cause in "".join(info["warnings"])
        assert client.roll_back_policy() == "fifo"
        assert client.info()["warnings"] == []


def test_a_policy_that_exits_needs_no_restart(service):
    with service.client() as client:
        scheduler = client.info()["scheduler_pid"]
        with pytest.raises(DuettoError, match="exits while it is loaded"):
            switch(service, client, "__init__", "crashes")
        switch(service, client, "propose", "exits")
        assert client.wait(client.submit(["true"]), timeout=200)[0].state == "succeeded"
        assert (client.roll_back_policy(), client.info()["scheduler_pid"]) == ("fifo", scheduler)


def test_rays_folder_is_private(service):
    (raylet,) = service.processes("raylet/raylet")
    folder = next(word for word in raylet.cmdline() if word.startswith("--temp_dir=")).partition("=")[2]
    assert Path(folder).parent.stat().st_mode & 0o777 == 0o700


def test_the_service_outlives_its_ray_driver_and_stops_with_ray_stop(service):
    """`ray stop` sends SIGTERM to the raylet first."""
    with service.client() as client:
        (raylet,) = service.processes("raylet/raylet")
        starts = service.output.read_text().count('"event": "ready"')
        psutil.Process(raylet.ppid()).kill()  # Ray does this to a driver whose raylet has died
        # The old scheduler may answer for a moment longer, so only the log shows that the new one is there.
        eventually(lambda: service.output.read_text().count('"event": "ready"') > starts, 200)
        assert client.wait(client.submit(["true"]), timeout=200)[0].state == "succeeded"
    assert "Ray died" in service.output.read_text()
    family = psutil.Process(service.process.pid).children(recursive=True)
    service.processes("raylet/raylet")[0].send_signal(signal.SIGTERM)
    assert service.process.wait(120) == 0
    assert "ray stop" in service.output.read_text()
    eventually(lambda: not any(is_running(process.pid) for process in family))


@pytest.mark.parametrize("mode", ["--leave", "--drain"])
def test_down_stops_a_service_that_is_restarting(only_if_slow, tmp_path, mode):
    with Service(tmp_path, "--policy", "fifo") as service:
        service.processes("raylet/raylet")[0].kill()
        service.run("down", mode)
        assert service.process.wait(60) == 0
        assert Home(service.home).holder() is None
