"""Finds the waiting shapes that have room, among thousands that have none.

A shape that has no room anywhere can gain it only on a machine where something is freed. So each is marked once it
has been found to have none, and from then on is compared, with all the others at once, against those machines alone.
"""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from duetto.platform.core.backlog import JobQueue, ReadyJobs
from duetto.platform.core.cluster import Cluster
from duetto.platform.core.jobs import Request
from duetto.platform.core.layout import Mask
from duetto.platform.core.machines import UNLIMITED, Machine
from duetto.platform.core.shape_rows import flag_rows_with_room
from duetto.platform.units import MILLI

Rows = NDArray[np.intp]
WaitingShape = tuple[Request, JobQueue]

_FEW_SHAPES = 24  # up to this many are simply tried one by one
_MANY_SHAPES = 512
_MOST_FREED = 6  # machines that are compared against all marked shapes
_SORTED_AT_ONCE = 48
_AMOUNT, _CPUS, _MEMORY, _GPU_MEMORY, _NODES, _GPUS, _FPGAS, _QUEUE, _FAMILY = range(9)


def _family(request: Request) -> Request:
    """The request without its amounts. Those of one family suit the same sites, if their amounts fit there."""
    milligpus = 2 * MILLI if request.milligpus > MILLI else min(request.milligpus, 1)
    return structs.replace(
        request, nodes=1, millicpus=0, memory=0, milligpus=milligpus, gpu_memory=0, bitstream=None, device=None
    )


