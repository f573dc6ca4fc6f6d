"""Jobs simulated per second under `easy`, and how the time grows with the log: python -m benchmarks.simulator_speed

The KTH log, and the same log ten times over, one copy after another. Times are CPU seconds of one core, without
reading the file; the policy runs as in `duetto simulate`. Runs are repeated, since on a virtual machine other tenants
can slow a core by half.
"""

import argparse
import time
from statistics import median

from msgspec import structs

from benchmarks.data import TRACES
from duetto.cli.output import print_table
from duetto.platform.formats.traces.reader import read_trace
from duetto.platform.simulation.simulator import simulate
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import Node, Topology
from duetto.policies.guard import guarded_in_simulation
from duetto.policies.heuristics.backfilling import Easy

LOG = TRACES / "swf/KTH-SP2-1996-2.1-cln.swf"
MACHINE = Topology((Node("pool", cpus=100),))


def repeated(trace: list[TraceJob], copies: int) -> list[TraceJob]:
    span = max(traced.job.submitted for traced in trace) - min(traced.job.submitted for traced in trace)
    jobs: list[TraceJob] = []
    for copy in range(copies):
        for traced in trace:
            job = structs.replace(traced.job, id=len(jobs) + 1, submitted=traced.job.submitted + copy * span)
            jobs.append(structs.replace(traced, job=job))
    return jobs


def seconds_to_simulate(trace: list[TraceJob]) -> float:
    began = time.process_time()
    simulate(trace, MACHINE, guarded_in_simulation(Easy())).metrics()
    return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("copies", nargs="*", type=int, default=[1, 10])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    log = read_trace(LOG).jobs(MACHINE)
    rows, first = [], None
    for copies in options.copies:
        trace = repeated(log, copies)
        times = sorted(seconds_to_simulate(trace) for _ in range(options.repeats))
        first = first or times[0]
        rates = (f"{len(trace) / seconds:,.0f}" for seconds in (times[0], median(times), times[-1]))
        rows.append((f"{len(trace):,}", *rates, f"{times[0] / first:.1f}"))
    header = ("jobs", "jobs per second: best", "median", "worst", "best time over the first's")
    print_table(header, rows, right=header)


if __name__ == "__main__":
    main()
