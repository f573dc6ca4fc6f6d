from collections.abc import Callable, Hashable

import numpy as np
from numpy.typing import NDArray

from duetto.policies.rounds.candidates import Candidate
from duetto.policies.rounds.options import OptionFinder

_Floats = NDArray[np.float64]

class Scorer: ...

class TableScorer(Scorer):
    def __init__(self, score: Callable[[Round], tuple[_Floats, _Floats, _Floats]]) -> None: ...

class Round:
    wake_at: float
    bookings: int
    stops: int
    jobs: list[Candidate]
    def __init__(
        self, finder: OptionFinder, versions: dict[Hashable, int], refresh: Callable[[Candidate], None]
    ) -> None: ...
    def plan(
        self,
        scorer: Scorer,
        now: float,
        free: NDArray[np.int64],
        waiting: list[Candidate],
        movable: list[Candidate],
        displaceable: list[Candidate],
        reservations: list[tuple[Candidate, tuple[int, ...], float | None]],
        unseen: int,
        has_fixed_jobs: bool,
    ) -> list[tuple[Candidate, tuple[int, ...], tuple[int, ...] | None]]: ...
    def begin(
        self,
        now: float,
        free: NDArray[np.int64],
        waiting: list[Candidate],
        movable: list[Candidate],
        displaceable: list[Candidate],
        unseen: int,
    ) -> None: ...
    def update(self, job: Candidate) -> None: ...
    def clearing_prices(self, bids: _Floats) -> _Floats: ...
    def table(self) -> tuple[_Floats, _Floats]: ...
