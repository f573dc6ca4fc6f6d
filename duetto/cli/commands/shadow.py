"""`duetto shadow`"""

import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from duetto.cli import replay_common
from duetto.cli.options import ConfigDirOption, Overrides
from duetto.cli.output import JsonFlag, print_json, progress_bar
from duetto.platform.units import parse_duration

PANEL = "Simulation and training"


def command(
    overrides: Overrides = None,
    policies: replay_common.PoliciesOption = None,
    since: Annotated[str | None, typer.Option(metavar="DURATION", help="Only jobs submitted that lately.")] = None,
    resumable: replay_common.RestartCostsOption = None,
    replays: replay_common.ReplaysOption = None,
    report: replay_common.ReportOption = None,
    config_dir: ConfigDirOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what other policies would have done with the running service's jobs, beside what really happened."""
    from duetto.cli import comparison_output
    from duetto.client import Client
    from duetto.replay import Inputs
    from duetto.replay.shadow import shadow

    inputs = Inputs(overrides=overrides or (), config_dir=config_dir)
    replay_common.check_output(report, inputs, (), policies or ())
    with Client() as client, tempfile.TemporaryDirectory() as folder, progress_bar("Comparing", 1) as progress:
        comparison = shadow(
            client,
            Path(folder),
            policies or (),
            inputs,
            since=time.time() - parse_duration(since) if since else 0,
            replays=replays or (replay_common.REPLAYS_FOR_REPORT if report else 1),
            resumable=[parse_duration(cost) for cost in resumable or ()],
            progress=progress,
        )
    comparison_output.print_warnings(comparison)
    if as_json:
        print_json({"live_policy": comparison.live_policy, **comparison.as_dict()})
    else:
        comparison_output.print_comparison(comparison)
    if report:
        comparison_output.write_report(comparison, report)
