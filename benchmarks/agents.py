"""Policies over the hand-written baselines, family by family: python -m benchmarks.agents [POLICY ...]

A policy is a name or a file, then any overrides: dual,policy.placement_agent=false. Figures are geometric means
of ratios to `planner`; on logs, to `saf`, with the longest wait over `easy`'s. All are simulated.
"""

import argparse
import fnmatch
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean

from msgspec.structs import replace

from benchmarks import unseen
from benchmarks.baselines import REFERENCES, SCENARIOS_PER_FAMILY, refereed
from benchmarks.data import SHARED
from duetto.cli.output import print_table
from duetto.config import compose
from duetto.platform.core.rules import LIVE_RULES, NO_RULES
from duetto.platform.formats.topologies import load_topology
from duetto.platform.formats.traces.reader import read_trace
from duetto.platform.simulation.simulator import simulate
from duetto.platform.workloads.sessions import Sessions
from duetto.policies.guard import Guarded
from duetto.policies.loading import build_policy

PACKAGED = ("cloud", "embedded")
SIZES = dict.fromkeys((*REFERENCES, *PACKAGED), SCENARIOS_PER_FAMILY) | {f: n for f, (_, n) in unseen.FAMILIES.items()}
FIGURES = ("mean_jct", "p99_jct", "mean_fee", "mean_bounded_slowdown", "max_wait")
LIVE = ",live"


def measure(scenario: str, policy: str, folder: Path) -> dict[str, float]:
    name, *overrides = policy.removesuffix(LIVE).split(",")
    config = compose("simulate", overrides, policy=name)
    guarded = Guarded(build_policy(config["policy"]))
    rules = replace(LIVE_RULES, lanes=NO_RULES.lanes) if policy.endswith(LIVE) else NO_RULES
    family, number = scenario.rsplit("-", 1)
    if family in unseen.FAMILIES:
        topology, trace = unseen.FAMILIES[family][0](int(number))
    elif family in PACKAGED:
        topology = load_topology(family)
        trace = Sessions(jobs=1000, gangs=0.03, parts=0.1).generate(topology, int(number))
    elif rules is NO_RULES:
        with tempfile.NamedTemporaryFile() as schedule:
            return refereed(folder / scenario, guarded, Path(schedule.name))
    else:
        topology = load_topology(folder / scenario / "topology.yaml")
        trace = read_trace(folder / scenario / "trace.csv").jobs(topology)
    return simulate(trace, topology, guarded, rules).metrics()


def baseline(scenario: str, figure: str) -> str:
    return "planner" if not scenario.startswith("log") else "easy" if figure == "max_wait" else "saf"


def row(results: dict, policy: str, label: str, scenarios: list[str]) -> list[object]:
    cells: list[object] = [policy, label]
    for figure in FIGURES:
        pairs = [(results[each][policy][figure], results[each][baseline(each, figure)][figure]) for each in scenarios]
        ratios = [ours / theirs for ours, theirs in pairs if ours and theirs]
        cells.append(f"{geometric_mean(ratios):.3f}" if ratios else "-")
    return [*cells, sum(results[each][policy]["fallbacks"] for each in scenarios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "policies", nargs="*", default=["dual", "priced"], help=f"end one with {LIVE} for the live rules"
    )
    parser.add_argument("--families", nargs="+", default=["*"], help=f"patterns over {', '.join(SIZES)}")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth scenario of a family")
    parser.add_argument("--processes", type=int, help="by default, one for each CPU")
    parser.add_argument(
        "--results", type=Path, help="a JSON file of figures by scenario and policy, to reuse and add to"
    )
    options = parser.parse_args()
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    families = {
        family: [f"{family}-{number}" for number in range(0, size, options.every)]
        for family, size in SIZES.items()
        if any(fnmatch.fnmatch(family, pattern) for pattern in options.families)
    }
    scenarios = [each for members in families.values() for each in members]
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(options.processes, get_context("spawn")) as pool:
        subprocess.run([sys.executable, SHARED / "tools/scenarios.py", folder], check=True)
        runs = {
            (scenario, policy): pool.submit(measure, scenario, policy, Path(folder))
            for scenario in scenarios
            for policy in dict.fromkeys((*(baseline(scenario, figure) for figure in FIGURES), *options.policies))
            if policy not in results.setdefault(scenario, {})
        }
        for (scenario, policy), run in runs.items():
            results[scenario][policy] = run.result()
            if options.results:
                options.results.write_text(json.dumps(results, indent=1))
    for kind in ("known", "uncertain", "log"):
        if members := [each for each in scenarios if each.startswith(kind) and each.rsplit("-", 1)[0] in REFERENCES]:
            families[f"{kind}-*"] = members
    rows = [row(results, policy, *family) for policy in options.policies for family in families.items()]
    print_table(("policy", "family", *FIGURES, "fallbacks"), rows, right=(*FIGURES, "fallbacks"))


if __name__ == "__main__":
    main()
