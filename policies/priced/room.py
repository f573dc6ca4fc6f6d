"""Which shapes of job have room anywhere, without searching a large cluster for each at every event."""

from collections.abc import Iterable, Iterator

from duetto.platform.core.jobs import Request
from duetto.platform.core.policy import View
from duetto.platform.units import MILLI

_FEW_SITES = 64  # up to this, asking the core is quicker
_MOST_SHAPES = 20_000
_MOST_FREED = 32


class RoomFinder:
    """A shape that had no room can have gained some only on a node where something has ended since."""

    def __init__(self) -> None:
        self._without_room: set[Request] = set()  # these have no room, unless on the freed sites
        self._freed: set[int] = set()  # all the sites of those nodes
        self._bounds: tuple[int, int, int] | None = None  # the most CPUs, memory and GPUs free on any of them

    def note_freed(self, sites: tuple[int, ...], view: View) -> None:
        if len(self._freed) >= _MOST_FREED or len(self._without_room) > _MOST_SHAPES:
            self._without_room.clear()
            self._freed.clear()
        if self._without_room:
            self._bounds, every = None, view.sites
            for index in sites:
                node = every[index].node
                while index and every[index - 1].node is node:  # a node's sites are neighbours
                    index -= 1
                while index < len(every) and every[index].node is node:
                    self._freed.add(index)
                    index += 1

    def note_taken(self) -> None:
        self._bounds = None

    def exists(self, request: Request, view: View) -> bool:
        if request in self._without_room:
            cpus, memory, gpus = self._bounds or self._measure(view)
            may_fit = request.milligpus <= gpus and request.millicpus <= cpus and request.memory <= memory
            return may_fit and view.room_on(request, self._freed)
        if view.any_room(request):
            return True
        if len(view.sites) > _FEW_SITES:
            self._without_room.add(request)
        return False

    def among(self, requests: Iterable[Request], view: View) -> Iterator[Request]:
        """Lazily, so it is void once a job has started."""
        without_room, (cpus, memory, gpus) = self._without_room, self._bounds or self._measure(view)
        for request in requests:
            may_fit = request.milligpus <= gpus and request.millicpus <= cpus and request.memory <= memory
            if (may_fit or request not in without_room) and self.exists(request, view):
                yield request

    def recheck(self, view: View) -> None:
        """Finds the shapes that have room on the freed sites. Call it after the round's jobs have started."""
        if self._freed:
            self._without_room.difference_update(list(self.among(self._without_room, view)))
            self._freed.clear()
            self._bounds = None

    def _measure(self, view: View) -> tuple[int, int, int]:
        cpus = memory = gpus = -1
        for site in self._freed:
            cpus, memory = max(cpus, view.free_cpus.item(site)), max(memory, view.free_memory.item(site))
            parts = view.free_parts(site) if view.sites[site].kind == "gpu" else (0,)
            gpus = max(gpus, parts.count(MILLI) * MILLI or max(parts))
        self._bounds = (cpus, memory, gpus)
        return self._bounds
