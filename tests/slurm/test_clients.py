"""Tools that were written for Slurm work unchanged."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.service import eventually

pytestmark = pytest.mark.usefixtures("only_if_slow")

PROGRAMS = Path(__file__).with_name("programs")
SNAKEMAKE = Path(__file__).parents[2] / ".venv/snakemake/bin/snakemake"


@pytest.fixture
def slurm(slurm):
    shutil.copytree(PROGRAMS, slurm.folder, dirs_exist_ok=True)
    return slurm


def test_submitit_runs_a_function_on_two_nodes_an_array_and_a_failure(slurm):
    results = json.loads(slurm.run(sys.executable, "with_submitit.py", "functions").stdout)
    assert results["places"] == [
        {
            "rank": rank,
            "local": rank % 2,
            "node": rank // 2,
            "tasks": 4,
            "hosts": ["node1", "node2"],
            "gpus": str(rank % 2),
        }
        for rank in range(4)
    ]
    assert results["squares"] == [0, 1, 4, 9, 16]
    assert "ZeroDivisionError" in results["failure"]
    assert results["states"] == ["COMPLETED", "COMPLETED", "FAILED"]


def test_submitit_saves_and_requeues_a_job_that_nears_its_limit(slurm, client):
    with slurm.popen([sys.executable, "with_submitit.py", "requeue"]) as process:
        try:
            job = int(eventually(lambda: slurm.text("counting")))
            slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=10")  # Its warning is now due.
            output, errors = process.communicate(timeout=240)
        finally:
            process.kill()
    assert output.strip() == "resumed from 7 after 1 restart", errors
    client.wait(job)
    assert [attempt.outcome for attempt in client.status(job).history] == ["requeued", "succeeded"]


def test_hydras_submitit_launcher_runs_a_sweep_as_an_array(slurm):
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.partition=small", "hydra.launcher.gpus_per_node=1"]
    slurm.run(sys.executable, "with_hydra.py", "--multirun", *launcher, "hydra.sweep.dir=sweep", "+rate=1,2,3")
    results = [slurm.text(f"sweep/{index}/result") for index in range(3)]
    assert results == [f"rate {index + 1} as task {index} on node2" for index in range(3)]


def test_snakemake_runs_a_workflow_and_reports_the_rule_that_fails(slurm):
    if not SNAKEMAKE.exists():
        pytest.skip("needs Snakemake's own environment, from `make snakemake`")
    words = ["--executor", "slurm", "--jobs", 4, "--keep-going", "--slurm-init-seconds-before-status-checks", 1]
    words += ["--seconds-between-status-checks", 1, "--default-resources", "slurm_account=lab", "mem_mb=2000"]
    errors = slurm.run(SNAKEMAKE, *words, status=1).stderr
    assert slurm.text("second.txt").split() == ["node2", "2", "then"], errors
    assert "Error in rule broken" in errors
    assert "SLURM status is: 'FAILED'" in errors
    assert not (slurm.folder / "never.txt").exists()
