"""Words and figures that the terminal and the report have in common."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import polars as pl

from duetto.platform.formats.traces.log import Skipped
from duetto.platform.topology import Topology
from duetto.platform.units import format_duration
from duetto.replay.scenario import Scenario


class Figure(NamedTuple):
    title: str
    format: Callable[[float], str]


FIGURES = {
    "mean_jct": Figure("mean JCT", format_duration),
    "p99_jct": Figure("p99 JCT", format_duration),
    "max_wait": Figure("longest wait", format_duration),
    "mean_bounded_slowdown": Figure("slowdown", "{:,.2f}".format),
    "mean_fee": Figure("mean fee", lambda fee: f"{fee:,.2f}" if fee >= 1 else f"{fee:.3g}"),
    "utilization": Figure("utilisation", "{:.1%}".format),
    "stops_per_job": Figure("stops per job", "{:,.2f}".format),
    "fallbacks": Figure("fallbacks", "{:,.0f}".format),
}
_ONLY_IF_ANY = ("stops_per_job", "fallbacks")


def shown_figures(rows: Collection[Mapping[str, float]]) -> list[str]:
    """The columns for a table of these rows."""
    return [key for key in FIGURES if key not in _ONLY_IF_ANY or any(row.get(key) for row in rows)]


def counted(number: float, noun: str) -> str:
    return f"{number:,.10g} {noun}{'' if number == 1 else 's'}"


def describe_topology(topology: Topology) -> str:
    """Such as `14 nodes with 752 CPUs, 64 GPUs and 4 FPGAs`."""
    devices: Counter[str] = Counter()
    for node in topology.machines:
        for group in node.devices:
            devices[group.kind] += group.count
    parts = [counted(sum(node.cpus for node in topology.machines), "CPU")]
    parts += [counted(devices[kind], kind.upper()) for kind in ("gpu", "fpga") if devices[kind]]
    listed = " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
    return f"{counted(len(topology.machines), 'node')} with {listed}"


def describe_skipped(skipped: Mapping[str, Skipped]) -> list[str]:
    return [f"{jobs:,} skipped: {reason} (first: {example})" for reason, (jobs, example) in skipped.items()]


def log_notes(scenario: Scenario) -> list[str]:
    """What replaying this log assumes, on any topology."""
    if (log := scenario.log) is None:
        return []
    notes = list(log.notes)
    if log.steps:
        notes.append(f"Rows that are steps or parts of jobs ({log.steps:,}) are not counted as jobs.")
    if log.ignored_columns:
        notes.append(f"Duetto does not know these columns, and ignores them: {', '.join(log.ignored_columns)}.")
    if "limit" in log.table.columns and (late := log.table.filter(pl.col("runtime") > pl.col("limit")).height):
        notes.append(f"Runs are cut at their time limits, which {counted(late, 'job')} would exceed at speed 1.")
    return notes


def replay_notes(*scenarios: Scenario) -> list[str]:
    """All that these replays of one log assume."""
    return list(dict.fromkeys([*log_notes(scenarios[0]), *(note for each in scenarios for note in each.notes)]))
