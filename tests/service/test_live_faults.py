"""Real kills, restarts and a really full disk."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from duetto import ExhaustedError, UnavailableError
from duetto.platform.home import Home
from tests.support.service import Service, eventually, is_running

UNTIL_TOLD = ["sh", "-c", "echo $$ >> runs; echo before; until [ -e go ]; do sleep 0.05; done; echo after; exit 7"]


def started(client, folder, **options):
    job = client.submit(UNTIL_TOLD, cwd=folder, **options)
    return job, int(eventually(lambda: (folder / "runs").exists() and (folder / "runs").read_text()))


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("faults"), "--policy", "planner") as service:
        yield service


@pytest.mark.parametrize("victim", ["service", "SchedulerActor", "Worker", "gcs_server", "raylet/raylet"])
def test_after_kill_9_nothing_is_lost_nothing_runs_twice_and_clients_ride_it_out(service, tmp_path, victim):
    with service.client() as client, ThreadPoolExecutor() as pool:
        job, pid = started(client, tmp_path)
        burst = client.submit_many([{"command": ["sh", "-c", "echo >> burst"], "cwd": tmp_path, "after_any": job}] * 20)
        stream = client.stream_logs(job)
        assert next(stream) == b"before\n"
        following, waiting = pool.submit(b"".join, stream), pool.submit(client.wait, [job, *burst])
        try:
            killed = service if victim == "service" else eventually(lambda: service.processes(victim))[0]
            killed.kill()
            assert is_running(pid)
        finally:
            (tmp_path / "go").touch()
        if victim == "service":
            eventually(lambda: not is_running(pid))  # it ends while no service is there
            service.start()
        first, *rest = waiting.result()
        assert (first.state, first.exit_code, first.attempts, following.result()) == ("failed", 7, 1, b"after\n")
        assert {job.state for job in rest} == {"succeeded"}
        assert ((tmp_path / "runs").read_text(), (tmp_path / "burst").read_text()) == (f"{pid}\n", "\n" * 20)
        assert client.submit(["true"]) == burst[-1] + 1
        if victim != "service":  # jobs can end before Ray has been started afresh
            eventually(lambda: set(service.processes(victim)) - {killed})


def test_a_second_service_and_a_restore_are_refused_but_a_backup_is_not(service, tmp_path):
    service.run("backup", tmp_path / "copy.db")
    for words in (["serve"], ["up"], ["restore", tmp_path / "copy.db"]):
        assert "already running" in service.run(*words, status=2).stderr


@pytest.mark.usefixtures("only_if_slow")
def test_up_and_down_leave_drain_or_cancel_and_a_switched_policy_stays(tmp_path):
    service = Service(tmp_path)
    folders = [tmp_path / name for name in ("left", "cancelled")]
    try:
        assert "duetto up" in service.run("info", status=2).stderr
        service.run("up", "--port", "0", "--http-port", "0")
        with service.client() as client:
            client.set_policy("sjf")
            folders[0].mkdir()
            left, pid = started(client, folders[0])
            waiting = client.submit(["true"], after_any=left)
            service.run("down")
            assert is_running(pid)
            with pytest.raises(UnavailableError):
                client.info()

            assert json.loads(service.run("up", "--port", "0", "--http-port", "0", "--json").stdout)["policy"] == "sjf"
            with ThreadPoolExecutor() as pool:
                draining = pool.submit(service.run, "down", "--drain")
                eventually(lambda: client.why(waiting)["code"] == "stopping")
                (folders[0] / "go").touch()
                draining.result()

            service.run("up", "--port", "0", "--http-port", "0", "--policy", "fifo")
            assert client.info()["policy"] == "fifo"
            assert client.wait(waiting)[0].started > client.info()["started"] - 60
            assert (client.status(left).exit_code, client.status(left).attempts) == (7, 1)
            folders[1].mkdir()
            _, pid = started(client, folders[1])
            service.run("down", "--cancel")
            assert not is_running(pid)
    finally:
        for folder in folders:
            folder.mkdir(exist_ok=True)
            (folder / "go").touch()
        service.run("down")

    Home(service.home).store.write_bytes(b"damaged")
    assert "is damaged" in service.run("up", status=2).stderr


def test_a_full_disk_refuses_jobs_loses_nothing_and_recovers(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs the right to make a mount namespace")
    (tmp_path / "home").mkdir()
    small_disk = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@"',
        tmp_path / "home",
    ]

    class OnSmallDisk(Service):
        def _is_ready(self):
            self.home = type(tmp_path)(f"/proc/{self.process.pid}/root{tmp_path}/home")
            return super()._is_ready()

    with OnSmallDisk(tmp_path, "-p", "fifo", prefix=small_disk) as service, service.client() as client:
        job, pid = started(client, tmp_path)
        waiting = client.submit(["echo", "later"], after_any=job)
        with pytest.raises(OSError, match="No space"):
            (service.home / "filler").write_bytes(bytes(17 * 2**20))
        with pytest.raises(ExhaustedError, match="is full"):
            client.submit(["true"])
        (tmp_path / "go").touch()
        eventually(lambda: not is_running(pid))
        os.unlink(service.home / "filler")  # noqa: PTH108
        first, second, new = client.wait([job, waiting, client.submit(["true"])])
        assert (first.exit_code, first.attempts, second.state, new.state) == (7, 1, "succeeded", "succeeded")
