"""Duetto and its peers behind one interface. Each gets two slots, and keeps its jobs' output in files."""

import os
import random
import shlex
import shutil
import signal
import string
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.isolation import other_processes
from tests.support.service import Service, eventually

SLOTS = 2
_LONGEST_WAIT = 120
BIN = Path(sys.executable).parent


@dataclass
class Contender:
    submit: Callable[[list[str]], object]
    run_many: Callable[[int], object]  # returns when so many runs of `true` have ended
    status_command: Callable[[], object] | None = None
    run_different: Callable[[int], object] | None = None  # Likewise, but no two jobs have one name or command.


class StartProbe:
    """A command that tells us, through a pipe, the moment it runs."""

    def __init__(self, folder: Path) -> None:
        self._pipe = folder / "probe"
        os.mkfifo(self._pipe)
        self.command = ["sh", "-c", f": > {shlex.quote(str(self._pipe))}"]

    def wait(self) -> None:
        signal.alarm(_LONGEST_WAIT)  # ends the benchmark, if a peer has dropped the job
        self._pipe.read_bytes()
        signal.alarm(0)


def two_slot_topology(folder: Path) -> Path:
    path = folder / "topology.yaml"
    path.write_text(f"nodes: [{{name: {os.uname().nodename}, cpus: {SLOTS}}}]")
    return path


@contextmanager
def duetto(folder: Path, probe: StartProbe, *words: str) -> Iterator[Contender]:
    """With `run_as=submitter` among the words, the jobs are those of the account `nobody`."""
    with Service(folder, "--topology", two_slot_topology(folder), *words) as service, service.client() as admin:
        is_shared = "run_as=submitter" in words
        client = service.client(admin.create_token("nobody")["secret"]) if is_shared else admin

        def run(jobs: list[dict[str, Any]]) -> None:
            ended = client.wait(client.submit_many(jobs))
            assert all(job.state == "succeeded" for job in ended), {job.reason for job in ended}

        def run_different(count: int) -> None:
            run([{"command": ["true", word], "name": word, "cwd": "/"} for word in _new_words(count)])

        status = [BIN / "duetto", "status", str(client.submit(["true"], cwd="/"))]
        with client:
            yield Contender(
                client.submit,
                lambda count: run([{"command": ["true"], "cwd": "/"}] * count),
                lambda: _run(status, service.env),
                run_different,
            )


@contextmanager
def bare_spawn(folder: Path, probe: StartProbe) -> Iterator[Contender]:
    """Bare spawning, with no queue and no output kept. No system can be faster."""
    environment = dict(os.environb)

    def spawn(command: list[str]) -> None:
        os.posix_spawn(programs[command[0]], command, environment)

    def run_many(count: int) -> None:
        for started in range(count + SLOTS):
            if started >= SLOTS:
                os.wait()
            if started < count:
                spawn(["true"])

    programs = {name: str(shutil.which(name)) for name in ("true", "sh")}
    yield Contender(spawn, run_many)
    with suppress(ChildProcessError):
        while True:
            os.wait()


@contextmanager
def hyperqueue(folder: Path, probe: StartProbe) -> Iterator[Contender]:
    """Its in-process cluster, with no journal, and one output file for each job, as Duetto has."""
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    def submit(command: list[str], before: Sequence[str | None] = ()) -> None:
        job = Job(default_workdir=folder)
        for word in before:
            job.program(["true", word] if word else ["true"], name=word, priority=1, stderr=None)
        job.program(command, stderr=None)
        client.submit(job)

    def run(words: Sequence[str | None]) -> None:
        submit(probe.command, words[1:])  # its own wait polls once a second, so the last job is the probe
        probe.wait()

    with LocalCluster(str(folder), WorkerConfig(cores=SLOTS)) as cluster:
        client = cluster.client()
        yield Contender(submit, lambda count: run([None] * count), None, lambda count: run(_new_words(count)))


@contextmanager
def ray_jobs(folder: Path, probe: StartProbe) -> Iterator[Contender]:
    """A stock head. It tries to reach cloud metadata addresses, so it runs only inside `isolate`'s namespaces."""
    assert not other_processes()
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # its presence skips the look-up
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "disabled",
    }
    address = "http://127.0.0.1:8265"

    def call(path: str, body: object = None) -> Any:
        import requests

        reply = requests.request("POST" if body else "GET", f"{address}/api/jobs/{path}", json=body, timeout=120)
        reply.raise_for_status()
        return reply.json()

    def submit(command: list[str]) -> str:
        return str(call("", {"entrypoint": shlex.join(command), "entrypoint_num_cpus": 1})["submission_id"])

    def run_many(count: int) -> None:
        for job in [submit(["true"]) for _ in range(count)]:
            while (state := call(job)["status"]) != "SUCCEEDED":
                assert state in ("PENDING", "RUNNING"), state
                time.sleep(0.1)

    def first_job() -> str | None:
        with suppress(OSError):
            return submit(["true"])
        return None

    try:
        _run([BIN / "ray", "start", "--head", f"--num-cpus={SLOTS}", f"--temp-dir={folder}"], environment)
        status = [BIN / "ray", "job", "status", "--address", address, str(eventually(first_job))]
        yield Contender(submit, run_many, lambda: _run(status, environment))
    finally:
        for process in other_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _new_words(count: int) -> list[str]:
    return ["".join(random.choices(string.ascii_lowercase, k=12)) for _ in range(count)]


def _run(command: list[Any], environment: dict[str, str]) -> None:
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
