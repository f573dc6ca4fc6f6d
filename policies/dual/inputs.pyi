from duetto.policies.dual.siblings import Siblings
from duetto.policies.objective import Objective
from duetto.policies.rounds.candidates import RoundJob
from duetto.policies.rounds.round import Round

JOB_INPUTS: tuple[str, ...]
GROUP_INPUTS: tuple[str, ...]
OPTION_INPUTS: tuple[str, ...]

class AgentInputs:
    siblings: Siblings
    def __init__(self, objective: Objective, coefficients: dict[str, float]) -> None: ...
    def add_groups(self, known: int, count: int) -> None: ...
    def note_arrival(self, round: Round, job: RoundJob) -> None: ...
