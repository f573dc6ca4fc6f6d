"""`duetto demo`"""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from duetto.cli.output import print_table
from duetto.cli.queueing import outcome_text, progress_text
from duetto.client import Client, JobStatus
from duetto.platform.errors import DuettoError

PANEL = "Service"

POLICY = "dual"
_NODES = [
    {
        "name": f"{model}-node",
        "cpus": 4,
        "devices": [{"kind": "gpu", "model": model, "count": count, "speed": nominal_speed}],
    }
    for model, count, nominal_speed in (("t4", 2, 0.5), ("v100", 1, 0.75), ("a100", 1, 1))
]
_JOBS = [  # the second at which it is submitted, its program, and its steps
    (0, "recommender", 200),
    (0, "language", 200),
    (0, "vision", 240),
    (0, "recommender", 320),
    (5, "language", 50),
    (8, "vision", 50),
    (11, "vision", 60),
]
_COMPARISON = ["compare", "--workload", "mixed", "--topology", "cloud", "workload.jobs=500"]
_LONGEST = 600.0


def command() -> None:
    """Train a few small networks on an emulated cluster, then compare the policies. Leaves nothing behind."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with tempfile.TemporaryDirectory(prefix="duetto-demo-") as name:
        folder = Path(name)
        # A service that the user already has is not involved.
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("DUETTO_", "RAY_"))}
        environment["DUETTO_HOME"] = str(folder)
        (folder / "nodes.yaml").write_text(json.dumps({"nodes": _NODES}))
        print("1. A live service with four emulated GPUs: two t4, a v100 and an a100, rated at 0.5, 0.75 and 1.")
        try:
            options = ["--topology", str(folder / "nodes.yaml"), "--policy", POLICY, "--port", "0", "--http-port", "0"]
            _run(["up", *options, "rules.resume.min_run=2s"], environment)
            print("\n2. Real training processes, which report their progress and save their work when told to stop.")
            print("   The scheduler is not told their lengths or true speeds. Each sleeps to imitate its GPU.\n")
            with Client(home=folder, patience=30) as client:
                jobs = _run_jobs(client, folder)
                print("\n3. What the scheduler has learnt from jobs that ran on several models.\n")
                _print_speeds(client)
                print("\n4. Each job's trained weights, compared with those of a run that was never stopped.\n")
                _check_results(client, jobs)
        finally:
            _run(["down", "--cancel"], environment)
        print("\n5. The policies side by side, in simulation, on a generated workload for a larger cluster.")
        _run(_COMPARISON, environment)
    print("\nNext: `duetto up`, then `duetto submit -- COMMAND`; or `duetto compare LOG` on your own cluster's log.")


def _run(words: list[str], environment: dict[str, str]) -> None:
    print(f"\n$ duetto {shlex.join(words)}", flush=True)
    if status := subprocess.run([sys.executable, "-P", "-m", "duetto", *words], env=environment).returncode:
        raise DuettoError(f"the demo stopped: `duetto {words[0]}` ended with status {status}")


def _run_jobs(client: Client, folder: Path) -> list[JobStatus]:
    """Submit each job when its time comes, and print what happens to them."""
    began, submitted, printed = time.time(), 0, set[str]()
    while time.time() < began + _LONGEST:
        while submitted < len(_JOBS) and time.time() >= began + _JOBS[submitted][0]:
            _, program, steps = _JOBS[submitted]
            words = [sys.executable, "-P", "-m", "duetto.cli.demo_training", program, str(submitted), str(steps)]
            client.submit(words, name=program, gpus=1, resumable=True, cwd=folder, env={"OMP_NUM_THREADS": "1"})
            submitted += 1
        jobs = list(client.jobs(history=True))
        for moment, text in sorted(event for job in jobs for event in _events(job)):
            if text not in printed:
                printed.add(text)
                print(f"{moment - began:5.1f} s  {text}", flush=True)
        if submitted == len(_JOBS) and all(job.done for job in jobs):
            return jobs
        time.sleep(0.25)
    raise DuettoError(f"the demo stopped: its jobs had not ended after {_LONGEST:g} s")


def _events(job: JobStatus) -> list[tuple[float, str]]:
    events, subject = [], f"job {job.id} ({job.name})"
    for attempt in job.history:
        model = attempt.allocation[0].model
        verb = "starts" if attempt.number == 1 else f"resumes (run {attempt.number})"
        events.append((attempt.started, f"{subject} {verb} on {model}"))
        if attempt.ended and attempt.outcome == "stopped":
            events.append(
                (attempt.ended, f"{subject} stops at {progress_text(attempt.progress or 0)}: {attempt.reason}")
            )
    return [*events, (job.ended, f"{subject} {outcome_text(job)}")] if job.ended else events


def _print_speeds(client: Client) -> None:
    from duetto.cli.demo_training import SPEEDS

    rows, fastest = [], dict[str, float]()
    for row in client.speeds():
        true = SPEEDS[row["program"]][row["model"]]
        relative = true / fastest.setdefault(row["program"], true)  # Each program's fastest model comes first.
        uncertainty = f"±{row['uncertainty']:.0%}" if row["uncertainty"] else ""
        rows.append([row["program"], row["model"], f"{row['speed']:.2f}", uncertainty, f"{relative:.2f}"])
    numbers = ["LEARNT SPEED", "UNCERTAINTY", "TRUE SPEED"]
    print_table(["PROGRAM", "MODEL", *numbers], rows, right=numbers)


def _check_results(client: Client, jobs: Sequence[JobStatus]) -> None:
    from duetto.cli.demo_training import undisturbed_result

    rows = []
    for seed, (job, (_, _, steps)) in enumerate(zip(jobs, _JOBS, strict=True)):
        result = b"".join(client.logs(job.id, attempt=attempt.number) for attempt in job.history).decode().split()
        route = " > ".join(attempt.allocation[0].model for attempt in job.history)
        is_same = job.state == "succeeded" and set(result) == {undisturbed_result(seed, steps)}
        rows.append([job.id, job.name, route, " ".join(result[-1:]), "identical" if is_same else "DIFFERENT"])
    print_table(["ID", "PROGRAM", "RAN ON", "HASH OF WEIGHTS", "RESULT"], rows, right=["ID"])
    if wrong := [row[0] for row in rows if row[-1] != "identical"]:
        raise DuettoError(f"the demo stopped: job {wrong[0]} did not end as an undisturbed run does")
