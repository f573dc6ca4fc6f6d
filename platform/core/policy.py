"""What a policy sees, and what it may propose. The core checks every proposal before it acts on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from duetto.platform.core.jobs import Job, Outcome, Request, Run
from duetto.platform.core.progress import Progress
from duetto.platform.core.reasons import Reason
from duetto.platform.hardware import Site as Site


class Proposal(NamedTuple):
    """Start this job now, on one site for each of its nodes."""

    job: Job
    sites: tuple[int, ...]
    part: int | None = None  # for a part of a GPU: which of the site's `free_parts` to take it from, if it fits there


class StopProposal(NamedTuple):
    """Stop these running jobs, and start this job on these sites as soon as the room is free.

    The core keeps the room for it meanwhile. The room of jobs that are being stopped already counts too. To move a
    running job, name it among the stops; one that an earlier proposal is stopping need not be named again.
    """

    job: Job
    sites: tuple[int, ...]
    stops: tuple[int, ...] = ()  # ids of the job itself, and of jobs on the nodes of these sites


class Reservation(NamedTuple):
    """Room that the core keeps for a job."""

    job: Job
    sites: tuple[int, ...]
    start: float | None  # None if it starts as soon as some jobs have stopped


class Shape(Protocol):
    """Waiting jobs with equal requests."""

    def __len__(self) -> int: ...

    def by_arrival(self) -> Iterator[Job]:
        """In rising order of id."""

    def by_rank(self) -> Iterator[Job]:
        """In rising order of `Policy.rank`, then of arrival."""


class Backlog(Shape, Protocol):
    """The jobs that a policy may start now. Its iterators are lazy, and void once a job has started."""

    def shapes(self) -> Mapping[Request, Shape]:
        """The jobs grouped by request."""

    def __contains__(self, job: Job) -> bool: ...

    def only(self, wanted: Callable[[Request], bool]) -> "Backlog":
        """The jobs whose requests are wanted."""


class Vacancy(Protocol):
    """The earliest time and place at which a job that does not fit now is expected to."""

    @property
    def start(self) -> float: ...

    @property
    def sites(self) -> tuple[int, ...]: ...

    def spares(self, request: Request, site: int) -> bool:
        """Whether the job would still fit then if this request were held on that site."""

    def take(self, request: Request, site: int) -> None:
        """Note that the request will be held on that site past `start`."""


class View(Protocol):
    """The scheduler's state, to be read only. Arrays have one entry per site."""

    @property
    def now(self) -> float:
        """Seconds: Unix time in a service, and the trace's own time in a simulation."""

    @property
    def sites(self) -> Sequence[Site]:
        """In the order of the nodes. A site keeps its index for good, even while its node is away."""

    @property
    def layout_version(self) -> int:
        """Changes when a node comes, goes, is drained or is resumed, and when its maintenance changes."""

    @property
    def free(self) -> NDArray[np.int64]:
        """Thousandths of a device that nobody holds."""

    @property
    def waiting(self) -> Backlog:
        """The core asks once for each tier, most urgent first; these are the jobs of the present tier."""

    @property
    def running(self) -> Mapping[int, Run]:
        """The attempts that hold devices now, by job id."""

    def speeds(self, job: Job) -> NDArray[np.float64]:
        """The job's known speed; 0 where it could not run even if the node were empty, or the node is away."""

    def has_room(self, request: Request) -> NDArray[np.bool_]:
        """Where one node's worth of the request is free now."""

    def fits(self, job: Job) -> NDArray[np.bool_]:
        """Where the core would start one of the job's members now, given room, speed and all of its rules."""

    def refusal(self, proposal: Proposal | StopProposal) -> Reason | None:
        """Why the core would turn the proposal down; None if it would start the job."""

    def place(self, job: Job, allowed: Callable[[int], bool] | None = None) -> tuple[int, ...] | None:
        """The fastest allowed sites where the job fits now. A gang is kept close.

        Ties go to the node with the fewest accelerators for each CPU, if the job needs none, and then to the fullest.
        """

    def any_room(self, request: Request) -> bool:
        """Whether `has_room` is true anywhere; much cheaper than asking it."""

    def room_on(self, request: Request, sites: Iterable[int]) -> bool:
        """Whether `has_room` is true for any of a few sites; cheaper still, on a large cluster."""

    def with_room(self, requests: Iterable[Request]) -> list[Request]:
        """Those for which `any_room` is true; cheaper than asking for each."""

    def shapes_with_room(self) -> Iterator[Request]:
        """The waiting shapes that have room now, on enough nodes, in the order of their first jobs' ranks.

        The iterator is lazy, and void once a job has started. Shapes without room cost next to nothing.
        """

    def waiting_with_room(self, count: int) -> list[Job]:
        """The first `count` waiting jobs by rank, of the shapes that have room now."""

    def setup(self, job: Job) -> NDArray[np.float64]:
        """Seconds that loading the job's bitstream would take now; 0 where it is loaded, or none is needed."""

    def expected_end(self, run: Run) -> float:
        """The core's own rough idea of when the run ends, which is never in the past."""

    def only(self, wanted: Callable[[Request], bool]) -> "View":
        """The same view for the present turn, in which only the jobs with wanted requests wait."""

    def vacancy(self, job: Job, expected_end: Callable[[Run], float]) -> Vacancy | None:
        """Where room first comes free if running jobs end as expected; None if too few nodes could hold the job."""

    @property
    def free_cpus(self) -> NDArray[np.int64]:
        """Thousandths of a CPU that nobody holds on the site's node."""

    @property
    def free_memory(self) -> NDArray[np.int64]:
        """Bytes that nobody holds on the site's node; a huge number where memory is not limited."""

    def free_parts(self, site: int) -> tuple[int, ...]:
        """The free thousandths of each of the site's devices."""

    @property
    def stamps(self) -> NDArray[np.int64]:
        """Changes whenever anything is taken or freed on the site's node, so that features can be cached."""

    def movable(self) -> Sequence[int]:
        """The running jobs of the present tier that may be stopped or moved now. Empty unless `Policy.stops_jobs`."""

    def displaceable(self) -> Sequence[int]:
        """The running jobs of later tiers that may be stopped now, for a job of this one."""

    def stoppable_from(self, job: int) -> float:
        """When a running job may first be stopped; infinite if it never may."""

    def progress(self, job: Job) -> Progress:
        """How far a waiting or running job has come, by its latest report, and what is learnt of its speeds."""

    def reservations(self) -> Sequence[Reservation]:
        """Those that the core holds, for an overdue job or for jobs that wait for others to stop."""

    def admits(self, job: Job, site: int) -> bool:
        """Whether the reservations on the site's node would let the job start there."""

    @property
    def restricted(self) -> bool:
        """Whether `permitted` could give a mask for any job."""

    def permitted(self, job: Job) -> NDArray[np.bool_] | None:
        """Where maintenance, quotas by model and exclusive use let the job start now, if they narrow its `speeds`.

        `fits` includes this. A policy that books jobs for later should book them only on these sites.
        """


