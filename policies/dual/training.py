"""Training the dual agents: each scenario is played with sampled decisions, and a critic judges each round."""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

import msgspec
import numpy as np

from duetto.platform.core.policy import Policy
from duetto.platform.core.rules import LIVE_RULES, Rules
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import validate
from duetto.platform.formats.topologies import topology_from_config
from duetto.platform.simulation.simulator import Simulation, simulate
from duetto.platform.topology import Document, NonNegative
from duetto.platform.workloads.sessions import Workload
from duetto.platform.workloads.varied import FAMILIES, Scenario
from duetto.policies.dual.episodes import Play, judge, to_rollout
from duetto.policies.dual.inputs import JOB_INPUTS, OPTION_INPUTS
from duetto.policies.dual.network import NetworkSize
from duetto.policies.dual.policy import KIND, AgentsPolicy
from duetto.policies.dual.trainable import TorchAgents
from duetto.policies.heuristics.backfilling import Saf
from duetto.policies.heuristics.planner import Planner
from duetto.policies.objective import Objective
from duetto.policies.training.settings import Share
from duetto.policies.training.task import Rollout, Task, Weights

_REPORTED = ("mean_jct", "p99_jct", "mean_bounded_slowdown", "mean_fee", "max_wait")

# A waiting job is placed afresh at every round, so even a small chance of a poor start soon comes true. An agent that
# samples must therefore be keener to wait than one that serves, unless its temperature ends low.
_FIRST_TEMPERATURE, _LAST_TEMPERATURE = 0.08, 0.008

# When the agents are trained separately, each has a simple rule for its partner: the smallest job first, and the
# earliest end. Both are linear in the inputs, so they can be written as weights.
_SMALLEST_FIRST = {
    "its time left": -20,
    "its size": -15,
    "the time that it has still to run": -20,
    "the devices that it holds": -15,
    "the work that it has done": -7.5,
    "its size, as its length is unknown": -7.5,
}
_EARLIEST_END = {
    "the wait": -1,
    "the run time": -1,
    "delaying a booking": -2,
    "waiting with no booking": -10,
    "its speed there": 1,
    "staying where it runs": 0.4,
}


class Decay(Document, frozen=True):
    """By this factor, each later round counts less towards a decision's advantage (the λ of GAE)."""

    resumable: Share = 0.6  # where all jobs can be stopped and their lengths are known, the critic judges well
    other: Share = 0.8


