from duetto.policies.objective import Objective
from duetto.policies.rounds.candidates import RoundJob
from duetto.policies.rounds.round import Round

JOB_INPUTS: tuple[str, ...]
GROUP_INPUTS: tuple[str, ...]
OPTION_INPUTS: tuple[str, ...]

class AgentInputs:
    def __init__(self, objective: Objective) -> None: ...
    def add_groups(self, known: int, count: int) -> None: ...
    def note_arrival(self, round: Round, job: RoundJob) -> None: ...