class Policy(ABC):
    """Chooses which waiting jobs start, and where."""

    fallbacks: int = 0
    """Decisions that the policy did not take itself."""

    stops_jobs: bool = False
    """Set this to make `StopProposal`s. The policy is then also asked when jobs could be moved, though none waits."""

    @abstractmethod
    def propose(self, view: View) -> Iterable[Proposal | StopProposal]:
        """Yield the jobs to start now. The core checks and applies each, so `view` is up to date when you resume."""

    def rank(self, job: Job, view: View) -> float:
        """The job's place in `Backlog.by_rank`. Asked once, each time the job becomes ready to run."""
        return 0.0

    def revised_ranks(self, view: View) -> Iterable[tuple[int, float]]:
        """The ids and new ranks of any waiting jobs whose rank is to change. Asked before each decision."""
        return ()

    def explain(self, job: Job, view: View) -> str:
        """What the policy can add to `duetto why` for a waiting or running job."""
        return ""

    def started(self, run: Run, view: View) -> None:  # noqa: B027
        """An attempt began, whoever chose it."""

    def ended(self, run: Run, outcome: Outcome, view: View) -> None:  # noqa: B027
        """An attempt ended, at `view.now`."""

    def limit_changed(self, run: Run, view: View) -> None:  # noqa: B027
        """A running job has been given another time limit."""

    def withdrawn(self, job: Job, view: View) -> None:  # noqa: B027
        """A job that was ranked stopped waiting without starting: it was cancelled, held or changed."""

    def wake_at(self, view: View) -> float | None:
        """When to be asked again if nothing happens before; read after each decision."""
        return None

    def memory(self) -> dict[str, Any]:
        """What the policy has learnt from history, as JSON data, for the service to keep across restarts."""
        return {}

    def recall(self, memory: dict[str, Any]) -> None:  # noqa: B027
        """Take back what `memory` gave. Keys that another policy wrote are ignored."""
