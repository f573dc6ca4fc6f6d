"""The baselines on the benchmark scenarios, beside their reference values: python -m benchmarks.baselines

Figures are geometric means over a family.
"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

from benchmarks.referee import referee_folder, refereed
from benchmarks.scenarios import SCENARIOS_PER_FAMILY
from duetto.cli.output import print_table
from duetto.policies.heuristics.backfilling import Easy, Saf
from duetto.policies.heuristics.greedy import Fifo, Sjf
from duetto.policies.heuristics.planner import Planner

POLICIES = {"fifo": Fifo, "sjf": Sjf, "planner": Planner, "easy": Easy, "saf": Saf}

# From separate implementations of the same rules: mean JCT in seconds or, for logs, mean bounded slowdown.
REFERENCES = {
    "known-0e4a51": {"fifo": 1_490_853, "sjf": 816_393, "planner": 497_024},
    "known-11cb48": {"fifo": 484_583, "sjf": 302_117, "planner": 171_569},
    "known-6c71a0": {"fifo": 375_879, "sjf": 251_454, "planner": 194_225},
    "uncertain-0e4a51": {"fifo": 1_542_273, "sjf": 968_692, "planner": 617_042},
    "uncertain-11cb48": {"fifo": 181_987, "sjf": 155_703, "planner": 111_472},
    "uncertain-6c71a0": {"fifo": 577_286, "sjf": 369_034, "planner": 266_851},
    "log-kth": {"easy": 72.8, "saf": 36.8},
    "log-mira": {"easy": 33.1, "saf": 14.7},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="*", default=list(POLICIES), help="by default, all")
    parser.add_argument(
        "--results", type=Path, help="a JSON file of figures by scenario and policy, to reuse and add to"
    )
    options = parser.parse_args()
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    rows = []
    with referee_folder() as folder:
        for family, references in REFERENCES.items():
            figure = "mean_bounded_slowdown" if family.startswith("log") else "mean_jct"
            names = [f"{family}-{number}" for number in range(SCENARIOS_PER_FAMILY)]
            for policy in filter(references.__contains__, options.policies):
                for name in names:
                    if policy not in results.setdefault(name, {}):
                        results[name][policy] = refereed(name, POLICIES[policy](), folder)
                if options.results:
                    options.results.write_text(json.dumps(results, indent=1))
                mean, reference = geometric_mean(results[name][policy][figure] for name in names), references[policy]
                rows.append((family, policy, figure, f"{mean:,.1f}", f"{reference:,}", f"{mean / reference - 1:+.2%}"))
    print_table(
        ("family", "policy", "figure", "measured", "reference", "off"), rows, right=("measured", "reference", "off")
    )


if __name__ == "__main__":
    main()
