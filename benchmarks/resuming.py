"""One scenario of resumable jobs, run live and simulated, under a policy that stops jobs and one that does not.

python -m benchmarks.resuming [--jobs 64] [--seed 0] [--policy NAME]...

The live jobs are real processes that sleep, on emulated GPUs. The scheduler is told neither their run times nor their
true speeds. The live history is then exported and replayed too. Each policy has its own service, and they run at once.
"""

import argparse
import csv
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from statistics import fmean

import yaml

from duetto.cli.output import print_table
from tests.support.service import Service

JOB = Path(__file__).with_name("resuming_job.py")
MODELS = {"t4": 1, "v100": 1.5, "a100": 2.5}  # with the speeds that the topology gives
SPEEDS = {"vision": (1, 2, 4), "language": (1, 1.5, 3), "recommender": (1, 1.1, 1.2)}  # on each model
STARTUP, REPORT_PERIOD, MIN_RUN = 1.0, 0.5, "rules.resume.min_run=5s"
TOLERANCE = 0.1


def make_scenario(folder, count, seed):
    """Writes the topology and the trace, and returns the trace's rows."""
    nodes = [
        {"name": model, "cpus": 8, "devices": [{"kind": "gpu", "model": model, "count": 4, "speed": speed}]}
        for model, speed in MODELS.items()
    ]
    (folder / "topology.yaml").write_text(yaml.safe_dump({"nodes": nodes}))
    chance, now, rows = Random(seed), 0.0, []
    for number in range(1, count + 1):
        name = chance.choice(list(SPEEDS))
        rows.append(
            {
                "id": number,
                "submit": round(now, 2),
                "runtime": round(min(max(chance.lognormvariate(3.5, 0.8), 8), 180), 1),
                "gpus": chance.choice([1, 1, 1, 1, 2, 2, 4]),
                "name": name,
                "startup": STARTUP,
                "restart": 0,
                "reports": REPORT_PERIOD,
                **{f"true_speed.{model}": speed for model, speed in zip(MODELS, SPEEDS[name], strict=True)},
            }
        )
        now += chance.expovariate(1 / 2.7)
    with (folder / "trace.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return rows


def run_live(service, rows, folder):
    """The mean JCT, and the number of stops."""
    with service.client() as client:
        began, ids = time.monotonic(), []
        for row in rows:
            time.sleep(max(0, began + row["submit"] - time.monotonic()))
            speeds = [f"{model}={row[f'true_speed.{model}']}" for model in MODELS]
            command = [sys.executable, "-I", "-S", JOB, *map(str, (STARTUP, REPORT_PERIOD, row["runtime"])), *speeds]
            ids.append(client.submit(command, name=row["name"], gpus=row["gpus"], resumable=True, cwd=folder))
        jobs = client.wait(ids)
        fallbacks = client.info()["fallbacks"]
    for job, row in zip(jobs, rows, strict=True):
        assert (job.state, float((folder / f"checkpoint-{job.id}").read_text())) == ("succeeded", row["runtime"])
    if fallbacks:
        print(f"{fallbacks} live decision(s) missed their deadline, and were taken by `planner`.", file=sys.stderr)
    return fmean(job.ended - job.submitted for job in jobs), sum(job.stops for job in jobs)


def run_simulated(service, trace, policy):
    """The mean JCT, and the number of stops."""
    words = ["-t", trace.with_name("topology.yaml"), "-p", policy, "--json", "rules=live", MIN_RUN]
    result = json.loads(service.run("simulate", trace, *words).stdout)
    return result["mean_jct"], round(result["stops_per_job"] * result["jobs"])


def compare(policy, jobs, seed):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = make_scenario(folder, jobs, seed)
        with Service(folder, "-t", folder / "topology.yaml", "--policy", policy, MIN_RUN) as service:
            live = run_live(service, rows, folder)
            service.run("export", folder / "history.csv")
        return {
            "live": live,
            "simulated": run_simulated(service, folder / "trace.csv", policy),
            "its export, simulated": run_simulated(service, folder / "history.csv", policy),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--policy", action="append")
    options = parser.parse_args()
    policies = options.policy or ["market", "planner"]
    with ThreadPoolExecutor(len(policies)) as threads:
        results = list(threads.map(lambda policy: compare(policy, options.jobs, options.seed), policies))
    table = [
        [policy, how, f"{jct:.1f} s", f"{jct / runs['live'][0]:.3f}", stops]
        for policy, runs in zip(policies, results, strict=True)
        for how, (jct, stops) in runs.items()
    ]
    print_table(["POLICY", "RUN", "MEAN JCT", "OVER LIVE", "STOPS"], table, right=["MEAN JCT", "OVER LIVE", "STOPS"])
    if any(abs(runs["simulated"][0] / runs["live"][0] - 1) > TOLERANCE for runs in results):
        sys.exit(f"The live and simulated mean JCTs differ by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
