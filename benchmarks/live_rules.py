"""What the service's default rules cost, and how they bound waits: python -m benchmarks.live_rules [POLICY ...]

Each figure is a geometric mean, over a family, of a policy's result under `rules=live` over its own without rules.
On logs the longest wait is over `easy`'s, and `half-` families have their arrivals spread to half the load.
All are simulated.
"""

import argparse
import fnmatch
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

from benchmarks.data import SHARED
from duetto.cli.output import print_table
from duetto.config import compose
from duetto.platform.core.rules import LIVE_RULES, NO_RULES
from duetto.platform.formats.topologies import load_topology
from duetto.platform.formats.traces.reader import read_trace
from duetto.platform.simulation.simulator import simulate
from duetto.platform.workloads.sessions import Sessions
from duetto.policies.loading import build_policy

PACKAGED = ("cloud", "embedded")
LOGS = ("log-kth", "log-mira", "half-log-kth", "half-log-mira")
KINDS = ("known", "uncertain", "resume", "blind", "progress")
FAMILIES = (*(f"{kind}-{trace}" for kind in KINDS for trace in ("0e4a51", "11cb48", "6c71a0")), *PACKAGED, *LOGS)
SCENARIOS_PER_FAMILY = 8
FIGURES = ("mean_jct", "mean_bounded_slowdown", "max_wait")


def measure(family: str, number: int, policy: str, live: bool, folder: Path) -> dict[str, float]:
    if family in PACKAGED:
        topology = load_topology(family)
        trace = Sessions(jobs=1000, gangs=0.03, parts=0.1).generate(topology, number)
    else:
        scenario = folder / f"{family.removeprefix('half-')}-{number}"
        topology = load_topology(scenario / "topology.yaml")
        trace = list(read_trace(scenario / "trace.csv").jobs(topology))
        for traced in trace if family.startswith("half-") else ():
            traced.job.submitted *= 2
    built = build_policy(compose("simulate", policy=policy)["policy"])
    return simulate(trace, topology, built, LIVE_RULES if live else NO_RULES).metrics()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="*", default=["market", "priced"])
    parser.add_argument("--families", nargs="+", default=["*"], help=f"patterns over {', '.join(FAMILIES)}")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth scenario of a family")
    parser.add_argument("--scenarios", type=Path, help="a folder in which the scenarios have been made already")
    parser.add_argument("--results", type=Path, help="a JSON file of figures, to reuse and add to")
    options = parser.parse_args()
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    families = [family for family in FAMILIES if any(fnmatch.fnmatch(family, each) for each in options.families)]
    numbers = range(0, SCENARIOS_PER_FAMILY, options.every)

    def result(family: str, number: int, policy: str, live: bool) -> dict[str, float]:
        key = f"{family}-{number} {policy} {'live' if live else 'none'}"
        if key not in results:
            results[key] = measure(family, number, policy, live, folder)
            if options.results:
                options.results.write_text(json.dumps(results, indent=1))
        figures: dict[str, float] = results[key]
        return figures

    def ratio(family: str, policy: str, figure: str) -> str:
        against = "easy" if family in LOGS and figure == "max_wait" else policy
        pairs = [(result(family, each, policy, True), result(family, each, against, False)) for each in numbers]
        return f"{geometric_mean([max(ours[figure], 1) / max(theirs[figure], 1) for ours, theirs in pairs]):.3f}"

    with tempfile.TemporaryDirectory() as temporary:
        folder = options.scenarios or Path(temporary)
        if not options.scenarios:
            subprocess.run([sys.executable, SHARED / "tools/scenarios.py", folder], check=True)
        rows = [
            (policy, family, *(ratio(family, policy, figure) for figure in FIGURES))
            for policy in options.policies
            for family in families
        ]
    print_table(("policy", "family", *FIGURES), rows, right=FIGURES)


if __name__ == "__main__":
    main()
