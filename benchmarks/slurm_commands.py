"""How long Slurm's commands take, from starting the process to its exit, with 100 jobs waiting.

python -m benchmarks.slurm_commands

If real Slurm's commands are on PATH, as under tests/slurm/reference/with_slurm.sh, they are timed too, in turn.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from duetto.slurm.folder import write_commands
from tests.slurm.reference.cases import HERE
from tests.support.service import Service

WAITING = 100
ROUNDS = 11
SUBMIT = "sbatch --parsable --hold --wrap true"
COMMANDS = (
    SUBMIT,
    "squeue",
    "sacct -j {}",
    "sinfo",
    "scontrol show job {}",
    "scontrol show hostnames n[1-9]",
    "scancel {}",
)


def timed(command, environment):
    began = time.perf_counter()
    output = subprocess.check_output(command.split(), env=environment, text=True)
    return time.perf_counter() - began, output.strip()


def measure(environments):
    seconds = {(command, name): [] for command in COMMANDS for name in environments}
    for _ in range(ROUNDS):
        for name, environment in environments.items():
            job = None
            for command in COMMANDS:
                elapsed, output = timed(command.format(job), environment)
                seconds[command, name].append(elapsed)
                job = job or output
    for command in COMMANDS:
        medians = (f"{name} {1000 * statistics.median(seconds[command, name]):4.0f} ms" for name in environments)
        print(f"{command.format('ID'):38}", *medians, sep="  ")


def main():
    with tempfile.TemporaryDirectory() as folder, Service(Path(folder), "--topology", HERE / "cluster.yaml") as service:
        write_commands(f"{folder}/commands")
        environments = {"Duetto": {"PATH": f"{folder}/commands", "DUETTO_HOME": str(service.home)}}
        with service.client() as client:
            for _ in range(WAITING):
                client.submit(["true"], held=True)
        if shutil.which("slurmctld"):
            environments["Slurm"] = dict(os.environ)
            for _ in range(WAITING):
                timed(SUBMIT, os.environ)
        measure(environments)
    empty = statistics.median(timed(f"{sys.executable} -E -c pass", {})[0] for _ in range(ROUNDS))
    print(f"Python takes {1000 * empty:.0f} ms to start and do nothing.")


if __name__ == "__main__":
    main()
