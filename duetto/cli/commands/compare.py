"""`duetto compare`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from duetto.cli import replaying
from duetto.cli.options import ConfigDirOption
from duetto.cli.output import JsonFlag, print_json, printable, progress_bar, warn
from duetto.platform.formats.packaged import packaged_files

if TYPE_CHECKING:
    from duetto.replay import Comparison

PANEL = "Simulation and training"
REPLAYS_FOR_REPORT = 5

Topologies = Annotated[
    list[str] | None,
    typer.Option(
        "--topology",
        "-t",
        help="A packaged topology, a file, or `log` to draft it from the log. Repeat it to ask what if.",
        autocompletion=lambda: [*packaged_files("topology"), "log"],
    ),
]
Policies = Annotated[
    list[str] | None,
    typer.Option(
        "--policy",
        "-p",
        help="As for simulate; repeat it. By default: fifo, sjf, easy, saf, planner and dual.",
        autocompletion=lambda: list(packaged_files("policy")),
    ),
]
Baseline = Annotated[str | None, typer.Option(help="The policy to measure against. By default easy, or the first.")]
Replays = Annotated[
    int | None,
    typer.Option(
        min=1, max=1000, help="Runs of each policy; all but one are perturbed. By default 1, or 5 for a report."
    ),
]


def command(
    words: replaying.Words = None,
    topologies: Topologies = None,
    policies: Policies = None,
    baseline: Baseline = None,
    replays: Replays = None,
    report: Annotated[Path | None, typer.Option(help="Write a self-contained HTML page.")] = None,
    workload: replaying.WorkloadOption = None,
    format_name: replaying.FormatOption = None,
    where: replaying.WhereOption = None,
    fields: replaying.FieldsOption = None,
    config_dir: ConfigDirOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay a job log, or a generated workload, under several policies side by side."""
    from duetto.platform.formats.traces.writer import output_file
    from duetto.replay import compare
    from duetto.replay.describing import describe_skipped, log_notes

    inputs = replaying.gather_inputs(words, format_name, where, fields, workload, config_dir)
    replaying.check_output(report, inputs)
    replays = replays or (REPLAYS_FOR_REPORT if report else 1)
    with progress_bar("Comparing", 1) as progress:
        comparison = compare(
            inputs, topologies or (), policies or (), baseline=baseline, replays=replays, progress=progress
        )
    scenarios = comparison.scenarios
    replaying.print_notes([*log_notes(scenarios[0]), *(note for scenario in scenarios for note in scenario.notes)])
    for line in dict.fromkeys(line for trial in comparison.trials for line in describe_skipped(trial.skipped)):
        warn(line)
    if as_json:
        print_json(comparison.as_dict())
    else:
        _print(comparison)
    if report:
        page = comparison.report()
        with output_file(report) as file:
            file.write(page)
        replaying.print_notes([f"The report is in {report}"])


def _print(comparison: "Comparison") -> None:
    from duetto.replay.describing import counted, describe_topology
    from duetto.replay.ratios import spelt
    from duetto.replay.verdict import verdict

    first = comparison.scenarios[0]
    for scenario in comparison.scenarios:
        trials = comparison.on(scenario)
        baseline = trials[comparison.baseline]
        rows = {name: trial.typical for name, trial in trials.items()}
        changes = {name: spelt(trial.over(baseline)) for name, trial in trials.items() if trial is not baseline}
        extra = {f"JCT vs {printable(baseline.policy)}": changes}
        if scenario is not first:
            before = comparison.on(first)
            changes = {name: spelt(trial.over_on_common_jobs(before[name])) for name, trial in trials.items()}
            extra[f"JCT vs {printable(first.name)}"] = changes
        elif recorded := comparison.recorded():
            rows["(recorded)"] = recorded.figures()
        jobs, skipped = baseline.figures[0]["jobs"], baseline.figures[0]["skipped"]
        place = f"{scenario.name}: " * (len(comparison.scenarios) > 1) + describe_topology(scenario.topology)
        print(printable(f"Simulated {counted(jobs, 'job')} of {scenario.source} ({skipped:,} skipped) on {place}."))
        print()
        replaying.print_figures(rows, extra)
        print()
    found = verdict(comparison)
    for sentence in (found.headline, *found.details):
        print(printable(sentence))
