"""Training the dual agents: each scenario is played with sampled decisions, and a critic judges each round."""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace as with_changes

from duetto.platform.core.rules import LIVE_RULES, Rules
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import validate
from duetto.platform.simulation.simulator import Simulation, simulate
from duetto.platform.topology import Document
from duetto.platform.workloads.sessions import Workload
from duetto.policies.dual.coefficients import COEFFICIENTS, Jobs
from duetto.policies.dual.episodes import Play, judge, to_rollout
from duetto.policies.dual.inputs import JOB_INPUTS, OPTION_INPUTS
from duetto.policies.dual.network import NetworkSize, upgraded
from duetto.policies.dual.policy import KIND, AgentsPolicy
from duetto.policies.dual.trainable import TorchAgents
from duetto.policies.training.scenarios import NOTHING_TO_PLAY, ScenarioTask
from duetto.policies.training.settings import Share
from duetto.policies.training.task import Rollout, Weights

# A waiting job is placed afresh at every round, so even a small chance of a poor start soon comes true. An agent that
# samples must therefore be keener to wait than one that serves, unless its temperature ends low.
_FIRST_TEMPERATURE, _LAST_TEMPERATURE = 0.08, 0.008

# A job that can be stopped runs several times, so fewer of them give an episode of the same length. What a very long
# job denies to later ones shows only in a long episode.
_JOBS_BY_FAMILY = {"resumable": 1 / 3, "research": 2}
_STOPS_WEIGHT = 0.03  # in an evolution strategy's cost, 1% more runs count as much as a JCT this many percent longer
_LEAST_PROBED, _PROBED_SHARE = 48, 0.2  # of a scenario's jobs
_COEFFICIENT_SCALE = 1.8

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


class AgentsTask(ScenarioTask):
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
        super().__init__(
            topology, workload, objective, validation_workload, families, family_jobs, validation_cases, exploration
        )
        self.size = validate(network or {}, NetworkSize, "task.network")
        self.rules = LIVE_RULES if rules is None else validate(rules, Rules, "task.rules")
        if plays < 2 or stop_penalty < 0:
            raise InputError("task.plays must be at least 2, and task.stop_penalty cannot be negative")
        self._plays, self._stop_penalty, self._jointly = plays, stop_penalty, jointly
        self._decay = validate(decay or {}, Decay, "task.decay")

    def network(self) -> TorchAgents:
        return TorchAgents(self.size)

    def upgraded(self, weights: Weights) -> Weights:
        return upgraded(weights)

    def policy(self, weights: Weights) -> AgentsPolicy:
        return AgentsPolicy(weights, self.objective)

    def job_count(self, family: str, validation: bool) -> int:
        jobs = self._family_jobs * (2 if validation else 1)
        return max(int(jobs * _JOBS_BY_FAMILY.get(family, 1)), 1)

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
            policy = self.policy(acting)
            recording = policy.agents.explore(play_seed, temperature, sample_order, sample_placement)
            simulation = Simulation(trace, topology, policy, self.rules)
            while simulation.advance():
                simulation.decide()
            plays.append(Play(recording, simulation, simulation.result().records))
        if not all(play.recording.rounds and any(record.jct for record in play.records) for play in plays):
            raise InputError(NOTHING_TO_PLAY)
        stops = fmean(record.stops for play in plays for record in play.records)
        metrics = {f"{family}_stops_per_job".lstrip("_"): stops} if stops else {}
        is_transparent = all(each.job.resumable and (each.job.estimate or each.reports) for each in trace)
        decay = self._decay.resumable if is_transparent else self._decay.other
        judged = judge(plays, trace, weights, self.objective, decay, rng)
        return replace(to_rollout(plays, judged, temperature, self._stop_penalty, rng), metrics=metrics)

    def cost(self, weights: Weights, seed: int) -> tuple[float, int]:
        _, scenario = self.scenario(seed)
        metrics = self._play(scenario, self.policy(weights))
        return metrics["cost"] + _STOPS_WEIGHT * math.log1p(metrics["stops_per_job"]), len(scenario[1])

    def search_scales(self, weights: Weights, seed: int) -> Weights:
        """The coefficients and the last layers. A weight that has no effect on this scenario would only gain noise."""
        _, (topology, trace) = self.scenario(seed)
        policy = self.policy(weights)
        recording = policy.agents.explore(seed, _FIRST_TEMPERATURE)
        # Some of the jobs, submitted together, soon show which inputs vary.
        first = trace[: max(_LEAST_PROBED, int(_PROBED_SHARE * len(trace)))]
        probe = [with_changes(each, job=with_changes(each.job, submitted=0.0)) for each in first]
        simulate(probe, topology, policy, self.rules)
        present = set().union(*map(Jobs.of, trace))
        applies = np.array([each.jobs in present for each in COEFFICIENTS.values()], np.float32)
        scales = {name: np.abs(weights[name]) for name in ("ordering_out", "placement_out")}
        scales["coefficients"] = _COEFFICIENT_SCALE * applies
        for name, rows in (("ordering_skip", recording.jobs), ("placement_skip", recording.options)):
            inputs = np.asarray(rows).reshape(-1, len(weights[name]))
            scales[name] = (np.abs(weights[name]) + np.abs(weights[name]).mean()) * (inputs != inputs[:1]).any(0)
        return scales

    def describe(self) -> dict[str, Any]:
        return {
            "network": {"size": msgspec.structs.asdict(self.size), "objective": msgspec.structs.asdict(self.objective)},
            "training_data": self.training_data,
        }


def _as_weights(rule: Mapping[str, float], inputs: tuple[str, ...], agent: str, weights: Weights) -> Weights:
    linear = np.array([rule.get(name, 0) for name in inputs], np.float32)
    return {f"{agent}_skip": linear, f"{agent}_out": np.zeros_like(weights[f"{agent}_out"])}
