"""The reports of `duetto colocate`, which are built as JSON data and printed from that."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from duetto.cli.chain_options import format_gain, ratio
from duetto.cli.output import print_table, printable, warn
from duetto.platform.chains.kernels import Network
from duetto.platform.units import format_duration
from duetto.policies.colocation.planner import MixPlan, plan_for_mapping

if TYPE_CHECKING:
    from duetto.colocate import Rate


def profile_report(networks: Sequence[Network], path: Path) -> dict[str, Any]:
    def totals(network: Network) -> dict[str, float]:
        everywhere = [unit for unit in network.kernels[0].seconds if all(unit in k.seconds for k in network.kernels)]
        return {unit: sum(kernel.seconds[unit] for kernel in network.kernels) for unit in everywhere}

    described = [{"name": each.name, "blocks": len(each.kernels), "seconds": totals(each)} for each in networks]
    return {"mix": str(path), "networks": described}


def print_profile(report: Mapping[str, Any]) -> None:
    units = list(dict.fromkeys(unit for network in report["networks"] for unit in network["seconds"]))
    rows = []
    for network in report["networks"]:
        durations = {unit: format_duration(seconds) for unit, seconds in network["seconds"].items()}
        rows.append([network["name"], network["blocks"], *(durations.get(unit, "-") for unit in units)])
    header = ["network", "blocks", *map(printable, units)]
    print_table(header, rows, right=header[1:])
    print(f"\nWrote {printable(report['mix'])}.")


def plan_report(plan: MixPlan) -> dict[str, Any]:
    model = plan.objective.model
    on_gpu = plan_for_mapping(plan.objective, model.on_gpu())
    networks = []
    for placement, baseline, network in zip(plan.networks, on_gpu.networks, model.networks, strict=True):
        if placement.starved:
            warn(f"the optimum leaves {placement.name!r} nothing, so it runs very slowly; give it a min_throughput")
        networks.append(
            {
                "name": placement.name,
                "units": list(placement.units),
                "throughput": placement.throughput,
                "potential": placement.potential,
                "priority": placement.priority,
                "min_throughput": network.min_throughput,
                "seconds": [block.seconds[unit] for block, unit in zip(network.kernels, placement.units, strict=True)],
                "throughput_on_gpu": baseline.throughput,
                "potential_on_gpu": baseline.potential,
            }
        )
    if not plan.meets_floors:
        warn("this mapping does not meet every floor")
    return {
        "networks": networks,
        "weighted_throughput": plan.value,
        "meets_floors": plan.meets_floors,
        "utilization": dict(plan.utilization),
        "model": "base" if model.is_base else "corrected" if plan.corrected else "analytic",
        "evaluations": plan.evaluations,
        "on_gpu": {
            "weighted_throughput": on_gpu.value,
            "meets_floors": on_gpu.meets_floors,
            "gain": ratio(plan.value, on_gpu.value),
        },
    }


def print_plan(report: Mapping[str, Any]) -> None:
    header = ["network", "priority", "floor", "per second", "potential", "all on GPU", "potential", "mapping"]
    rows = [
        [
            *_first_columns(network),
            *(f"{network['throughput']:.4g}", f"{network['potential']:.2f}"),
            *(f"{network['throughput_on_gpu']:.4g}", f"{network['potential_on_gpu']:.2f}"),
            _abbreviated(network["units"]),
        ]
        for network in report["networks"]
    ]
    on_gpu = report["on_gpu"]
    broken = "" if on_gpu["meets_floors"] else ", which misses a floor"
    comparison = f": {format_gain(on_gpu['gain'])} all on the GPU{broken}"
    if len(report["utilization"]) == 1:  # A board of one unit has no other mapping to compare with.
        header, *rows = ([*row[:5], row[-1]] for row in (header, *rows))
        comparison = ""
    print_table(header, rows, right=header[1:-1])
    print(f"\nWeighted throughput {report['weighted_throughput']:.4g}{comparison}.")
    usage = ", ".join(f"{unit} {share:.0%}" for unit, share in report["utilization"].items())
    print(printable(f"Predicted by the {report['model']} model. Units in use: {usage}."))


def run_report(plan: MixPlan, rates: Mapping[str, "Rate"]) -> dict[str, Any]:
    report = plan_report(plan)
    for network in report["networks"]:
        rate = rates[network["name"]]
        network |= {"measured": rate.measured, "completed": rate.completed, "emulated": rate.emulated}
    return report


def print_run(report: Mapping[str, Any]) -> None:
    header = ["network", "priority", "floor", "predicted", "measured", "requests", "mapping", ""]
    rows = [
        [
            *_first_columns(network),
            *(f"{network['throughput']:.4g}", f"{network['measured']:.4g}", network["completed"]),
            *(_abbreviated(network["units"]), "emulated" * network["emulated"]),
        ]
        for network in report["networks"]
    ]
    print_table(header, rows, right=header[1:-2])
    print(f"\nRequests per second since the latest mapping was activated. {report['failed']} failed.")


def _first_columns(network: Mapping[str, Any]) -> list[str]:
    return [network["name"], f"{network['priority']:.3g}", f"{network['min_throughput']:.4g}"]


def _abbreviated(units: Sequence[str]) -> str:
    """Abbreviate a mapping, as in `gpu x3, big x2`."""
    return ", ".join(f"{unit} x{len(list(run))}" for unit, run in itertools.groupby(units))
