"""What the tasks that train job policies share: drawing scenarios, and scoring a policy against the baselines."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np

from duetto.platform.core.policy import Policy
from duetto.platform.core.rules import NO_RULES
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import validate
from duetto.platform.formats.topologies import topology_from_config
from duetto.platform.simulation.simulator import simulate
from duetto.platform.topology import NonNegative
from duetto.platform.workloads.sessions import Workload
from duetto.platform.workloads.varied import FAMILIES, Scenario
from duetto.policies.heuristics.backfilling import Saf
from duetto.policies.heuristics.planner import Planner
from duetto.policies.objective import Objective
from duetto.policies.training.task import TrainingTask, Weights

NOTHING_TO_PLAY = "the workload has no job that takes time and fits the topology"
_REPORTED = ("mean_jct", "p99_jct", "mean_bounded_slowdown", "mean_fee", "max_wait")


class ScenarioTask(TrainingTask):
    """Episodes come from the `workload` on the `topology` or, if `families` gives shares, from random clusters."""

    rules = NO_RULES

    def __init__(
        self,
        topology: Mapping[str, Any],
        workload: Workload,
        objective: Mapping[str, float] | None,
        validation_workload: Workload | None,
        families: Mapping[str, float] | None,
        family_jobs: int,
        validation_cases: int,
        exploration: float,
    ) -> None:
        self.topology, self.workload = topology_from_config(dict(topology)), workload
        self.validation_workload = validation_workload or workload
        self.objective = validate(objective or {}, Objective, "task.objective")
        self._families = validate(families or {}, dict[str, NonNegative], "task.families")
        if unknown := self._families.keys() - FAMILIES.keys():
            raise InputError(f"task.families: no family {min(unknown)!r}; there are {', '.join(FAMILIES)}")
        if min(family_jobs, validation_cases, exploration) <= 0:
            raise InputError("task.family_jobs, task.validation_cases and task.exploration must be positive")
        self._family_jobs, self._cases, self._exploration = family_jobs, validation_cases, exploration
        self._baselines: dict[int, dict[str, float]] = {}
        self._latest: dict[tuple[int, bool], tuple[str, Scenario]] = {}

    @abstractmethod
    def policy(self, weights: Weights) -> Policy:
        """The policy that would serve with these weights."""

    def job_count(self, family: str, validation: bool) -> int:
        return self._family_jobs

    def scenario(self, seed: int, validation: bool = False) -> tuple[str, Scenario]:
        """The family's name, and the cluster and jobs that the seed draws. The latest is kept, to be played again."""
        if (seed, validation) not in self._latest:
            self._latest = {(seed, validation): self._draw(seed, validation)}
        return self._latest[seed, validation]

    def _draw(self, seed: int, validation: bool) -> tuple[str, Scenario]:
        if not any(self._families.values()):
            workload = self.validation_workload if validation else self.workload
            return "", (self.topology, workload.generate(self.topology, seed))
        # The golden ratio spreads consecutive seeds evenly over the families.
        shares = np.cumsum(list(self._families.values()))
        family = list(self._families)[np.searchsorted(shares, seed * 0.6180339887 % 1 * shares[-1], side="right")]
        return family, FAMILIES[family](seed, self.job_count(family, validation))

    def validation_cases(self) -> int:
        return self._cases

    def validate(self, weights: Weights, case: int) -> dict[str, float]:
        """Ratios to `planner` or, where jobs have limits and no estimates, to whichever of it and `saf` is better."""
        family, scenario = self.scenario(case, validation=True)
        if case not in self._baselines:
            only_limits = any(each.job.limit and each.job.estimate is None for each in scenario[1])
            rivals = [Planner(), Saf()] if only_limits else [Planner()]
            self._baselines[case] = min((self._play(scenario, each) for each in rivals), key=lambda m: m["cost"])
        baseline, ours = self._baselines[case], self._play(scenario, self.policy(weights))
        ratios = {name: ours[name] / baseline[name] for name in _REPORTED if ours[name] and baseline[name]}
        ratios["score"] = math.exp(ours["cost"] - baseline["cost"])
        return ratios | ({f"{family}_{name}": ratio for name, ratio in ratios.items()} if family else {})

    def _play(self, scenario: Scenario, policy: Policy) -> dict[str, float]:
        topology, trace = scenario
        metrics = simulate(trace, topology, policy, self.rules).metrics()
        if not metrics["mean_jct"]:
            raise InputError(NOTHING_TO_PLAY)
        return metrics | {"cost": self.objective.cost(metrics, fmean(each.runtime for each in trace))}

    @property
    def training_data(self) -> str:
        shares = ", ".join(f"{share:g} {name}" for name, share in self._families.items() if share)
        return f"generated clusters and jobs only ({shares})" if shares else repr(self.workload)
