"""`duetto finetune`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from duetto.cli import replay_common
from duetto.cli.commands.train import RayAddressOption
from duetto.cli.options import TopologyOption
from duetto.cli.output import JsonFlag, print_json, progress_bar

PANEL = "Simulation and training"

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[TRACE] [KEY=VALUE]...",
        help="A job log, then overrides as for train. Without a log, the running service's history is used.",
        show_default=False,
    ),
]


def command(
    words: Words = None,
    topology: TopologyOption = None,
    policy: Annotated[
        Path | None,
        typer.Option("--policy", "-p", help="The policy file to start from.", show_default="the shipped one"),
    ] = None,
    held_out: Annotated[
        float, typer.Option(min=0.05, max=0.5, help="The latest share of the jobs, to judge on.")
    ] = 0.2,
    replays: Annotated[int, typer.Option(min=2, max=1000, help="Perturbed runs of each policy on those jobs.")] = 5,
    format_name: replay_common.FormatOption = None,
    where: replay_common.WhereOption = None,
    fields: replay_common.FieldsOption = None,
    ray_address: RayAddressOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Fine-tune the dual agents on a cluster's history, and compare old and new on its latest jobs."""
    from duetto.training import finetuning, log_source, planning

    inputs = replay_common.gather_inputs(words, format_name, where, fields)
    start = finetuning.starting_words(None if policy == Path("dual") else policy)
    folder = planning.run_folder([*start, *log_source.split_words(inputs)[1]], None)
    if inputs.trace is None:
        trace, served = finetuning.export_to(folder)
        inputs = replace(inputs, trace=trace)
        topology = topology or (None if inputs.chosen("topology") else str(served))
    if topology:
        inputs = replace(inputs, overrides=[f"topology={topology}", *inputs.overrides])
    source, overrides = log_source.split_words(inputs, held_out)
    plan = planning.plan_in(folder, [*start, *overrides], None, source.apply)
    replay_common.print_notes(source.notes)

    from duetto.cli import training_output  # loads torch, so a mistake above is reported sooner

    run = training_output.train_with_progress(plan, ray_address)
    with progress_bar("Comparing", 1) as progress:
        verdict = finetuning.judge(plan, source.latest(plan.config), replays, progress)
    if as_json:
        print_json(run | verdict.as_dict())
    else:
        training_output.print_verdict(verdict, improved_in_training=run["improved"])
