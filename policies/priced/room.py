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
        self._cramped: set[Request] = set()  # these have no room, unless on the freed sites
        self._freed: set[int] = set()  # all the sites of those nodes
        self._bounds: tuple[int, int, int] | None = None  # the most CPUs, memory and GPUs free on any of them

    def note_freed(self, sites: tuple[int, ...], view: View) -> None:
        if len(self._freed) >= _MOST_FREED or len(self._cramped) > _MOST_SHAPES:
            self._cramped.clear()
            self._freed.clear()
        if self._cramped:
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
        if request in self._cramped:
            cpus, memory, gpus = self._bounds or self._measure(view)
            may_fit = request.milligpus <= gpus and request.millicpus <= cpus and request.memory <= memory
            return may_fit and view.room_on(request, self._freed)
        if view.any_room(request):
            return True
        if len(view.sites) > _FEW_SITES:
            self._cramped.add(request)
        return False

    def among(self, requests: Iterable[Request], view: View) -> Iterator[Request]:
        """Lazily, so it is void once a job has started."""
        cramped, (cpus, memory, gpus) = self._cramped, self._bounds or self._measure(view)
        for request in requests:
            may_fit = request.milligpus <= gpus and request.millicpus <= cpus and request.memory <= memory
            if (may_fit or request not in cramped) and self.exists(request, view):
                yield request

    def settle(self, view: View) -> None:
        """Take in what has been freed, once the jobs that it lets start have started."""
        if self._freed:
            self._cramped.difference_update(list(self.among(self._cramped, view)))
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
