"""The hand-written policies that stop and move jobs. None of them books a job for later."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from duetto.platform.units import MILLI
from duetto.policies.heuristics.candidates import DEPTH
from duetto.policies.heuristics.correction import DEFAULT_RUNTIME
from duetto.policies.rounds.candidates import RoundJob
from duetto.policies.rounds.policy import RoundPolicy
from duetto.policies.rounds.round import Round, TableScorer

Floats = NDArray[np.float64]

_HOUR = 3600.0
_CANNOT_RUN = 1e-12  # stands in for a speed of 0 in divisions


class JobTable(NamedTuple):
    """One entry for each job of a round. Work is in seconds at speed 1."""

    ids: Floats
    devices: Floats
    left: Floats
    done: Floats
    known: Floats  # 1 where an estimate or reports tell the work left
    restart: Floats
    own_group: Floats  # -1 for a job that waits
    speeds: Floats  # [job, group]

    def own(self, by_group: Floats) -> Floats:
        """Each running job's value for the group that it runs in."""
        return by_group[np.arange(len(by_group)), self.own_group.astype(np.intp)]


class Scores(NamedTuple):
    sort_keys: Floats  # the lowest goes first
    by_group: Floats  # [job, group]; a job takes the highest that has room
    for_staying: Floats


class Rule(RoundPolicy):
    def __init__(self, depth: int = DEPTH, default_runtime: float = DEFAULT_RUNTIME) -> None:
        super().__init__(TableScorer(self._score_round), depth, default_runtime=default_runtime)

    def _score_round(self, round: Round) -> Scores:
        figures, speeds = round.table()
        return self.score(JobTable._make((*figures, speeds)))

    @abstractmethod
    def score(self, jobs: JobTable) -> Scores: ...


class Srpt(Rule):
    """Least time left × devices first, each on the model where it would end first."""

    def sort_key(self, candidate: RoundJob) -> float:
        return candidate.expectation.left / (candidate.expectation.best_speed or 1.0) * candidate.size

    def score(self, jobs: JobTable) -> Scores:
        seconds = jobs.left[:, None] / np.maximum(jobs.speeds, _CANNOT_RUN)
        restart = jobs.restart * (jobs.done > 0)
        return Scores(seconds.min(axis=1) * jobs.devices, -seconds - restart[:, None], -jobs.own(seconds))


class Las(Rule):
    """Least attained service, after Tiresias: by each doubling of device-hours of work done."""

    STAYING = 1.2

    def sort_key(self, candidate: RoundJob) -> float:
        return float(self._level(np.float64(candidate.expectation.work_done * candidate.size / MILLI)))

    @staticmethod
    def _level(device_seconds: Floats | np.float64) -> Floats:
        levels: Floats = np.floor(np.log2(np.maximum(device_seconds / _HOUR, 0.5)))
        return levels

    def score(self, jobs: JobTable) -> Scores:
        keys = 4 * self._level(jobs.done * jobs.devices) + 2 * (jobs.own_group < 0) + jobs.ids / (jobs.ids.max() + 1)
        return Scores(keys, jobs.speeds, self.STAYING * jobs.own(jobs.speeds))


class Market(Rule):
    """Jobs bid for devices, each model's price rises until its demand fits, and jobs go by their bid less the price."""

    STAYING = 1.1

    def score(self, jobs: JobTable) -> Scores:
        told = jobs.left**-0.38 * jobs.devices**-0.37
        untold = (jobs.done + _HOUR) ** -0.7 / jobs.devices
        # The two kinds of bid are put on one scale, at which they agree for a new job that takes a quarter of an hour.
        bids = jobs.speeds * np.where(jobs.known, told, untold * ((_HOUR / 4) ** -0.38 / _HOUR**-0.7))[:, None]
        is_own = jobs.own_group[:, None] == np.arange(bids.shape[1])
        raised = np.where(is_own, self.STAYING * bids, bids)
        prices = self.round.clearing_prices(raised)
        surplus = np.where(bids > 0, raised - prices, -np.inf)
        return Scores(-surplus.max(axis=1), bids - prices, jobs.own(surplus))
