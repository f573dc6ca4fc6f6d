from collections.abc import Callable, Hashable

import numpy as np
from numpy.typing import NDArray

from duetto.policies.rounds.candidates import RoundJob
from duetto.policies.rounds.options import OptionFinder

_Floats = NDArray[np.float64]

class Scorer: ...

class TableScorer(Scorer):
    def __init__(self, score: Callable[[Round], tuple[_Floats, _Floats, _Floats]]) -> None: ...

class Round:
    finder: OptionFinder
    wake_at: float
    bookings: int
    has_other_sites: bool
    stops: int
    jobs: list[RoundJob]
    def __init__(
        self, finder: OptionFinder, versions: dict[Hashable, int], refresh: Callable[[RoundJob], None]
    ) -> None: ...
    def plan(
        self,
        scorer: Scorer,
        now: float,
        free: NDArray[np.int64],
        waiting: list[RoundJob],
        movable: list[RoundJob],
        displaceable: list[RoundJob],
        reservations: list[tuple[RoundJob, tuple[int, ...], float | None]],
        all_waiting: list[int],
        has_fixed_jobs: bool,
    ) -> list[tuple[RoundJob, tuple[int, ...], tuple[int, ...] | None]]: ...
    def begin(
        self,
        now: float,
        free: NDArray[np.int64],
        waiting: list[RoundJob],
        movable: list[RoundJob],
        displaceable: list[RoundJob],
        all_waiting: list[int],
    ) -> None: ...
    def update(self, job: RoundJob) -> None: ...
    def clearing_prices(self, bids: _Floats) -> _Floats: ...
    def table(self) -> tuple[_Floats, _Floats]: ...
