"""A search over the prices of the booking rule, which writes policy files of format 1.

Each problem is played twice, with opposite perturbations of the prices that last for the whole episode. Although the
trainers take the rounds, that makes it much like an evolution strategy: no single decision is credited.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
import tree

from duetto.platform.formats.documents import validate
from duetto.platform.workloads.sessions import Workload
from duetto.policies.priced.exploration import ExploringAgents, Noise, RecordedRound, log_density
from duetto.policies.priced.network import Architecture, NetworkAgents
from duetto.policies.priced.trainable import TrainableAgents
from duetto.policies.priced.trained import KIND, AgentPricesPolicy
from duetto.policies.training.scenarios import ScenarioTask
from duetto.policies.training.task import Nest, Rollout, Weights

_ROUNDS_KEPT = 12  # of an episode; they share its noise and its return, so more would add little
_JOB_ROWS, _SITE_ROWS = 6, 3  # of a round
_ROW_WEIGHTS = np.array([1 / _JOB_ROWS] * _JOB_ROWS + [1 / _SITE_ROWS] * _SITE_ROWS, np.float32)
_CLEAR_GAP = 0.02  # returns level off beyond this gap in cost, so that chaotic scenarios do not dominate


class PricesTask(ScenarioTask):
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
        super().__init__(
            topology, workload, objective, validation_workload, families, family_jobs, validation_cases, exploration
        )
        self.architecture = validate(network or {}, Architecture, "task.network")
        self._critic: TrainableAgents | None = None

    def network(self) -> TrainableAgents:
        return TrainableAgents(self.architecture, self._exploration)

    def policy(self, weights: Weights) -> AgentPricesPolicy:
        return AgentPricesPolicy(NetworkAgents(weights, self.architecture), self.objective)

    def collect(self, weights: Weights, seed: int) -> Rollout:
        """Two episodes with opposite noise. Arrivals dominate the cost, and cancel in the difference."""
        _, scenario = self.scenario(seed)
        rng = np.random.default_rng([seed, 1])
        noise, agents = Noise.draw(rng, self._exploration), NetworkAgents(weights, self.architecture)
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
        return inputs, np.concatenate([log_density(actions, means, self._exploration) for actions, means in pairs])

    def _values(self, weights: Weights, inputs: Nest) -> Any:
        self._critic = self._critic or self.network()
        self._critic.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        with torch.no_grad():
            return self._critic(tree.map_structure(torch.from_numpy, inputs)).value.numpy()

    def describe(self) -> dict[str, Any]:
        settings = {"architecture": self.architecture, "objective": self.objective}
        return {
            "network": {name: msgspec.structs.asdict(value) for name, value in settings.items()},
            "training_data": self.training_data,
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
