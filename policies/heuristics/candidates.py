"""A bounded choice of waiting jobs, so that a policy's work does not grow with the backlog."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter, methodcaller

from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.policy import Proposal, Shape, View

Order = Callable[[Shape], Iterator[Job]]
Pass = Callable[[list[Job], list[Request], View], Iterable[Proposal]]
"""Takes the candidates, the waiting shapes that have room, and the view."""

by_arrival: Order = methodcaller("by_arrival")
by_rank: Order = methodcaller("by_rank")

DEPTH = 2048
"""A backlog up to this long is looked at whole."""

_WINDOW = 128
_REQUEST = attrgetter("request")
_PER_SHAPE = 4
_FEW_SHAPES = 32
_BACKFILLED = 16


def candidates(view: View, order: Order, with_room: list[Request], depth: int = DEPTH) -> list[Job]:
    """All waiting jobs in order or, if there are more than `depth`, the first ones and a few of each shape with room.

    The latter keep jobs that cannot start from hiding those that can.
    """
    waiting = view.waiting
    if len(waiting) <= depth:
        return list(order(waiting))
    jobs = {job.id: job for job in islice(order(waiting), min(depth, _WINDOW))}
    shapes = waiting.shapes()
    for request in with_room[:_WINDOW]:
        jobs.update((job.id, job) for job in islice(order(shapes[request]), _PER_SHAPE))
    return list(jobs.values())


def leading_jobs(view: View, count: int, most_oldest: int) -> list[Job]:
    """The jobs that rank first, and the oldest ones."""
    waiting, oldest = view.waiting, min(most_oldest, count // 2)
    if len(waiting) <= count:
        return list(waiting.by_rank())
    jobs = chain(islice(waiting.by_rank(), count - oldest), islice(waiting.by_arrival(), oldest))
    return list({job.id: job for job in jobs}.values())


def backfill_jobs(view: View, shapes: Iterable[Request], seen: Container[int]) -> list[Job]:
    """The best few jobs of these shapes, for the room that the leading jobs have left."""
    waiting, shapes = view.waiting.shapes(), list(islice(shapes, _BACKFILLED))
    unseen = ((job for job in waiting[request].by_rank() if job.id not in seen) for request in shapes)
    return [job for jobs in unseen for job in islice(jobs, _BACKFILLED // len(shapes))]


def still_with_room(view: View, shapes: Collection[Request]) -> set[Request]:
    """Those of these waiting shapes that have room. Many are looked up in the core's index, and a few are tried."""
    if len(shapes) <= _FEW_SHAPES or len(view.waiting) > DEPTH:
        return set(view.with_room(shapes))
    return set(filter(shapes.__contains__, view.shapes_with_room()))


def in_passes(view: View, order: Order, depth: int, one_pass: Pass) -> Iterable[Proposal]:
    """One pass over the candidates, and more while a pass that saw only part of the backlog starts jobs."""
    if len(view.waiting) > depth:
        return _in_many_passes(view, order, depth, one_pass)
    if len(view.waiting) > _WINDOW:
        with_room = list(view.shapes_with_room())
        return one_pass(list(order(view.waiting)), with_room, view) if with_room else ()
    # There are so few that trying their shapes is cheaper than having the core index them.
    jobs = list(order(view.waiting))
    with_room = view.with_room(dict.fromkeys(map(_REQUEST, jobs)))
    return one_pass(jobs, with_room, view) if with_room else ()


def _in_many_passes(view: View, order: Order, depth: int, one_pass: Pass) -> Iterator[Proposal]:
    while with_room := list(islice(view.shapes_with_room(), _WINDOW)):
        before, jobs = len(view.waiting), candidates(view, order, with_room, depth)
        if len(with_room) == _WINDOW:  # The first jobs in this order may have room too, though their rank is later.
            with_room += view.with_room(set(map(_REQUEST, jobs)).difference(with_room))
        yield from one_pass(jobs, with_room, view)
        if before <= depth or len(view.waiting) == before:
            return
