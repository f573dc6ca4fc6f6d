"""One scenario of resumable jobs, run live and simulated, under a policy that stops jobs and one that does not.

python -m benchmarks.resuming [--jobs 64] [--seed 0] [--policy NAME]...

The live jobs are real processes that sleep, on emulated GPUs. The scheduler is told neither their run times nor their
true speeds. The live history is then exported and replayed too. Each policy has its own service, and they run at once.

Live, each submission and each start takes some hundredths of a second longer than the trace says, and so small a change
can alter many later decisions. So the trace is simulated as it is, and also 20 times with both up to 0.1 s late at
random. The mean of those 20 must be within 10% of the live figure.
"""

import argparse
import csv
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean

import yaml

from duetto.cli.output import print_table
from duetto.simulation import Inputs, simulate
from tests.support.service import Service

JOB = Path(__file__).with_name("resuming_job.py")
MODELS = {"t4": 1, "v100": 1.5, "a100": 2.5}  # with the speeds that the topology gives
SPEEDS = {"vision": (1, 2, 4), "language": (1, 1.5, 3), "recommender": (1, 1.1, 1.2)}  # on each model
STARTUP, REPORT_PERIOD, MIN_RUN = 1.0, 0.5, "rules.resume.min_run=5s"
TOLERANCE = 0.1
REPLAYS, JITTER = 20, 0.1


def make_scenario(folder, count, seed):
    """Writes the topology, and returns the trace's rows."""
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
    return rows


def write_trace(rows, path):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def delayed(rows, chance):
    return [row | {column: row[column] + chance.uniform(0, JITTER) for column in ("submit", "startup")} for row in rows]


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


def run_simulated(trace, policy):
    """The mean JCT, and the number of stops."""
    inputs = Inputs(trace, overrides=["rules=live", MIN_RUN])
    result = simulate(inputs, topology=str(trace.with_name("topology.yaml")), policy=policy).as_dict()
    return result["mean_jct"], result["stops_per_job"] * result["jobs"]


def simulate_all(rows, folder, policy):
    """Each way of simulating gives a list of results."""
    late = (write_trace(delayed(rows, Random(seed)), folder / "late.csv") for seed in range(REPLAYS))
    return {
        "simulated with delays": [run_simulated(trace, policy) for trace in late],
        "simulated without": [run_simulated(write_trace(rows, folder / "trace.csv"), policy)],
        "its export, simulated": [run_simulated(folder / "history.csv", policy)],
    }


def serve_and_run(policy, folder, jobs, seed):
    folder.mkdir()
    rows = make_scenario(folder, jobs, seed)
    with Service(folder, "-t", folder / "topology.yaml", "--policy", policy, MIN_RUN) as service:
        live = run_live(service, rows, folder)
        service.run("export", folder / "history.csv")
    return rows, live


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--policy", action="append")
    options = parser.parse_args()
    policies = options.policy or ["market", "planner"]
    table, agree = [], True
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(policies)) as threads:
        folders = [Path(name, str(number)) for number in range(len(policies))]
        runs = list(threads.map(partial(serve_and_run, jobs=options.jobs, seed=options.seed), policies, folders))
        for policy, folder, (rows, live) in zip(policies, folders, runs, strict=True):
            for how, results in {"live": [live], **simulate_all(rows, folder, policy)}.items():
                jcts, stops = zip(*results, strict=True)
                ratio, spread = fmean(jcts) / live[0], f"{min(jcts):.1f} to {max(jcts):.1f}" if jcts[1:] else ""
                table.append([policy, how, f"{fmean(jcts):.1f} s", spread, f"{ratio:.3f}", round(fmean(stops))])
                agree &= not jcts[1:] or abs(ratio - 1) <= TOLERANCE
    numbers = ["MEAN JCT", "RANGE", "OVER LIVE", "STOPS"]
    print_table(["POLICY", "RUN", *numbers], table, right=numbers)
    if not agree:
        sys.exit(f"The live and simulated mean JCTs differ by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
