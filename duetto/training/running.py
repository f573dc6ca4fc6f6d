"""Runs training plans, and summarises what came of them. Importing this loads torch."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from duetto.actors.training import launch
from duetto.platform.errors import DuettoError
from duetto.policies.training.plans import BEST, IMITATION, TrainingPlan
from duetto.policies.training.progress import TrainingProgress
from duetto.policies.training.run import TrainingRun, Watcher
from duetto.sweeps import write_table

RunSummary = dict[str, Any]
"""What `duetto train --json` prints for one run."""

NOT_IMPROVED = "did not improve on its starting weights"


def prepare_run(plan: TrainingPlan) -> TrainingRun:
    """Checks the plan, and only then writes its folder."""
    run = TrainingRun(plan)
    plan.save()
    return run


def train(plan: TrainingPlan, run: TrainingRun, ray_address: str | None, watch: Watcher) -> RunSummary:
    return _summary(plan, launch.train(run, ray_address, watch))


def prepare_sweep(plans: Sequence[TrainingPlan]) -> None:
    """Checks every plan, and only then writes their folders."""
    for plan in plans:
        plan.settings()
    for plan in plans:
        plan.save()


def sweep(
    plans: Sequence[TrainingPlan], ray_address: str | None, at_once: int | None, ended: Callable[[RunSummary], object]
) -> list[RunSummary]:
    """The runs' summaries, best first. A run that fails stops no other."""
    summaries = []
    with launch.cluster(ray_address, len(plans)):
        for plan, outcome in launch.sweep(plans, at_once):
            summaries.append(_summary(plan, outcome))
            ended(summaries[-1])
    return sorted(summaries, key=lambda run: (validation(run).get("score", math.inf), run["folder"]))


def save_ranking(folder: Path, runs: Sequence[RunSummary]) -> Path:
    rows = [
        {
            "run": run["run"],
            **validation(run),
            "note": NOT_IMPROVED if run.get("improved") is False else None,
            "policy_file": run.get("policy"),
            "folder": run["folder"],
            "error": run.get("error"),
        }
        for run in runs
    ]
    return write_table(folder, rows)


def validation(run: RunSummary) -> dict[str, float]:
    """The figures of the run's best checkpoint; none if it failed."""
    return run["best"]["validation"] if "best" in run else {}


def _summary(plan: TrainingPlan, outcome: TrainingProgress | DuettoError) -> RunSummary:
    summary = {"run": plan.label, "folder": str(plan.folder)}
    if isinstance(outcome, DuettoError):
        return summary | {"error": str(outcome)}
    imitation = plan.folder / IMITATION
    return summary | {
        "policy": str(plan.folder / BEST),
        "imitation": str(imitation) if imitation.exists() else None,
        "steps": outcome.steps,
        "seconds": outcome.seconds,
        "improved": outcome.best is not None and outcome.best.phase != "start",
        "first": msgspec.to_builtins(outcome.first),
        "best": msgspec.to_builtins(outcome.best),
    }
