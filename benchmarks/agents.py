"""Policies over the hand-written baselines, family by family: python -m benchmarks.agents [POLICY ...]

A policy is a name or a file, then any overrides: dual,policy.gaussian_process=false. It runs under the service's
default rules, unless it ends in ,no-rules. Figures are geometric means of ratios to a baseline that runs without rules,
as its reference does: `planner`, told everything; on logs, `saf`, with the longest wait over `easy`'s; and on logs at
half their load, `easy`. All are simulated.
"""

import argparse
import fnmatch
import json
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, geometric_mean

from benchmarks import unseen
from benchmarks.baselines import REFERENCES
from benchmarks.referee import referee_folder, refereed
from benchmarks.scenarios import NODES_PER_MODEL, RESUMABLE_KINDS, SCENARIOS_PER_FAMILY
from duetto.cli.output import print_table
from duetto.config import compose
from duetto.platform.core.rules import LIVE_RULES, NO_RULES
from duetto.platform.formats.topologies import load_topology
from duetto.platform.simulation.simulator import simulate
from duetto.platform.workloads.sessions import Sessions
from duetto.policies.guard import guarded_in_simulation
from duetto.policies.loading import build_policy

PACKAGED = ("cloud", "embedded")
HALF_LOAD = ("half-kth", "half-mira")
RESUMABLE = tuple(f"{kind}-{trace}" for kind in RESUMABLE_KINDS for trace in NODES_PER_MODEL)
REFEREED = (*REFERENCES, *RESUMABLE)
SIZES = dict.fromkeys((*REFEREED, *HALF_LOAD, *PACKAGED), SCENARIOS_PER_FAMILY)
SIZES |= {family: size for family, (_, size) in unseen.FAMILIES.items()}
RATIOS = ("mean_jct", "p99_jct", "mean_fee", "mean_bounded_slowdown", "max_wait")
WITHOUT_RULES = ",no-rules"


def measure(scenario: str, policy: str, folder: Path | None) -> dict[str, float]:
    name, *overrides = policy.removesuffix(WITHOUT_RULES).split(",")
    built = guarded_in_simulation(build_policy(compose("simulate", overrides, policy=name)["policy"]))
    rules = NO_RULES if policy.endswith(WITHOUT_RULES) else LIVE_RULES
    family, number = scenario.rsplit("-", 1)
    if family in (*REFEREED, *HALF_LOAD):
        return refereed(scenario, built, folder if family in REFEREED else None, rules)
    if family in PACKAGED:
        topology = load_topology(family)
        trace = Sessions(jobs=1000, gangs=0.03, parts=0.1).generate(topology, int(number))
    else:
        topology, trace = unseen.FAMILIES[family][0](int(number))
    return simulate(trace, topology, built, rules).metrics()


def baseline(policy: str, scenario: str, figure: str) -> tuple[str, str]:
    """The scenario and the policy that a figure is held against."""
    kind, _, rest = scenario.partition("-")
    if kind == "half" or (kind == "log" and figure == "max_wait"):
        return scenario, "easy" + WITHOUT_RULES
    if kind == "log":
        return scenario, "saf" + WITHOUT_RULES
    return f"known-{rest}" if kind in RESUMABLE_KINDS else scenario, "planner" + WITHOUT_RULES


def without_rules(policy: str, scenario: str, figure: str) -> tuple[str, str]:
    return scenario, policy + WITHOUT_RULES


def row(results: dict, policy: str, label: str, scenarios: list[str], against: Callable) -> list[object]:
    cells: list[object] = [policy, label]
    ours = [results[each][policy] for each in scenarios]
    for figure in RATIOS:
        theirs = [results[twin][rival][figure] for twin, rival in (against(policy, each, figure) for each in scenarios)]
        ratios = [mine[figure] / other for mine, other in zip(ours, theirs, strict=True) if mine[figure] and other]
        cells.append(f"{geometric_mean(ratios):.3f}" if ratios else "-")
    return [*cells, f"{fmean(each['stops_per_job'] for each in ours):.1f}", sum(each["fallbacks"] for each in ours)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="*", default=["dual", "market", "priced"])
    parser.add_argument("--families", nargs="+", default=["*"], help=f"patterns over {', '.join(SIZES)}")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth scenario of a family")
    parser.add_argument("--processes", type=int, help="by default, one for each CPU")
    parser.add_argument(
        "--results", type=Path, help="a JSON file of figures by scenario and policy, to reuse and add to"
    )
    parser.add_argument("--cost-of-rules", action="store_true", help="hold each policy against itself without rules")
    options = parser.parse_args()
    against = without_rules if options.cost_of_rules else baseline
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    families = {
        family: [f"{family}-{number}" for number in range(0, size, options.every)]
        for family, size in SIZES.items()
        if any(fnmatch.fnmatch(family, pattern) for pattern in options.families)
    }
    scenarios = [each for members in families.values() for each in members]
    with referee_folder() as folder, ProcessPoolExecutor(options.processes, get_context("spawn")) as pool:
        wanted = [(each, policy) for policy in options.policies for each in scenarios]
        wanted += [against(policy, each, figure) for each, policy in wanted for figure in RATIOS]
        runs = {
            (scenario, policy): pool.submit(measure, scenario, policy, folder)
            for scenario, policy in dict.fromkeys(wanted)
            if policy not in results.setdefault(scenario, {})
        }
        for (scenario, policy), run in runs.items():
            results[scenario][policy] = run.result()
            if options.results:
                options.results.write_text(json.dumps(results, indent=1))
    for kind in ("known", "uncertain", *RESUMABLE_KINDS, "log", "half"):
        parts = [family for family in families if family.startswith(kind) and family not in unseen.FAMILIES]
        if len(parts) > 1:
            families[f"{kind}-*"] = [each for family in parts for each in families[family]]
    rows = [row(results, policy, *family, against) for policy in options.policies for family in families.items()]
    figures = (*RATIOS, "stops_per_job", "fallbacks")
    print_table(("policy", "family", *figures), rows, right=figures)


if __name__ == "__main__":
    main()