def _doubled(array: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate((array, np.zeros_like(array)), axis=-1)


class _ShapeTable:
    """A row for each shape in each user's queue. A row whose jobs have all gone stays until the table is made anew."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.sites = len(cluster.pools)
        self._layout_version = cluster.layout_version
        self.shapes: list[WaitingShape] = []
        self.live = 0
        self._rows: dict[tuple[JobQueue, Request], int] = {}
        self._row_of_shape: dict[JobQueue, int] = {}
        self._queues: dict[JobQueue, int] = {}
        self._families: dict[Request, int] = {}
        self._suits = np.zeros((self.sites // 8 + 1, 16), np.uint8)  # a bit for each site, by family
        self._numbers = np.zeros((9, 64), np.int64)
        self._order = np.zeros(64, np.complex128)  # the rank and id of the first job; numpy sorts these as pairs
        self._untried = np.zeros(64, np.bool_)  # it may have room anywhere
        self._marked = np.zeros(64, np.bool_)  # it has no room, unless on one of `_freed`
        self._freed: list[Machine] = []
        self._candidates: Rows | None = None
        self._version = -1
        self._random = Random(0)  # the random draws affect only the speed of a search, never its result
        cluster.freed.clear()

    def update(self, queue: JobQueue, request: Request) -> None:
        shape, row = queue.shapes().get(request), self._rows.get((queue, request))
        if shape is None:
            if row is not None and (self._untried[row] or self._marked[row]):
                self._untried[row] = self._marked[row] = False
                self.live -= 1
                self._candidates = None
            return
        if row is None:
            row = self._rows[queue, request] = self._add_row(queue, request, shape)
        if not (self._untried[row] or self._marked[row]):
            self._untried[row] = True
            self.live += 1
            self._candidates = None
        self._row_of_shape.pop(self.shapes[row][1], None)
        self._row_of_shape[shape], self.shapes[row] = row, (request, shape)
        self._order[row] = complex(*next(shape.ranked())[:2])

    def _add_row(self, queue: JobQueue, request: Request, shape: JobQueue) -> int:
        row = len(self.shapes)
        if row == len(self._order):
            self._numbers, self._order = _doubled(self._numbers), _doubled(self._order)
            self._untried, self._marked = _doubled(self._untried), _doubled(self._marked)
        self.shapes.append((request, shape))
        memory, gpu_memory = min(request.memory, UNLIMITED), min(request.gpu_memory, UNLIMITED)
        self._numbers[:, row] = (
            *(request.amount, request.millicpus, memory, gpu_memory, request.nodes, request.milligpus),
            request.fpgas * MILLI,
            self._queues.setdefault(queue, len(self._queues)),
            -1 if request.alternatives else self._family_number(_family(request)),  # such a row is never marked
        )
        return row

    def _family_number(self, family: Request) -> int:
        number = self._families.get(family)
        if number is None:
            number = self._families[family] = len(self._families)
            if number == self._suits.shape[1]:
                self._suits = _doubled(self._suits)
            bits = np.packbits(self._cluster.suited(family), bitorder="little")
            self._suits[: len(bits), number] = bits
        return number

    def _flag_marked_with_room(self, flags: Mask, machine: Machine) -> bool:
        numbers = self._numbers
        return flag_rows_with_room(flags, self._marked, numbers[:_NODES], numbers[_FAMILY], self._suits, machine)

    def candidates(self) -> Rows:
        """All rows that have room, and some that have not been tried."""
        cluster, count = self._cluster, len(self.shapes)
        if self._candidates is not None and self._version == cluster.version:
            return self._candidates
        freed = list(dict.fromkeys([*cluster.freed, *self._freed]))
        if len(cluster.freed) > _MOST_FREED or self._layout_version != cluster.layout_version:
            self._untried |= self._marked
            self._marked[:] = False
            freed = []
        self._freed, self._version, self._layout_version = [], cluster.version, cluster.layout_version
        cluster.freed.clear()
        candidates = self._untried[:count].copy()
        for machine in freed:
            if not self._flag_marked_with_room(candidates, machine):
                continue
            if len(self._freed) < _MOST_FREED:
                self._freed.append(machine)
            else:
                self._flag_marked_with_room(self._untried[:count], machine)
                self._marked &= ~self._untried
        self._candidates = candidates.nonzero()[0]
        return self._candidates

    def has_room(self, row: int) -> bool:
        """For one of the candidates rows. If it has none, it is marked, with all of its family that ask for more."""
        request = self.shapes[row][0]
        if request.alternatives:
            return any(map(self._cluster.any_room, request.alternatives))
        if self._marked[row]:
            family = self._numbers.item(_FAMILY, row)
            return any(
                self._suits.item(pool.index >> 3, family) >> (pool.index & 7) & 1
                and request.gpu_memory <= pool.memory
                and machine.free.holds(request, pool)
                for machine in self._freed
                for pool in machine.pools
            )
        if self._cluster.any_room(request):
            return True
        self._mark(row)
        # If jobs rank in falling order of size, each would mark only itself. Trying another at random avoids that.
        if len(self.shapes) > _MANY_SHAPES and len(untried := self._untried.nonzero()[0]):
            other = untried.item(self._random.randrange(len(untried)))
            if self._numbers[_FAMILY, other] >= 0 and not self._cluster.any_room(self.shapes[other][0]):
                self._mark(other)
        return False

    def _mark(self, row: int) -> None:
        numbers = self._numbers[:, : len(self.shapes)]
        larger = (numbers[:_NODES] >= numbers[:_NODES, row, None]).all(axis=0)
        larger &= numbers[_FAMILY] == numbers[_FAMILY, row]
        larger &= self._untried[: len(larger)]
        self._marked[: len(larger)] |= larger
        self._untried[: len(larger)] &= ~larger
        self._candidates = None

    def is_current(self, rows: Rows) -> bool:
        return rows is self._candidates

    def among(self, rows: Rows, parts: Sequence[JobQueue]) -> Rows:
        """The rows that belong to these queues, each of which is a user's or one shape's."""
        if len(self._queues) == len(parts) == 1 and parts[0] in self._queues:
            return rows
        wanted = np.zeros(len(self._queues), np.bool_)
        wanted[[self._queues[part] for part in parts if part in self._queues]] = True
        chosen = wanted[self._numbers[_QUEUE, rows]]
        if shapes := [self._row_of_shape[part] for part in parts if part in self._row_of_shape]:
            chosen |= np.isin(rows, shapes)
        kept: Rows = rows[chosen]
        return kept

    def first(self, rows: Rows, count: int) -> Rows:
        """In order of rank."""
        if len(rows) > 2 * count:
            rows = rows[self._order[rows].argpartition(count)[:count]]
        return rows[self._order[rows].argsort()[:count]]

    def of_queue(self, queue: JobQueue) -> Rows:
        count = len(self.shapes)
        return self.among((self._untried[:count] | self._marked[:count]).nonzero()[0], (queue,))

    def within(self, rows: Rows, totals: Sequence[float]) -> Mask:
        """Whether each row's request stays within these amounts, which are in the order of `Request.totals`."""
        amounts = self._numbers[[[_CPUS], [_MEMORY], [_GPUS], [_FPGAS]], rows] * self._numbers[_NODES, rows]
        within: Mask = (amounts <= np.maximum(totals, 0)[:, None]).all(axis=0)
        return within


class ShapeIndex:
    """Finds the shapes that have room. It keeps a table of them only while many are waiting."""

    def __init__(self, cluster: Cluster, ready: ReadyJobs) -> None:
        self._cluster = cluster
        self._ready = ready
        self._table: _ShapeTable | None = None

    def follow(self, ready: ReadyJobs) -> None:
        self._ready, self._table = ready, None

    def reset(self) -> None:
        """Call when the sites that suit a request may have changed."""
        self._table = None

    def _current_table(self) -> _ShapeTable:
        table, ready = self._table, self._ready
        if (
            table is None
            or ready.changed is None
            or table.sites != len(self._cluster.pools)
            or len(table.shapes) > 2 * table.live + 1000
        ):
            table = self._table = _ShapeTable(self._cluster)
            queues = (queue for level in ready.levels.values() for queue in level.values())
            ready.changed = {(queue, request): None for queue in queues for request in queue.shapes()}
        for queue, request in ready.changed:
            table.update(queue, request)
        ready.changed.clear()
        return table

    def with_room(self, parts: Sequence[JobQueue]) -> Iterator[WaitingShape]:
        """The shapes of these queues that have room, in the order of their first jobs' ranks; void after a start."""
        if sum([len(part.shapes()) for part in parts]) > _FEW_SHAPES:
            shapes = self._from_table(parts)
            return (each for each in shapes if each[0].nodes == 1 or self._has_enough_nodes(each[0]))
        any_room = self._cluster.any_room
        found = [
            (request, shape)
            for part in parts
            for request, shape in part.shapes().items()
            if (any_room(request) or any(map(any_room, request.alternatives)))
            and (request.nodes == 1 or self._has_enough_nodes(request))
        ]
        if len(found) > 1:
            found.sort(key=lambda each: next(each[1].ranked()))
        return iter(found)

    def _has_enough_nodes(self, request: Request) -> bool:
        return self._cluster.layout.count_machines(self._cluster.has_room(request)) >= request.nodes

    def _from_table(self, parts: Sequence[JobQueue]) -> Iterator[WaitingShape]:
        table = self._current_table()
        tried: set[int] = set()
        while len(candidates := table.candidates()):
            rows = table.first(table.among(candidates, parts), 2 * len(tried) + _SORTED_AT_ONCE).tolist()
            if tried.issuperset(rows):
                return
            for row in rows:
                if row not in tried:
                    tried.add(row)
                    if table.has_room(row):
                        yield table.shapes[row]
            if table.is_current(candidates) and len(rows) < _SORTED_AT_ONCE:
                return

    def within(
        self, queue: JobQueue, most: Sequence[float], beyond: Sequence[float] | None, by_shape: bool = False
    ) -> list[JobQueue]:
        """A user's shapes whose totals are within `most`, and not within `beyond`.

        If that is not all of them, or `by_shape` is set, the first few are given, and the first few that may have room.
        """
        table = self._current_table()

        def allowed(rows: Rows) -> Rows:
            rows = rows[table.within(rows, most)]
            return rows if beyond is None else rows[~table.within(rows, beyond)]

        rows = allowed(table.of_queue(queue))
        if len(rows) == len(queue.shapes()) and not by_shape:
            return [queue]
        chosen, candidates = table.first(rows, _SORTED_AT_ONCE).tolist(), None
        while candidates is None or not table.is_current(candidates):
            candidates = table.candidates()
            rows = table.first(allowed(table.among(candidates, (queue,))), _SORTED_AT_ONCE)
            with_room = [row for row in rows.tolist() if table.has_room(row)]
        return [table.shapes[row][1] for row in dict.fromkeys(chosen + with_room)]
