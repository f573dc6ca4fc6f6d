"""How long a policy takes to decide, with a huge backlog: python -m benchmarks.decision_time [POLICY ...]

Alibaba's 2023 pods, drawn again and again, wait on its 1,523 nodes. Arrivals keep the backlog full.
An event is all that follows one job's end: learning from it, and every start that it allows, in the core too. One
decision is one of those starts, or the event if it has none. The run is deterministic, so it is repeated and each
event takes its least time: on a virtual machine other tenants can slow a core by half.
"""

import argparse
import random
import time
from statistics import quantiles

from benchmarks.packing import DATA, read_pods
from duetto.cli.output import print_table
from duetto.config import compose
from duetto.platform.core.core import Core
from duetto.platform.core.events import Finished, NodeJoined, Submitted
from duetto.platform.core.jobs import Job, Outcome
from duetto.platform.formats.topologies import load_topology
from duetto.policies.loading import build_policy


def decision_times(policy: str, waiting: int, ends: int) -> tuple[list[float], list[float]]:
    """Of each decision and event, in milliseconds of this thread's CPU time."""
    rng, pods = random.Random(0), read_pods(DATA / "openb_pod_list_default.csv")
    core = Core(build_policy(compose("simulate", policy=policy)["policy"]))
    core.step(NodeJoined(0.0, node) for node in load_topology(DATA / "openb_node_list_all_node.csv").machines)
    submitted, now, decisions, events = 0, 0.0, [], []

    def top_up() -> None:
        nonlocal submitted
        while core.pending < waiting:
            submitted += 1
            name, estimate = f"program-{rng.randrange(200)}", rng.lognormvariate(8, 1.5)
            core.apply(Submitted(now, Job(submitted, rng.choice(pods), now, name=name, estimate=estimate)))

    def end_of(job_id: int) -> float:
        run = core.running[job_id]
        return run.started + run.job.estimate * (0.5 + job_id * 0.618 % 1)

    while len(core.running) < 1000 or core.pending < waiting:
        top_up()
        core.step([])
    for _ in range(ends):
        ending = min(core.running, key=end_of)
        now = end_of(ending)
        began = time.thread_time()
        core.step([Finished(now, ending, core.running[ending].attempt, Outcome.SUCCEEDED)])
        events.append(1000 * (time.thread_time() - began))
        starts = max(waiting - core.pending, 1)
        decisions += [events[-1] / starts] * starts
        top_up()
    return decisions, events


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="*", default=["dual", "planner"], help="names or policy files")
    parser.add_argument("--waiting", type=int, default=100_000)
    parser.add_argument("--events", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    rows = []
    for policy in options.policies:
        runs = [decision_times(policy, options.waiting, options.events) for _ in range(options.repeats)]
        cuts = [quantiles(map(min, zip(*repeats, strict=True)), n=100) for repeats in zip(*runs, strict=True)]
        rows.append([cut[percent - 1] for cut in cuts for percent in (50, 99)])
    figures = ("decision median, ms", "p99", "event median, ms", "event p99", f"median over {options.policies[-1]}'s")
    cells = ([f"{value:.2f}" for value in (*row, row[0] / rows[-1][0])] for row in rows)
    print_table(("policy", *figures), ((p, *c) for p, c in zip(options.policies, cells, strict=True)), right=figures)


if __name__ == "__main__":
    main()
