"""A service whose nodes are emulated, with Slurm's commands on the PATH of what the tests run."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.slurm.reference.cases import FIRST_ID, HERE
from tests.support.service import Service


class Slurm:
    """Commands run as the user root, who is no administrator, since the recorded answers name that user."""

    def __init__(self, service, folder):
        self.service, self.folder = service, folder
        commands = service.run("slurm", "path", env={"XDG_CACHE_HOME": str(folder)}).stdout.strip()
        with service.client() as client:
            self.token = client.create_token("root")["secret"]
        self.env = {
            "PATH": f"{commands}:{Path(sys.executable).parent}:/usr/bin:/bin",
            "HOME": str(folder),
            "DUETTO_HOME": str(service.home),
            "DUETTO_TOKEN": self.token,
            "OMP_NUM_THREADS": "1",
        }

    def popen(self, words, env=None, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        return subprocess.Popen([*map(str, words)], cwd=self.folder, env=self.env | (env or {}), text=True, **options)

    def run(self, *words, status=0, env=None):
        with self.popen(words, env) as process:
            try:
                output, errors = process.communicate(timeout=280)
            finally:
                process.kill()
        assert process.returncode == status, (process.returncode, output, errors)
        return subprocess.CompletedProcess(words, status, output, errors)

    def submit(self, script, *options):
        (self.folder / "job.sh").write_text(f"#!/bin/bash\n{script}\n")
        return int(self.run("sbatch", "--parsable", "--output", "out", *options, "job.sh").stdout)

    def text(self, name="out"):
        path = self.folder / name
        return path.read_text() if path.exists() else ""


@pytest.fixture(scope="module")
def slurm_service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    words = ["--topology", HERE / "cluster.yaml", "--policy", "tests.support.moving.Moving"]
    words += ["clients.slurm.resumable=true", "rules.resume.min_run=0"]
    with Service(folder, *words, env={"PYTHONPATH": str(HERE.parents[2])}) as service:
        with service.client() as client:
            padding = client.submit(["true"], array=FIRST_ID - 2, held=True)
            client.cancel(padding)
            client.wait(padding)
            client.delete(padding)
        yield Slurm(service, folder)


@pytest.fixture
def client(slurm_service):
    with slurm_service.service.client() as client:
        yield client


@pytest.fixture
def slurm(slurm_service, client, tmp_path):
    """Each test has a directory of its own, and leaves no job behind."""
    slurm_service.folder = tmp_path
    yield slurm_service
    client.wait(client.cancel_matching(user="*"), timeout=120)
