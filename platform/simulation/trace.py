"""A job of a trace or a generated workload: what a scheduler may know of it, and what only the world knows."""

from msgspec import Struct

from duetto.platform.core.jobs import Job


class TraceJob(Struct, gc=False):
    """The ids of a trace's `job`s are distinct, and should rise in order of submission, since they break ties."""

    job: Job
    runtime: float  # the true time at speed 1
    id: str  # as the trace spells it
    speeds: tuple[tuple[str, float], ...] = ()  # true speed by device model, where it differs from what is told
    startup: float = 0.0  # seconds that each attempt takes before its work begins
    reports: float | None = None  # it reports its progress after each such period of work in a run
