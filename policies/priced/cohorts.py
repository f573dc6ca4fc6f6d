"""A job's rank is never revised, while a forecast from history alone swings with every run that ends.

Ranked by it, a burst that arrived just after one long run would stay behind all its later like. So a user's waiting
jobs of one name, with no estimate or limit, are all ranked by the forecast of the first.
"""

from duetto.platform.core.jobs import Job
from duetto.policies.estimators.forecasts import Forecast
from duetto.policies.heuristics.correction import name_of


def length_is_told(job: Job) -> bool:
    return job.estimate is not None or job.limit is not None


class Cohorts:
    def __init__(self) -> None:
        self._waiting: dict[tuple[str, str], tuple[Forecast, set[int]]] = {}

    def join(self, job: Job, own: Forecast) -> Forecast:
        """The forecast to rank it by."""
        if length_is_told(job):
            return own
        shared, members = self._waiting.setdefault((job.user, name_of(job)), (own, set()))
        members.add(job.id)
        return shared

    def leave(self, job: Job) -> None:
        if cohort := self._waiting.get(key := (job.user, name_of(job))):
            cohort[1].discard(job.id)
            if not cohort[1]:
                del self._waiting[key]
