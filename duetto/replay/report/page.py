"""Gathers what the report shows, and fills in its template."""

import math
from importlib.metadata import version
from itertools import cycle
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from duetto.platform.core.rules import Rules
from duetto.platform.formats.documents import as_plain_data
from duetto.platform.units import MILLI, format_duration
from duetto.replay.descriptions import FIGURES, counted, describe_skipped, describe_topology, log_notes, shown_figures
from duetto.replay.groups import Group, losers
from duetto.replay.report import charts
from duetto.replay.scenario import PERTURBATION, Scenario
from duetto.replay.summary import Summary
from duetto.replay.trials import COMPARED, Trials

_MOST_USERS = 12  # the busiest
_MOST_LOSERS = 4  # shown as well, however few their jobs
# People who are colour-blind can tell these apart.
_COLOURS = ("#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b5cd6", "#8c6d31")
_BASELINE_COLOUR, _CHALLENGER_COLOUR, _RECORDED_COLOUR = "#3b4350", "#0a66d6", "#98a0ad"
_WIDEST_BAR = 4  # as a ratio, either way


class Charts(NamedTuple):
    lines: dict[str, charts.Line]
    jct: str
    wait: str
    over_time: str
    over_time_narrow: str  # for a phone
    devices: str  # what `over_time` shows in use


class GroupTable(NamedTuple):
    title: str
    groups: list[Group]
    remark: str = ""


def render(comparison: Trials, summary: Summary) -> str:
    first = comparison.scenarios[0]
    baseline = comparison.on(first)[comparison.baseline]
    colours = {baseline.policy: _BASELINE_COLOUR, comparison.recorded_label: _RECORDED_COLOUR}
    if summary.challenger:
        colours[summary.challenger.policy] = _CHALLENGER_COLOUR
    colours |= zip([name for name in comparison.on(first) if name not in colours], cycle(_COLOURS), strict=False)
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=format_duration, counted=counted, described=describe_topology, bar=_bar)
    recorded = comparison.recorded()
    rows = [trial.figures[0] for trial in comparison.trials] + ([recorded.figures()] if recorded else [])
    priced = any(row.get("mean_fee") for row in rows)
    return environment.get_template("page.html").render(
        comparison=comparison,
        first=first,
        baseline=baseline,
        summary=summary,
        recorded=recorded and recorded.figures(),
        colours=colours,
        figures=FIGURES,
        columns=[figure for figure in shown_figures(rows) if priced or figure != "mean_fee"],
        compared=COMPARED,
        charts=[_charts(comparison, scenario, colours) for scenario in comparison.scenarios],
        group_tables=_group_tables(summary.groups) if summary.groups else [],
        failures={trial.policy: trial.failure for trial in comparison.trials if trial.failure},
        skipped=describe_skipped,
        notes=[*log_notes(first), _rules(first.rules)],
        perturbation=PERTURBATION,
        version=version("duetto"),
    )


def _group_tables(groups: dict[str, list[Group]]) -> list[GroupTable]:
    users = sorted(groups["user"], key=lambda user: -user.jobs)
    worse = losers(users)
    shown = list(dict.fromkeys([*users[:_MOST_USERS], *worse[:_MOST_LOSERS]]))
    remark = (
        f"Of {len(users):,} users, {sum(user.direction == 'better' for user in users):,} gain and {len(worse):,} lose."
    )
    if len(shown) < len(users):
        remark += " Shown are the busiest, and those who lose most; --json has all."
    tables = [GroupTable("Job size", groups["size"]), GroupTable("Run time", groups["runtime"])]
    return [GroupTable("User", shown, remark), *tables] if len(users) > 1 else tables


def _charts(comparison: Trials, scenario: Scenario, colours: dict[str, str]) -> Charts:
    timings = {name: trial.timings[0] for name, trial in comparison.on(scenario).items() if not trial.failure}
    if scenario is comparison.scenarios[0] and (recorded := comparison.recorded()):
        timings[comparison.recorded_label] = recorded
    timings = timings or {comparison.baseline: comparison.on(scenario)[comparison.baseline].timings[0]}
    bold = (_BASELINE_COLOUR, _CHALLENGER_COLOUR)
    lines = {
        name: charts.Line(colours[name], name == comparison.recorded_label, colours[name] in bold, each)
        for name, each in timings.items()
    }
    # As in the figure `utilization`: the kinds of accelerator that the jobs used or, if they used none, the CPUs.
    numbers = [entry.job.id for entry in scenario.jobs]
    totals = np.zeros((max(numbers) + 1, 4))
    totals[numbers] = [entry.job.request.totals for entry in scenario.jobs]
    ran = totals[next(iter(timings.values())).jobs].sum(axis=0)
    kinds = {kind: column for kind, column in (("gpu", 2), ("fpga", 3)) if ran[column]} or {"cpu": 0}
    machines = scenario.topology.machines
    devices = (group.count for node in machines for group in node.devices if group.kind in kinds)
    capacity = sum(node.cpus for node in machines) if "cpu" in kinds else sum(devices)
    amounts = totals[:, list(kinds.values())].sum(axis=1) / MILLI
    drawn, origin = list(lines.values()), scenario.log.origin if scenario.log else None
    return Charts(
        lines,
        charts.distribution(drawn, "jct"),
        charts.distribution(drawn, "wait"),
        charts.over_time(drawn, amounts, capacity, origin, narrow=False),
        charts.over_time(drawn, amounts, capacity, origin, narrow=True),
        " and ".join(f"{kind.upper()}s" for kind in kinds),
    )


def _bar(ratio: float) -> float:
    """The width, in percent, of a bar that goes either way from the middle on a logarithmic scale."""
    return round(min(abs(math.log(ratio, _WIDEST_BAR)), 1) * 50, 1)


def _rules(rules: Rules) -> str:
    named = {"ageing": "ageing", "fair_share": "fair share", "quotas": "quotas", "preemption": "preemption"}
    on = [title for key, title in named.items() if key in as_plain_data(rules)]
    if not on:
        return "Ageing, fair share, quotas and preemption are off, so each policy is exactly its own rule."
    return f"These rules hold under every policy: {', '.join(on)}."
