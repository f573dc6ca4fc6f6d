from array import array

from duetto.policies.dual.inputs import AgentInputs
from duetto.policies.rounds.round import Round, Scorer
from duetto.policies.training.task import Weights

class Recording:
    rounds: array[float]
    decisions: array[float]
    jobs: array[float]
    groups: array[float]
    options: array[float]

class NetworkScorer(Scorer):
    def __init__(self, inputs: AgentInputs, weights: Weights) -> None: ...
    def explore(self, seed: int, temperature: float, order: bool = True, placement: bool = True) -> Recording: ...
    def ordering_effects(self, round: Round, row: int) -> tuple[list[float], list[float]]: ...
    def placement_effects(self, chosen: bytes, runner_up: bytes) -> list[float]: ...
