from collections.abc import Callable, Sequence

from duetto.policies.rounds.candidates import RoundJob
from duetto.policies.rounds.timeline import CapacityTimeline

class OptionFinder:
    must_start: bool
    def __init__(
        self,
        timeline: CapacityTimeline,
        groups: Sequence[tuple[int, float]],
        looks_ahead: bool,
        check: Callable[[RoundJob, int], float],
    ) -> None: ...
