"""Writes the small programs named `sbatch`, `srun` and so on, for a folder on PATH."""
# Every job runs this, and pathlib is slow to import.
# ruff: noqa: PTH103, PTH105, PTH123

import os
import sys

COMMANDS = ("sacct", "sacctmgr", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun", "sshare")


def write_commands(folder: str) -> None:
    """Each is Python rather than shell, because `sh` would drop the functions that bash exports, such as `module`."""
    python = f'/usr/bin/env -S "{sys.executable}"' if " " in sys.executable else sys.executable
    os.makedirs(folder, exist_ok=True)
    for name in COMMANDS:
        draft = f"{folder}/.{name}.{os.getpid()}"
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o755), "wb") as file:
            file.write(os.fsencode(f"#!{python} -E\nfrom duetto.slurm.main import main\n\nmain({name!r})\n"))
        os.replace(draft, f"{folder}/{name}")  # Another process may be running the old one.
