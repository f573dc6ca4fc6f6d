"""Exploring runs of the agent on one scenario, and the advantages that their differences give each decision."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from duetto.platform.workflows.simulation import WorkflowScenario, WorkflowSimulation
from duetto.policies.training.returns import CostCurve, same_arrival_advantages
from duetto.policies.training.task import Rollout, Weights
from duetto.policies.workflows.observation import Candidates
from duetto.policies.workflows.symphony import BeliefName, Symphony

SEQUENCE = 8
"""The decisions through which the LSTM's gradient flows."""


class ExploringSymphony(Symphony):
    """Samples its actions or, to give examples for imitation, follows `critical-path`. It records each decision."""

    def __init__(self, weights: Weights, belief: BeliefName, random: np.random.Generator, imitate: bool) -> None:
        super().__init__(weights, belief)
        self._random, self._imitate = random, imitate
        self.decisions: list[dict[str, Any]] = []

    def act(self, candidates: Candidates) -> int:
        seen, memory = candidates.observe(), {"hidden": self.hidden, "cell": self.cell}
        logits, value = self.evaluate(seen)
        action = int((logits + self._random.gumbel(size=len(logits))).argmax())
        if self._imitate and (example := candidates.rule_action()) is not None:
            action = example
        log_prob = logits[action] - np.logaddexp.reduce(logits)
        self.decisions.append(
            {"seen": seen, "action": action, **memory, "log_prob": log_prob, "value": value, "time": self.state.now}
        )
        return action


def play_group(
    weights: Weights, belief: BeliefName, scenario: WorkflowScenario, plays: int, *, imitate: bool = False
) -> Rollout:
    """Plays one scenario several times.

    A decision's cost is the time that workflows go on to spend in the system. Its baseline is the mean of that over
    all the plays, from the same moment, and the critic estimates what the difference will be.
    """
    agents = [
        ExploringSymphony(weights, belief, random, imitate)
        for random in np.random.default_rng(scenario.seed).spawn(plays)
    ]
    simulations = [WorkflowSimulation(scenario, agent).run() for agent in agents]
    arrivals = np.array([graph.arrival for graph in simulations[0].graphs])
    ends = arrivals + np.array([simulation.completion_times for simulation in simulations])
    curves = [CostCurve.of_spans(arrivals, each, np.ones(len(arrivals))) for each in ends]
    times = [np.array([decision["time"] for decision in agent.decisions]) for agent in agents]
    # The factor turns a difference from the other plays' mean into a difference from the mean of all.
    gains = [gain * (plays - 1) / plays for gain in same_arrival_advantages(curves, times)]
    scale = np.sqrt(np.mean(np.concatenate(gains) ** 2)) + 1e-3 * (ends - arrivals).mean() + 1e-12

    # Each play is padded to whole sequences with copies of its last decision, which have no weight.
    rows: list[dict[str, Any]] = []
    for agent, gain in zip(agents, gains, strict=True):
        rows += [{**it, "gain": each / scale, "weight": 1} for it, each in zip(agent.decisions, gain, strict=True)]
        rows += [{**rows[-1], "weight": 0}] * (-len(rows) % SEQUENCE)

    def column(name: str, dtype: type = np.float32) -> NDArray[Any]:
        return _sequences([row[name] for row in rows], dtype)

    return Rollout(
        inputs={
            "seen": {name: _padded([row["seen"][name] for row in rows]) for name in rows[0]["seen"]},
            "action": column("action", np.int64),
            "hidden": column("hidden")[:, 0],
            "cell": column("cell")[:, 0],
        },
        log_prob=column("log_prob"),
        advantage=column("gain") - column("value"),
        value_target=column("gain"),
        weight=column("weight"),
        decisions=sum(len(agent.decisions) for agent in agents),
        metrics={"completion_in_task_times": (ends - arrivals).mean() / simulations[0].graphs[0].mean_task_seconds},
    )


def _sequences(values: Any, dtype: type = np.float32) -> NDArray[Any]:
    array: NDArray[Any] = np.asarray(values, dtype)
    return array.reshape(len(array) // SEQUENCE, SEQUENCE, *array.shape[1:])


def _padded(arrays: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
    """Decisions differ in their numbers of pairs and neighbours."""
    joined = np.zeros((len(arrays), *np.max([array.shape for array in arrays], axis=0)), np.float32)
    for row, array in zip(joined, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return _sequences(joined)
