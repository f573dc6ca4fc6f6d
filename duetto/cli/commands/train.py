"""`duetto train`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from duetto.cli import replay_common
from duetto.cli.options import ConfigDirOption, TopologyOption
from duetto.cli.output import JsonFlag, print_json
from duetto.platform.errors import DuettoError, InputError

PANEL = "Simulation and training"

RayAddressOption = Annotated[
    str | None, typer.Option("--ray-address", help="Use all the CPUs of this Ray cluster, from one of its nodes.")
]


def command(
    words: replay_common.Words = None,
    multirun: Annotated[
        bool, typer.Option("--multirun", "-m", help="Sweep over the listed values in parallel, and rank the runs.")
    ] = False,
    topology: TopologyOption = None,
    resume: Annotated[Path | None, typer.Option(help="Continue the run or the sweep in this folder.")] = None,
    ray_address: RayAddressOption = None,
    at_once: Annotated[
        int | None, typer.Option(min=1, help="Runs of a sweep at a time.", show_default="one per CPU here")
    ] = None,
    format_name: replay_common.FormatOption = None,
    where: replay_common.WhereOption = None,
    fields: replay_common.FieldsOption = None,
    config_dir: ConfigDirOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a policy with PPO or A3C, as in: duetto train trainer=ppo topology=cloud trainer.steps=100000"""
    from duetto.training import log_source, planning

    inputs = replay_common.gather_inputs(words, format_name, where, fields, config_dir=config_dir)
    overrides = [*([f"topology={topology}"] if topology else []), *inputs.overrides]
    adapt: planning.Adapt = dict
    notes: list[str] = []
    if inputs.trace is not None:
        if resume:
            raise InputError("a resumed run keeps its workload, so give no log")
        source, overrides = log_source.split_words(replace(inputs, overrides=overrides))
        adapt, notes = source.apply, source.notes
    if resume:
        plans = planning.plan_resumption(resume, overrides, config_dir)
    elif multirun:
        plans = planning.plan_sweep(overrides, config_dir, adapt)
    else:
        plans = [planning.plan_run(overrides, config_dir, adapt)]
    replay_common.print_notes(notes)

    from duetto.cli import training_output  # loads torch, so a mistake above is reported sooner

    if len(plans) == 1 and not multirun:
        run = training_output.train_with_progress(plans[0], ray_address)
        (print_json if as_json else training_output.print_run)(run)
        return
    runs = training_output.sweep_with_progress(plans, ray_address, at_once)
    (print_json if as_json else training_output.print_ranking)(runs)
    if failed := sum("error" in run for run in runs):
        raise DuettoError(f"{failed} of {len(runs)} runs failed")
