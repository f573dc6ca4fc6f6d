"""In a long backlog little changes from one start to the next, so the same prices serve for several."""

import math

from duetto.platform.core.jobs import Job
from duetto.policies.priced.pricing import Quote

_STANDING_TIME = 0.1  # mean run times for which quotes may be used again
_LEAST_SECONDS = 0.25  # or pricing very short jobs would take as long as running them
_MOST_SPARE = 1024


def _expiry(now: float, usual_seconds: float) -> float:
    return now + max(_STANDING_TIME * usual_seconds, _LEAST_SECONDS)


class StandingQuotes:
    """Of one market."""

    def __init__(self) -> None:
        self._leading: dict[int, Quote] = {}
        self._expiry = -math.inf
        self._spare: dict[int, tuple[Quote, float]] = {}  # for the room that the leading jobs leave; with an expiry

    def keep_leading(self, quotes: list[Quote], now: float, usual_seconds: float) -> None:
        self._leading = {quote.candidate.job.id: quote for quote in quotes}
        self._expiry = _expiry(now, usual_seconds)

    def leading(self, jobs: list[Job], now: float) -> list[Quote] | None:
        """The quotes of those of the leading jobs that have one, unless the front of the queue has changed."""
        quotes, ids = self._leading, [job.id for job in jobs]
        if now > self._expiry or not all(map(quotes.__contains__, ids[: (2 * len(ids) + 2) // 3])):
            return None
        waiting = set(ids)
        return [quote for job_id, quote in quotes.items() if job_id in waiting]

    def keep_spare(self, quotes: list[Quote], now: float, usual_seconds: float) -> None:
        if len(self._spare) > _MOST_SPARE:
            self._spare.clear()
        self._spare.update((quote.candidate.job.id, (quote, _expiry(now, usual_seconds))) for quote in quotes)

    def spare(self, jobs: list[Job], now: float) -> list[Quote]:
        """Of those of the jobs that have one."""
        return [quote for quote, expiry in filter(None, (self._spare.get(job.id) for job in jobs)) if now <= expiry]

    def forget(self, job: Job) -> None:
        """It has started or been changed, so if it waits again it is priced again."""
        self._leading.pop(job.id, None)
        self._spare.pop(job.id, None)
