"""Symphony (Banerjee et al., 2020), served from numpy: a belief, two graph networks, an LSTM, and a choice."""

from functools import partial
from pathlib import Path
from typing import Literal, Self, get_args

import numpy as np

from duetto.platform.errors import InputError
from duetto.platform.workflows.device_table import Floats
from duetto.platform.workflows.planning import PlanningState, TaskStart
from duetto.policies.files import read_policy_file
from duetto.policies.training.task import Weights
from duetto.policies.workflows import layers
from duetto.policies.workflows.bayesian_belief import BayesianBelief
from duetto.policies.workflows.belief import CounterBelief, TrueBelief
from duetto.policies.workflows.bookings import shortlist
from duetto.policies.workflows.counter_network import initial_parameters
from duetto.policies.workflows.earliest_finish import BeliefMaker, BeliefPolicy
from duetto.policies.workflows.observation import Candidates, Observation

KIND = "symphony"
BeliefName = Literal["network", "counters", "truth"]
BELIEFS: tuple[BeliefName, ...] = get_args(BeliefName)
WEIGHTS = Path(__file__).parent / "weights"


def belief_maker(name: BeliefName, weights: Weights) -> BeliefMaker:
    if name == "network":
        return partial(BayesianBelief, parameters=weights["counters"].astype(float))
    return TrueBelief if name == "truth" else CounterBelief


def shipped_weights() -> Weights:
    """Their `counters` are the Bayesian network's parameters, which serve other policies too."""
    return read_policy_file(WEIGHTS / "symphony.safetensors", KIND).weights


class Symphony(BeliefPolicy):
    """Takes the network's most likely action."""

    def __init__(self, weights: Weights, belief: BeliefName = "network") -> None:
        super().__init__(belief_maker(belief, weights))
        self.weights = weights
        self.sees_truth = belief == "truth"

    @classmethod
    def load(cls, file: Path, belief: BeliefName | None = None) -> Self:
        """By default, it has the kind of belief that it was trained with."""
        stored = read_policy_file(file, KIND)
        belief = belief or stored.description.network.get("belief")
        matrices = layers.matrix_shapes(len(stored.weights.get("lstm_state", ())))
        shapes = {"counters": initial_parameters().shape, **matrices}
        shapes |= {f"{name}_bias": shape[1:] for name, shape in matrices.items()}
        if belief not in BELIEFS or {name: array.shape for name, array in stored.weights.items()} != shapes:
            raise InputError(f"{file}: its weights do not fit this version's Symphony network")
        return cls(stored.weights, belief)

    def attach(self, state: PlanningState) -> None:
        super().attach(state)
        self.hidden = self.cell = np.zeros(len(self.weights["lstm_state"]), np.float32)

    def choose(self) -> TaskStart | None:
        if not (waiting := shortlist(self.state)):
            return None
        candidates = Candidates(self.state, self.belief, waiting)
        if not candidates.pairs:
            return None
        return candidates.start(self.act(candidates) if candidates.pairs > 1 or candidates.may_wait else 1)

    def act(self, candidates: Candidates) -> int:
        return int(self.evaluate(candidates.observe())[0].argmax())

    def evaluate(self, seen: Observation) -> tuple[Floats, float]:
        """The logits and the value. It moves the LSTM on by one step."""
        pairs, summary = layers.encode(self.weights, seen)
        self.hidden, self.cell = layers.lstm_step(self.weights, summary, self.hidden, self.cell, np.tanh)
        wait, scores, value = layers.heads(self.weights, seen, pairs, summary, self.hidden)
        return np.where(seen["mask"] > 0, np.concatenate([wait, scores], dtype=float), -np.inf), float(value)
