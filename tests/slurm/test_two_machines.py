"""Slurm's commands across two network namespaces, for a user with an account of her own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.service import eventually
from tests.support.shared_cluster import SharedCluster


class Alice:
    def __init__(self, cluster):
        self.cluster, self.home = cluster, cluster.home("alice")
        for program in Path(__file__).with_name("programs").glob("with_*.py"):
            os.chmod(shutil.copy(program, self.home), 0o644)  # noqa: PTH101
        self.commands = cluster.run("alice", "slurm", "path").stdout.strip()

    def shell(self, script):
        return self.cluster.shell("alice", f"export PATH={self.commands}:$PATH OMP_NUM_THREADS=1\n{script}").stdout

    def submit(self, script):
        return int(self.shell(f"sbatch --parsable <<'END'\n#!/bin/bash\n{script}\nEND"))

    def text(self, name):
        return (self.home / name).read_text() if (self.home / name).exists() else ""

    def outcomes(self, job):
        return [attempt["outcome"] for attempt in self.cluster.wait("alice", job)["history"]]


@pytest.fixture(scope="module")
def alice(tmp_path_factory, only_if_slow):
    with SharedCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield Alice(cluster)


def test_srun_starts_torchrun_on_both_machines(alice):
    job = alice.submit("""
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=2 --gres=gpu:2 --output=torchrun.out
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" --rdzv-id "$SLURM_JOB_ID" \\
  --rdzv-backend c10d --rdzv-endpoint "$first:29500" --rdzv-conf join_timeout=250,read_timeout=250 with_torchrun.py
""")
    assert alice.outcomes(job) == ["succeeded"], alice.text("torchrun.out")
    sums = sorted(line for line in alice.text("torchrun.out").splitlines() if " has 10 " in line)
    assert sums == ["far has 10 from 4"] * 2 + ["head has 10 from 4"] * 2


@pytest.mark.timeout(900)
def test_lightning_finds_its_ranks_and_requeues_itself(alice):
    # Alice cannot store compiled modules, so each of her four processes would compile them all again.
    subprocess.run([sys.executable, "-E", "-c", "import lightning"], check=True)
    job = alice.submit("""
#SBATCH --nodes=2 --ntasks-per-node=1 --time=60 --signal=SIGUSR1@600 --open-mode=append --output=lightning.out
srun python with_lightning.py
""")
    eventually(
        lambda: all(alice.text(f"training-{rank}") for rank in (0, 1)) or "error" in alice.text("lightning.out"), 240
    )
    alice.shell(f"scontrol update JobId={job} TimeLimit=10")  # Its warning is now due.
    assert alice.outcomes(job) == ["requeued", "succeeded"], alice.text("lightning.out")
    for rank in (0, 1):
        result = json.loads(alice.text(f"result-{rank}"))
        assert result.pop("first_step") > 0  # It went on from the checkpoint.
        assert result == {"environment": "SLURMEnvironment", "world": 2, "node": rank}


def test_a_step_goes_on_through_a_restart_and_the_next_one_waits_for_it(alice):
    job = alice.submit("""
#SBATCH --nodes=2 --output=restart.out
srun sh -c 'touch started-$SLURM_PROCID; until [ -e go ]; do sleep 0.1; done; echo "$(whoami) on $(hostname)"' &
until [ -e go ]; do sleep 0.1; done
srun --overlap -N1 -n1 -w far echo second step
wait
""")
    eventually(lambda: all((alice.home / f"started-{rank}").exists() for rank in (0, 1)))
    alice.cluster.stop()
    (alice.home / "go").touch()
    alice.cluster.start()
    assert alice.outcomes(job) == ["succeeded"], alice.text("restart.out")
    assert sorted(alice.text("restart.out").splitlines()) == ["alice on far", "alice on head", "second step"]


@pytest.mark.skipif(not shutil.which("NPopenmpi"), reason="needs Debian's netpipe-openmpi, a small MPI program")
def test_mpirun_finds_the_jobs_nodes_and_its_ranks_exchange_messages(alice):
    job = alice.submit("""
#SBATCH --nodes=2 --ntasks-per-node=1 --output=mpi.out
mpirun.openmpi NPopenmpi -l 1 -u 1 -p 0 -n 1 -o mpi.times
""")
    assert alice.outcomes(job) == ["succeeded"], alice.text("mpi.out")
    assert {"0: head", "1: far"} <= set(alice.text("mpi.out").splitlines())
    assert alice.text("mpi.times").split()[0] == "1"  # A message of one byte went there and back.
