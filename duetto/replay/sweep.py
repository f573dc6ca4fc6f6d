"""`simulate -m`: one simulation for each combination of the listed values, several at a time."""

import json
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from duetto.platform.errors import DuettoError, InputError
from duetto.platform.formats.outputs import output_file
from duetto.platform.formats.traces.writer import write_schedule
from duetto.replay.descriptions import replay_notes
from duetto.replay.inputs import Inputs
from duetto.replay.single_policy import simulate
from duetto.sweeps import TABLE, ConfigSweeps, SweepRun, sweep_folder

RESULT = "result.json"


class RunReport(NamedTuple):
    summary: dict[str, Any]  # `run` and `folder`, and then `error` or what `simulate --json` prints
    notes: list[str]


def plan_sweep(inputs: Inputs) -> list[SweepRun]:
    """The runs, with their folders made."""
    sweeps = ConfigSweeps("simulate", inputs.config_dir, lambda words: replace(inputs, overrides=words).hydra_words())
    runs = sweeps.runs(inputs.overrides)
    folder = sweep_folder([run.folder for run in runs])
    if (folder / TABLE).exists():
        raise InputError(f"{folder} already holds a sweep; choose another folder with hydra.sweep.dir=FOLDER")
    for run in runs:
        try:
            run.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make {run.folder}: {error.strerror}") from error
    return runs


def run_sweep(
    inputs: Inputs, runs: Sequence[SweepRun], schedule: Path | None, at_once: int | None
) -> Iterator[RunReport]:
    """Each run's report, as it ends. A run that fails stops no other."""
    workers = min(at_once or len(os.sched_getaffinity(0)), len(runs))
    if workers == 1:
        yield from (_run(inputs, run, schedule) for run in runs)
        return
    # A forked process would inherit polars' locks without its threads.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        futures = {pool.submit(_run, inputs, run, schedule): run for run in runs}
        for future in as_completed(futures):
            try:
                yield future.result()
            except BrokenProcessPool:
                error = "a process of the sweep was killed; if memory ran out, lower --at-once"
                yield RunReport(_identity(futures[future]) | {"error": error}, [])
    finally:
        pool.shutdown(cancel_futures=True)


def _identity(run: SweepRun) -> dict[str, Any]:
    return {"run": run.label, "folder": str(run.folder.absolute())}


def _run(inputs: Inputs, run: SweepRun, schedule: Path | None) -> RunReport:
    try:
        replay = simulate(replace(inputs, overrides=run.words))
        if not replay.result.records:
            raise InputError(f"no job can run; {': '.join(replay.result.skipped[0])}")
        summary = _identity(run) | replay.as_dict()
        with output_file(run.folder / RESULT) as file:
            json.dump({"overrides": run.words} | summary, file, indent=2)
        if schedule:
            with output_file(run.folder / schedule) as file:
                write_schedule(replay.schedule(), file)
    except DuettoError as error:
        return RunReport(_identity(run) | {"error": str(error)}, [])
    return RunReport(summary, replay_notes(replay.scenario))