class AgentsTask(Task):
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
        family_jobs: int = 240,
        validation_cases: int = 8,
        exploration: float = 1.0,
        plays: int = 2,
        stop_penalty: float = 0.01,
        decay: Mapping[str, float] | None = None,
        jointly: bool = True,
        rules: Mapping[str, Any] | None = None,
    ) -> None:
        self.topology, self.workload = topology_from_config(dict(topology)), workload
        self.validation_workload = validation_workload or workload
        self.objective = validate(objective or {}, Objective, "task.objective")
        self.size = validate(network or {}, NetworkSize, "task.network")
        self.rules = LIVE_RULES if rules is None else validate(rules, Rules, "task.rules")
        self._families = validate(families or {}, dict[str, NonNegative], "task.families")
        if unknown := self._families.keys() - FAMILIES.keys():
            raise InputError(f"task.families: no family {min(unknown)!r}; there are {', '.join(FAMILIES)}")
        if min(family_jobs, validation_cases, exploration) <= 0:
            raise InputError("task.family_jobs, task.validation_cases and task.exploration must be positive")
        if plays < 2 or stop_penalty < 0:
            raise InputError("task.plays must be at least 2, and task.stop_penalty cannot be negative")
        self._family_jobs, self._cases, self._exploration = family_jobs, validation_cases, exploration
        self._plays, self._stop_penalty, self._jointly = plays, stop_penalty, jointly
        self._decay = validate(decay or {}, Decay, "task.decay")
        self._baselines: dict[int, dict[str, float]] = {}

    def network(self) -> TorchAgents:
        return TorchAgents(self.size)

    def scenario(self, seed: int, validation: bool = False) -> tuple[str, Scenario]:
        """The family's name, and the cluster and jobs that the seed draws."""
        if not any(self._families.values()):
            workload = self.validation_workload if validation else self.workload
            return "", (self.topology, workload.generate(self.topology, seed))
        # The golden ratio spreads consecutive seeds evenly over the families.
        shares = np.cumsum(list(self._families.values()))
        family = list(self._families)[np.searchsorted(shares, seed * 0.6180339887 % 1 * shares[-1], side="right")]
        jobs = self._family_jobs * (2 if validation else 1)
        # A job that can be stopped runs several times, so fewer of them give an episode of the same length.
        return family, FAMILIES[family](seed, max(jobs // 3, 1) if family == "resumable" else jobs)

    def collect(self, weights: Weights, seed: int) -> Rollout:
        family, (topology, trace) = self.scenario(seed)
        sample_order, sample_placement = self._jointly or seed % 2 == 0, self._jointly or seed % 2 == 1
        temperature = self._exploration * _FIRST_TEMPERATURE ** (1 - self.progress) * _LAST_TEMPERATURE**self.progress
        acting = dict(weights)
        if not sample_order:
            acting |= _as_weights(_SMALLEST_FIRST, JOB_INPUTS, "ordering", weights)
        if not sample_placement:
            acting |= _as_weights(_EARLIEST_END, OPTION_INPUTS, "placement", weights)
        plays, rng = [], np.random.default_rng([seed, 2])
        for play_seed in rng.integers(2**63, size=self._plays).tolist():
            policy = AgentsPolicy(acting, self.objective)
            recording = policy.agents.explore(play_seed, temperature, sample_order, sample_placement)
            simulation = Simulation(trace, topology, policy, self.rules)
            while simulation.advance():
                simulation.decide()
            plays.append(Play(recording, simulation, simulation.result().records))
        if not all(play.recording.rounds and any(record.jct for record in play.records) for play in plays):
            raise InputError("the workload has no job that takes time and fits the topology")
        stops = fmean(record.stops for play in plays for record in play.records)
        metrics = {f"{family}_stops_per_job".lstrip("_"): stops} if stops else {}
        is_transparent = all(each.job.resumable and (each.job.estimate or each.reports) for each in trace)
        decay = self._decay.resumable if is_transparent else self._decay.other
        judged = judge(plays, trace, weights, self.objective, decay, rng)
        return replace(to_rollout(plays, judged, temperature, self._stop_penalty, rng), metrics=metrics)

    def cost(self, weights: Weights, seed: int) -> tuple[float, int]:
        _, scenario = self.scenario(seed)
        return self._play(scenario, AgentsPolicy(weights, self.objective))["cost"], len(scenario[1])

    def search_scales(self, weights: Weights, seed: int) -> Weights:
        """Only the linear weights, and of those only the ones whose inputs vary in this scenario."""
        _, (topology, trace) = self.scenario(seed)
        policy = AgentsPolicy(weights, self.objective)
        recording = policy.agents.explore(seed, _FIRST_TEMPERATURE)
        simulate(trace[: len(trace) // 3 + 1], topology, policy, self.rules)
        scales = {}
        for name, rows in (("ordering_skip", recording.jobs), ("placement_skip", recording.options)):
            inputs = np.asarray(rows).reshape(-1, len(weights[name]))
            scales[name] = (np.abs(weights[name]) + np.abs(weights[name]).mean()) * (inputs != inputs[:1]).any(0)
        return scales

    def validation_cases(self) -> int:
        return self._cases

    def validate(self, weights: Weights, case: int) -> dict[str, float]:
        """Ratios to `planner` or, where jobs have limits and no estimates, to whichever of it and `saf` is better."""
        family, scenario = self.scenario(case, validation=True)
        if case not in self._baselines:
            only_limits = any(each.job.limit and each.job.estimate is None for each in scenario[1])
            rivals = [Planner(), Saf()] if only_limits else [Planner()]
            self._baselines[case] = min((self._play(scenario, each) for each in rivals), key=lambda m: m["cost"])
        baseline, ours = self._baselines[case], self._play(scenario, AgentsPolicy(weights, self.objective))
        ratios = {name: ours[name] / baseline[name] for name in _REPORTED if ours[name] and baseline[name]}
        ratios["score"] = math.exp(ours["cost"] - baseline["cost"])
        return ratios | ({f"{family}_score": ratios["score"]} if family else {})

    def _play(self, scenario: Scenario, policy: Policy) -> dict[str, float]:
        topology, trace = scenario
        metrics = simulate(trace, topology, policy, self.rules).metrics()
        if not metrics["mean_jct"]:
            raise InputError("the workload has no job that takes time and fits the topology")
        return metrics | {"cost": self.objective.cost(metrics, fmean(each.runtime for each in trace))}

    def describe(self) -> dict[str, Any]:
        shares = ", ".join(f"{share:g} {name}" for name, share in self._families.items() if share)
        return {
            "network": {"size": msgspec.structs.asdict(self.size), "objective": msgspec.structs.asdict(self.objective)},
            "training_data": f"generated clusters and jobs only ({shares})" if shares else repr(self.workload),
        }


def _as_weights(rule: Mapping[str, float], inputs: tuple[str, ...], agent: str, weights: Weights) -> Weights:
    linear = np.array([rule.get(name, 0) for name in inputs], np.float32)
    return {f"{agent}_skip": linear, f"{agent}_out": np.zeros_like(weights[f"{agent}_out"])}
