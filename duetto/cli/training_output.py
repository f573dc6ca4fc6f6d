"""Training in the terminal: progress while it runs, and its results. Importing this loads torch."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import typer

from duetto.cli.output import print_table, printable, progress_bar, warn
from duetto.cli.replay_common import print_figures
from duetto.platform.errors import DuettoError
from duetto.platform.units import format_duration
from duetto.policies.training.plans import TrainingPlan
from duetto.policies.training.progress import Validation
from duetto.replay.ratios import format_ratio
from duetto.sweeps import sweep_folder
from duetto.training import running
from duetto.training.finetuning import Verdict
from duetto.training.running import NOT_IMPROVED, RunSummary, validation


def train_with_progress(plan: TrainingPlan, ray_address: str | None) -> RunSummary:
    run = running.prepare_run(plan)
    _note(f"Training in {plan.folder}")
    with _interruptible(plan.folder), progress_bar("Training", 1) as show:

        def watch(done: float, result: Validation | None) -> None:
            show(done)
            if result:
                # Of each family's own figures, such as `gpu_mean_jct`, only the score is shown.
                details = tuple(f"_{name}" for name in result.validation if name != "score")
                names = dict.fromkeys(["score", *(name for name in result.validation if not name.endswith(details))])
                ratios = "  ".join(f"{name} {result.validation[name]:.4f}" for name in names)
                _note(f"{result.steps:>11,} decisions  {result.phase:<13}  {ratios}")

        summary = running.train(plan, run, ray_address, watch)
    if not summary["improved"]:
        warn(f"this run {NOT_IMPROVED}, so its policy file holds those")
    return summary


def sweep_with_progress(
    plans: Sequence[TrainingPlan], ray_address: str | None, at_once: int | None
) -> list[RunSummary]:
    running.prepare_sweep(plans)
    folder = sweep_folder([plan.folder for plan in plans])
    _note(f"Training {len(plans)} runs in {folder}")
    done = 0
    with _interruptible(folder), progress_bar("Sweep", len(plans)) as show:

        def ended(run: RunSummary) -> None:
            nonlocal done
            show(done := done + 1)
            if "error" in run:
                warn(f"{run['run']}: {run['error']}")
            elif not run["improved"]:
                warn(f"{run['run']}: {NOT_IMPROVED}, so its policy file holds those")
            else:
                _note(f"{run['run']}: score {validation(run)['score']:.4f}")

        runs = running.sweep(plans, ray_address, at_once, ended)
    _note(f"The table is in {running.save_ranking(folder, runs)}")
    return runs


def print_run(run: RunSummary) -> None:
    best, score = run["best"], validation(run)["score"]
    print(f"Trained on {run['steps']:,} decisions in {format_duration(run['seconds'])}.")
    print(f"Best checkpoint: score {score:.4f} after {best['steps']:,} decisions ({best['phase']}).")
    if not run["improved"]:
        print("No checkpoint beat the starting weights in validation, so the policy file holds those.")
    print(printable(run["policy"]))


def print_ranking(runs: Sequence[RunSummary]) -> None:
    names = list(dict.fromkeys(["score", *(name for run in runs for name in validation(run))]))
    notes = ["note"] * any(run.get("improved") is False for run in runs)
    rows = [
        [
            rank if "best" in run else "failed",
            run["run"],
            *(f"{validation(run)[name]:.4f}" if name in validation(run) else "-" for name in names),
            *(NOT_IMPROVED if run.get("improved") is False else "" for _ in notes),
            run.get("policy", run["folder"]),
        ]
        for rank, run in enumerate(runs, 1)
    ]
    print_table(["rank", "run", *names, *notes, "policy"], rows, right=["rank", *names])


def print_verdict(verdict: Verdict, improved_in_training: bool) -> None:
    replays = verdict.figures["old"]
    print(f"Simulated the latest {replays[0]['jobs']:,} jobs, which training never saw, {len(replays)} times.\n")
    changes = {
        title: {name: format_ratio(verdict.ratio(figure, name)) for name in ("planner", "new")}
        for title, figure in (("JCT vs old", "mean_jct"), ("objective vs old", "cost"))
    }
    print_figures({name: each[0] for name, each in verdict.figures.items()}, changes)
    print()
    if not improved_in_training:
        print("No checkpoint beat the old weights in validation, so the new file holds those.")
    if verdict.outcome == "better":
        switch = f"duetto policy set {shlex.quote(str(verdict.policy))}"
        print(printable(f"The new policy is better. To switch to it: {switch}"))
    else:
        finding = "worse" if verdict.outcome == "worse" else "not clearly better"
        print(printable(f"The new policy, {verdict.policy}, is {finding} on these jobs. Keep the old one."))


@contextmanager
def _interruptible(folder: Path) -> Iterator[None]:
    """Says how to go on after Ctrl-C."""
    try:
        with redirect_stdout(sys.stderr):  # Ray reports a lost worker on standard output
            yield
    except KeyboardInterrupt:
        _note(f"Interrupted. To continue: duetto train --resume {shlex.quote(str(folder))}")
        raise typer.Abort from None
    except OSError as error:
        raise DuettoError(f"{error.filename or folder}: {error.strerror or error}") from error


def _note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)
