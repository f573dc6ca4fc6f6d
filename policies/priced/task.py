"""A search over the prices of the booking rule, which writes policy files of format 1.

Each problem is played twice, with opposite perturbations of the prices that last for the whole episode. Although the
trainers take the rounds, that makes it much like an evolution strategy: no single decision is credited.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import msgspec
import numpy as np
import torch
import tree

from duetto.platform.core.policy import Policy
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
from duetto.policies.priced.exploration import ExploringAgents, Noise, RecordedRound, log_density
from duetto.policies.priced.network import Architecture, NetworkAgents
from duetto.policies.priced.trainable import TrainableAgents
from duetto.policies.priced.trained import KIND, AgentPricesPolicy
from duetto.policies.training.task import Nest, Rollout, Task, Weights

_ROUNDS_KEPT = 12  # of an episode; they share its noise and its return, so more would add little
_JOB_ROWS, _SITE_ROWS = 6, 3  # of a round
_ROW_WEIGHTS = np.array([1 / _JOB_ROWS] * _JOB_ROWS + [1 / _SITE_ROWS] * _SITE_ROWS, np.float32)
_CLEAR_GAP = 0.02  # returns level off beyond this gap in cost, so that chaotic scenarios do not dominate
_REPORTED = ("mean_jct", "p99_jct", "mean_bounded_slowdown", "mean_fee", "max_wait")


class PricesTask(Task):
    """Episodes come from the `workload` on the `topology` or, if `families` gives shares, from random clusters."""

    kind = KIND

    def __init__(
        self,
        topology: Mapping[str, Any],
        workload: Workload,
        objective: Mapping[str, float] | None = None,
        network: Mapping[str, Any] | None = None,
        validation_workload: Workload | None = None,
        families: Mapping[str, float] | None = None,
        family_jobs: int = 300,
        validation_cases: int = 8,
        exploration: float = 1.0,
    ) -> None:
        self.topology, self.workload = topology_from_config(dict(topology)), workload
        self.validation_workload = validation_workload or workload
        self.objective = validate(objective or {}, Objective, "task.objective")
        self.architecture = validate(network or {}, Architecture, "task.network")
        self._families = validate(families or {}, dict[str, NonNegative], "task.families")
        if unknown := self._families.keys() - FAMILIES.keys():
            raise InputError(f"task.families: no family {min(unknown)!r}; there are {', '.join(FAMILIES)}")
        if min(family_jobs, validation_cases, exploration) <= 0:
            raise InputError("task.family_jobs, task.validation_cases and task.exploration must be positive")
        self._family_jobs, self._cases, self._deviation = family_jobs, validation_cases, exploration
        self._baselines: dict[int, dict[str, float]] = {}
        self._critic: TrainableAgents | None = None

    def network(self) -> TrainableAgents:
        return TrainableAgents(self.architecture, self._deviation)

    def scenario(self, seed: int, validation: bool = False) -> tuple[str, Scenario]:
        """The family's name, and the cluster and jobs that the seed draws."""
        if not any(self._families.values()):
            workload = self.validation_workload if validation else self.workload
            return "", (self.topology, workload.generate(self.topology, seed))
        # The golden ratio spreads consecutive seeds evenly over the families.
        shares = np.cumsum(list(self._families.values()))
        family = list(self._families)[np.searchsorted(shares, seed * 0.6180339887 % 1 * shares[-1], side="right")]
        return family, FAMILIES[family](seed, self._family_jobs)

    def collect(self, weights: Weights, seed: int) -> Rollout:
        """Two episodes with opposite noise. Arrivals dominate the cost, and cancel in the difference."""
        _, scenario = self.scenario(seed)
        rng = np.random.default_rng([seed, 1])
        noise, agents = Noise.draw(rng, self._deviation), NetworkAgents(weights, self.architecture)
        explorers = [ExploringAgents(agents, noise), ExploringAgents(agents, noise.mirrored())]
        costs = [self._play(scenario, AgentPricesPolicy(each, self.objective))["cost"] for each in explorers]
        gain = (costs[1] - costs[0]) / (abs(costs[1] - costs[0]) + _CLEAR_GAP)

        samples = [self._sample(each_round, rng) for each in explorers for each_round in _some_rounds(each.rounds, rng)]
        inputs, log_prob = tree.map_structure(_stack_padded, *samples)
        returns = np.repeat(np.array([gain, -gain], np.float32), _ROUNDS_KEPT)[:, None] * np.ones_like(log_prob)
        weight = np.ones_like(log_prob) * _ROW_WEIGHTS
        decisions = sum(len(each.rounds) for each in explorers)
        metrics = {"cost_gap": abs(costs[1] - costs[0])}
        return Rollout(inputs, log_prob, returns - self._values(weights, inputs), returns, weight, decisions, metrics)

    def _sample(self, each_round: RecordedRound, rng: np.random.Generator) -> tuple[Nest, Any]:
        jobs, sites, context = each_round.observation
        job_rows, site_rows = rng.integers(len(jobs), size=_JOB_ROWS), rng.integers(len(sites), size=_SITE_ROWS)
        job_actions, job_means = (np.hstack(each[:2])[job_rows] for each in (each_round.actions, each_round.means))
        site_actions, site_means = each_round.actions.sites[site_rows], each_round.means.sites[site_rows]
        inputs = {
            "jobs": jobs,
            "sites": sites,
            "context": context,
            "job_mask": np.ones(len(jobs), np.float32),
            "site_mask": np.ones(len(sites), np.float32),
            "job_rows": job_rows,
            "site_rows": site_rows,
            "job_actions": job_actions,
            "site_actions": site_actions,
        }
        pairs = ((job_actions, job_means), (site_actions, site_means))
        return inputs, np.concatenate([log_density(actions, means, self._deviation) for actions, means in pairs])

    def _values(self, weights: Weights, inputs: Nest) -> Any:
        self._critic = self._critic or self.network()
        self._critic.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        with torch.no_grad():
            return self._critic(tree.map_structure(torch.from_numpy, inputs)).value.numpy()

    def validation_cases(self) -> int:
        return self._cases

    def validate(self, weights: Weights, case: int) -> dict[str, float]:
        """Ratios to `planner` or, where jobs have limits and no estimates, to whichever of it and `saf` is better."""
        family, scenario = self.scenario(case, validation=True)
        if case not in self._baselines:
            only_limits = any(each.job.limit and each.job.estimate is None for each in scenario[1])
            baselines = [Planner(), Saf()] if only_limits else [Planner()]
            self._baselines[case] = min((self._play(scenario, each) for each in baselines), key=lambda m: m["cost"])
        baseline = self._baselines[case]
        ours = self._play(scenario, AgentPricesPolicy(NetworkAgents(weights, self.architecture), self.objective))
        ratios = {name: ours[name] / baseline[name] for name in _REPORTED if ours[name] and baseline[name]}
        ratios["score"] = math.exp(ours["cost"] - baseline["cost"])
        return ratios | ({f"{family}_{name}": ratio for name, ratio in ratios.items()} if family else {})

    def _play(self, scenario: Scenario, policy: Policy) -> dict[str, float]:
        topology, trace = scenario
        metrics = simulate(trace, topology, policy).metrics()
        if not metrics["mean_jct"]:
            raise InputError("the workload has no job that takes time and fits the topology")
        return metrics | {"cost": self.objective.cost(metrics, fmean(each.runtime for each in trace))}

    def describe(self) -> dict[str, Any]:
        settings = {"architecture": self.architecture, "objective": self.objective}
        shares = ", ".join(f"{share:g} {name}" for name, share in self._families.items() if share)
        return {
            "network": {name: msgspec.structs.asdict(value) for name, value in settings.items()},
            "training_data": f"generated clusters and jobs only ({shares})" if shares else repr(self.workload),
        }


def _some_rounds(rounds: Sequence[RecordedRound], rng: np.random.Generator) -> list[RecordedRound]:
    """Rounds with more jobs are likelier, because they matter more."""
    weights = np.sqrt([len(each_round.observation.jobs) for each_round in rounds])
    return [rounds[index] for index in rng.choice(len(rounds), _ROUNDS_KEPT, p=weights / weights.sum())]


def _stack_padded(*arrays: Any) -> Any:
    stacked = np.zeros((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[: len(array)] = array
    return stacked
