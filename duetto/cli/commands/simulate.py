"""`duetto simulate`"""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from duetto.cli import replay_common
from duetto.cli.options import ConfigDirOption, PolicyOption, TopologyOption
from duetto.cli.output import JsonFlag, print_json, print_table, printable, progress_bar, warn
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.units import parse_duration

if TYPE_CHECKING:
    from duetto.replay import Inputs, Replay

PANEL = "Simulation and training"


def command(
    words: replay_common.Words = None,
    topology: TopologyOption = None,
    policy: PolicyOption = None,
    workload: replay_common.WorkloadOption = None,
    resumable: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Take every job to be resumable, and to need this long to restart."),
    ] = None,
    multirun: Annotated[
        bool, typer.Option("--multirun", "-m", help="Sweep over the listed values in parallel, and rank the runs.")
    ] = False,
    at_once: Annotated[
        int | None, typer.Option(min=1, help="Runs of a sweep at a time.", show_default="one per CPU here")
    ] = None,
    format_name: replay_common.FormatOption = None,
    where: replay_common.WhereOption = None,
    fields: replay_common.FieldsOption = None,
    schedule: Annotated[
        Path | None, typer.Option(help="Write where and when each job ran, as CSV; in a sweep, in each run's folder.")
    ] = None,
    config_dir: ConfigDirOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay a job log, or a generated workload, under one policy."""
    from duetto.platform.formats.outputs import output_file
    from duetto.platform.formats.traces.writer import write_schedule
    from duetto.replay import simulate
    from duetto.sweeps import refuse_sweep

    inputs = replay_common.gather_inputs(words, format_name, where, fields, workload, config_dir)
    if multirun:
        for cost in resumable.split(",") if resumable else ():
            parse_duration(cost)
        options = {"topology": topology, "policy": policy, "workload": workload, "resumable": resumable}
        given = [f"{key}={value}" for key, value in options.items() if value]
        _sweep(replace(inputs, workload=None, overrides=[*given, *inputs.overrides]), schedule, at_once, as_json)
        return
    refuse_sweep(inputs.overrides)
    if inputs.chosen("sweep"):
        raise InputError("this config describes a sweep: add -m to run it")
    replay_common.check_output(schedule, inputs, [topology] if topology else [], [policy] if policy else [])
    restart = None if resumable is None else parse_duration(resumable)
    with progress_bar("Simulating", 1) as progress:
        replay = simulate(inputs, topology, policy, resumable=restart, progress=progress)
    if schedule:
        with output_file(schedule) as file:
            write_schedule(replay.schedule(), file)
    _print_replay(replay, as_json)


def _print_replay(replay: "Replay", as_json: bool) -> None:
    from duetto.replay.descriptions import counted, describe_skipped, describe_topology, replay_notes
    from duetto.replay.trials import RECORDED, policy_label

    scenario, summary = replay.scenario, replay.as_dict()
    replay_common.print_notes(replay_notes(scenario))
    for line in describe_skipped(replay.skipped):
        warn(line)
    if replay.failure:
        replay_common.print_failure(replay.policy, replay.failure)
    if as_json:
        print_json(summary)
        return
    jobs = f"{counted(summary['jobs'], 'job')} of {printable(scenario.source)} ({summary['skipped']:,} skipped)"
    print(f"Simulated {jobs} on {describe_topology(scenario.topology)}.\n")
    recorded = {RECORDED: summary["recorded"]} if summary["recorded"] else {}
    replay_common.print_figures({policy_label(replay.policy, replay.failure): summary} | recorded)


def _sweep(inputs: "Inputs", schedule: Path | None, at_once: int | None, as_json: bool) -> None:
    from duetto.replay.sweep import RESULT, plan_sweep, run_sweep
    from duetto.sweeps import sweep_folder, write_table

    if schedule and (schedule.name != str(schedule) or schedule.name == RESULT):
        raise InputError("in a sweep, --schedule is the name of a file in each run's folder, such as schedule.csv")
    planned = plan_sweep(inputs)
    order = {str(run.folder.absolute()): number for number, run in enumerate(planned)}
    runs, notes = [], []
    with progress_bar("Sweep", len(planned)) as show:
        for run, assumed in run_sweep(inputs, planned, schedule, at_once):
            runs.append(run)
            notes += assumed
            show(len(runs))
    runs.sort(key=lambda run: (math.inf if _problem(run) else run["mean_jct"], order[run["folder"]]))
    rows = [
        {key: value for key, value in run.items() if isinstance(value, str | int | float) and key != "failure"}
        | {"error": _problem(run)}
        for run in runs
    ]
    table = write_table(sweep_folder([run.folder for run in planned]), rows)

    replay_common.print_notes([*notes, f"The table is in {table}"])
    for run in runs:
        if "error" in run:
            warn(f"{run['run']}: {run['error']}")
        elif run["failure"]:
            replay_common.print_failure(run["run"], run["failure"])
    if as_json:
        print_json(runs)
    else:
        titles, cells = replay_common.figure_cells([{} if _problem(run) else run for run in runs])
        lines = (
            ["failed" if _problem(run) else rank, run["run"], run.get("jobs", "-"), run.get("skipped", "-"), *own]
            for rank, (run, own) in enumerate(zip(runs, cells, strict=True), 1)
        )
        print("Simulated runs, by mean JCT.\n")
        print_table(["rank", "run", "jobs", "skipped", *titles], lines, right=["rank", "jobs", "skipped", *titles])
    if failed := sum(bool(_problem(run)) for run in runs):
        raise DuettoError(f"{failed} of {len(runs)} runs failed")


def _problem(run: dict[str, Any]) -> str | None:
    """Why the run cannot be ranked."""
    failure = run.get("failure")
    return f"the policy failed: {failure.strip().splitlines()[-1]}" if failure else run.get("error")
