"""Fine-tuning the dual agents on a log, then judging old against new on the jobs that training never saw."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from duetto.client import Client
from duetto.client.history import export_history
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import validate
from duetto.policies.dual.policy import KIND, SHIPPED_WEIGHTS
from duetto.policies.files import read_policy_file
from duetto.policies.objective import Objective
from duetto.policies.training.plans import BEST, TrainingPlan
from duetto.replay.ratios import Ratio, paired_ratio
from duetto.replay.scenario import Progress, Scenario
from duetto.replay.trials import COMPARED

_DUAL = "duetto.policies.dual.policy.DualPolicy"
_PLANNER = {"_target_": "duetto.policies.heuristics.planner.Planner"}


def starting_words(policy: Path | None) -> list[str]:
    """Overrides that continue from the policy file, with its network and its objective."""
    path = (policy or SHIPPED_WEIGHTS).absolute()
    settings = read_policy_file(path, KIND).description.network
    size = settings.get("size") or settings.get("architecture", {})  # the latter in a file of format 1
    sections = {"network": size, "objective": settings.get("objective", {})}
    words = [f"++task.{name}.{key}={value}" for name, section in sections.items() for key, value in section.items()]
    quoted = str(path).replace("'", r"\'")
    return ["task=finetune", f"start_from='{quoted}'", *words]


def export_to(folder: Path) -> tuple[Path, Path]:
    """Writes the running service's ended jobs and its nodes into the folder, and gives the two files."""
    trace, topology = folder / "history.csv", folder / "topology.yaml"
    with Client() as client:
        client.info()  # so that no folder is made if there is no service
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{folder}: {error.strerror}") from error
        export_history(client, trace, topology)
    return trace, topology


@dataclass(frozen=True)
class Verdict:
    figures: dict[str, list[dict[str, float]]]  # by policy, then by replay; `cost` is the objective's
    policy: Path  # the new one

    def ratio(self, figure: str, policy: str = "new") -> Ratio | None:
        return paired_ratio(*([replay[figure] for replay in self.figures[name]] for name in (policy, "old")))

    @property
    def outcome(self) -> str:
        ratio = self.ratio("cost")
        if ratio is None or not ratio.is_clear:
            return "unclear"
        return "better" if ratio.value < 1 else "worse"

    def as_dict(self) -> dict[str, Any]:
        ratios = {figure: self.ratio(figure) for figure in ("cost", *COMPARED)}
        return {
            "verdict": self.outcome,
            "held_out": {name: replays[0] for name, replays in self.figures.items()},
            "new_over_old": {figure: ratio and ratio._asdict() for figure, ratio in ratios.items()},
        }


def judge(plan: TrainingPlan, latest: Scenario, replays: int, progress: Progress | None = None) -> Verdict:
    new = plan.folder / BEST
    objective = validate(plan.config["task"]["objective"], Objective, "task.objective")
    policies = {
        "planner": _PLANNER,
        "old": {"_target_": _DUAL, "file": plan.config["start_from"]},
        "new": {"_target_": _DUAL, "file": str(new)},
    }
    figures: dict[str, list[dict[str, float]]] = {name: [] for name in policies}
    for number in range(replays):
        scenario = latest.perturbed(number)
        for name, config in policies.items():
            metrics = scenario.run(config).metrics()
            if not metrics["mean_jct"]:
                raise InputError(f"{new} is trained, but no held-out job takes time and fits the topology")
            cost = objective.cost(metrics, fmean(entry.runtime for entry in scenario.jobs))
            figures[name].append(metrics | {"cost": math.exp(cost)})
        if progress:
            progress((number + 1) / replays)
    return Verdict(figures, new)
