from collections.abc import Callable, Sequence

from duetto.policies.rounds.candidates import Candidate
from duetto.policies.rounds.timeline import Timeline

class OptionFinder:
    def __init__(
        self,
        timeline: Timeline,
        groups: Sequence[tuple[int, float]],
        looks_ahead: bool,
        check: Callable[[Candidate, int], float],
    ) -> None: ...
