"""Which waiting jobs a round looks at, so that its work does not grow with the backlog."""

from itertools import chain, groupby, islice

from duetto.platform.core.jobs import Job
from duetto.platform.core.policy import View
from duetto.platform.units import MILLI
from duetto.policies.heuristics.candidates import DEPTH, backfill_jobs, leading_jobs
from duetto.policies.rounds.candidates import kind_of

FEW_JOBS = 12
"""The window on a large cluster. A device comes free soon there, so few jobs are worth a booking."""

_MANY_SITES = 256
_OLDEST = 4  # so many of the oldest jobs are always looked at, whatever their rank
_MOST_SHAPES, _FEW_SHAPES = 256, 16  # of those that have room, on a small cluster and on a large one
_FIRST_WITH_ROOM, _FIRST_WIDE = 3, 2


def is_large(view: View) -> bool:
    return len(view.sites) > _MANY_SITES


def is_long_backlog_on_large_cluster(view: View) -> bool:
    return is_large(view) and len(view.waiting) > DEPTH


def jobs_for_round(view: View, window: int, may_stop: bool) -> list[Job]:
    """The jobs that rank first, the oldest, and a few others that have room. Empty if no job could start."""
    waiting = view.waiting
    window, most_shapes = (FEW_JOBS, _FEW_SHAPES) if is_large(view) else (window, _MOST_SHAPES)
    if len(waiting) <= window:
        return list(waiting.by_arrival())
    shapes = sorted(islice(view.shapes_with_room(), most_shapes), key=kind_of)
    if not shapes and not may_stop:
        return []
    jobs = {job.id: job for job in leading_jobs(view, window, _OLDEST)}
    # Jobs that choose to wait for one kind of device must not hide those that have room on another.
    for _, of_kind in groupby(shapes, kind_of):
        jobs.update({job.id: job for job in backfill_jobs(view, of_kind, jobs)})
    return list(jobs.values())


def first_few_jobs(view: View) -> list[Job]:
    """The first jobs that have room, and the leading wide ones, which may deserve a booking. Empty if none has room.

    In a long backlog the first jobs are much alike, so one of these few usually starts.
    """
    if not (with_room := view.waiting_with_room(_FIRST_WITH_ROOM)):
        return []
    wide = (job for job in islice(view.waiting.by_rank(), FEW_JOBS) if job.request.size > MILLI)
    return list({job.id: job for job in chain(islice(wide, _FIRST_WIDE), with_room)}.values())
