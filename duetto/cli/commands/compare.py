"""`duetto compare`"""

from typing import Annotated

import typer

from duetto.cli import replay_common
from duetto.cli.options import ConfigDirOption
from duetto.cli.output import JsonFlag, print_json, progress_bar, warn
from duetto.platform.formats.packaged import packaged_files
from duetto.platform.units import parse_duration

PANEL = "Simulation and training"

Topologies = Annotated[
    list[str] | None,
    typer.Option(
        "--topology",
        "-t",
        help="A packaged topology, a file, or `log` to draft it from the log. Repeat it to ask what if.",
        autocompletion=lambda: [*packaged_files("topology"), "log"],
    ),
]
Baseline = Annotated[str | None, typer.Option(help="The policy to measure against. By default easy, or the first.")]


def command(
    words: replay_common.Words = None,
    topologies: Topologies = None,
    policies: replay_common.PoliciesOption = None,
    baseline: Baseline = None,
    resumable: replay_common.RestartCostsOption = None,
    replays: replay_common.ReplaysOption = None,
    report: replay_common.ReportOption = None,
    workload: replay_common.WorkloadOption = None,
    format_name: replay_common.FormatOption = None,
    where: replay_common.WhereOption = None,
    fields: replay_common.FieldsOption = None,
    config_dir: ConfigDirOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay a job log, or a generated workload, under several policies side by side."""
    from duetto.cli import comparison_output
    from duetto.replay import compare

    inputs = replay_common.gather_inputs(words, format_name, where, fields, workload, config_dir)
    replay_common.check_output(report, inputs, topologies or (), [*(policies or ()), *filter(None, [baseline])])
    with progress_bar("Comparing", 1) as progress:
        comparison = compare(
            inputs,
            topologies or (),
            policies or (),
            baseline=baseline,
            replays=replays or (replay_common.REPLAYS_FOR_REPORT if report else 1),
            resumable=[parse_duration(cost) for cost in resumable or ()],
            progress=progress,
        )
    comparison_output.print_warnings(comparison)
    if baseline not in (None, comparison.baseline):
        warn(f"{baseline} failed, so changes are measured from {comparison.baseline} instead")
    if as_json:
        print_json(comparison.as_dict())
    else:
        comparison_output.print_comparison(comparison)
    if report:
        comparison_output.write_report(comparison, report)
