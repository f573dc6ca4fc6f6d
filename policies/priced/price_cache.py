"""In a long backlog little changes from one start to the next, so the same price lists serve for several."""

import math

from duetto.platform.core.jobs import Job
from duetto.policies.priced.pricing import PriceList

_LIFETIME = 0.1  # in mean run times
_LEAST_SECONDS = 0.25  # otherwise, pricing very short jobs would take as long as running them
_MOST_BACKFILL = 1024


def _expiry(now: float, usual_seconds: float) -> float:
    return now + max(_LIFETIME * usual_seconds, _LEAST_SECONDS)


class PriceCache:
    """The price lists of one group's leading jobs, and of the jobs that may backfill."""

    def __init__(self) -> None:
        self._leading: dict[int, PriceList] = {}
        self._expiry = -math.inf
        self._backfill: dict[int, tuple[PriceList, float]] = {}  # each has its own expiry

    def keep_leading(self, lists: list[PriceList], now: float, usual_seconds: float) -> None:
        self._leading = {prices.candidate.job.id: prices for prices in lists}
        self._expiry = _expiry(now, usual_seconds)

    def leading(self, jobs: list[Job], now: float) -> list[PriceList] | None:
        """The lists that it has for these jobs; None if they have expired or the front of the queue has changed."""
        lists, ids = self._leading, [job.id for job in jobs]
        if now > self._expiry or not all(map(lists.__contains__, ids[: (2 * len(ids) + 2) // 3])):
            return None
        waiting = set(ids)
        return [prices for job_id, prices in lists.items() if job_id in waiting]

    def keep_backfill(self, lists: list[PriceList], now: float, usual_seconds: float) -> None:
        if len(self._backfill) > _MOST_BACKFILL:
            self._backfill.clear()
        self._backfill.update((prices.candidate.job.id, (prices, _expiry(now, usual_seconds))) for prices in lists)

    def backfill(self, jobs: list[Job], now: float) -> list[PriceList]:
        kept = filter(None, (self._backfill.get(job.id) for job in jobs))
        return [prices for prices, expiry in kept if now <= expiry]

    def forget(self, job: Job) -> None:
        """The job has started or been changed, so it is priced again if it waits again."""
        self._leading.pop(job.id, None)
        self._backfill.pop(job.id, None)
