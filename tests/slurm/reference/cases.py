"""Runs the cases in cases.sh with whichever Slurm commands are on PATH.

To record what real Slurm answers, in answers.txt, and the names of its options, in options.txt:

    tests/slurm/reference/with_slurm.sh FOLDER python tests/slurm/reference/cases.py [CASE...]
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
FIRST_ID = 701  # Both queues count from here, so that ids have one width and look like no other number.


def sections(name):
    parts = re.split(r"^### (\w+)\n", (HERE / name).read_text(), flags=re.MULTILINE)
    return {title: text.rstrip("\n") for title, text in zip(parts[1::2], parts[2::2], strict=True)}


def run_case(text, folder, environment):
    """What the case prints, with the ids of jobs replaced by JOB_A, JOB_B and so on."""
    printed = subprocess.run(
        ["bash", "-c", (HERE / "helpers.sh").read_text() + text],
        cwd=folder,
        env={**environment, "LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=280,
    ).stdout
    names = {}
    return re.sub(
        r"(?<!\d)[789]\d\d(?!\d)", lambda id: names.setdefault(id[0], f"JOB_{chr(ord('A') + len(names))}"), printed
    ).rstrip("\n")


def record(wanted):
    cases = sections("cases.sh")
    answers = sections("answers.txt") if wanted else {}
    for name in wanted or cases:
        with tempfile.TemporaryDirectory() as folder:
            answers[name] = run_case(cases[name], folder, os.environ)
    version = subprocess.check_output(["sbatch", "--version"], text=True).strip()
    body = "".join(f"### {name}\n{answers[name]}\n\n" for name in cases)
    (HERE / "answers.txt").write_text(f"What {version} printed for cases.sh. Written by cases.py.\n\n{body}")
    with (HERE / "options.txt").open("w") as file:
        for command in ("sbatch", "srun", "salloc", "squeue", "sacct", "sinfo", "scancel", "scontrol"):
            text = subprocess.run([command, "--help"], capture_output=True, text=True).stdout
            print(command, *sorted(set(re.findall(r"^ +(?:-\w,? +)?(--\w[\w-]+)", text, re.MULTILINE))), file=file)


if __name__ == "__main__":
    record(sys.argv[1:])
