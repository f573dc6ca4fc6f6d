"""The operator's settings for the rules that hold under every policy. `Rules()` has them all off."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, field

from duetto.platform.errors import InputError
from duetto.platform.formats.hostlists import expand_hosts
from duetto.platform.topology import Document, Name, NonNegative, Positive
from duetto.platform.units import Bytes, Seconds, format_duration

EACH_USER = "*"
_LATEST = 1e11


class Ageing(Document, frozen=True):
    """A job is overdue after the shortest wait that `backlog`, `stretch` or `most` allows, but not before `least`."""

    least: Seconds = Seconds(60)  # no job is overdue sooner; it is also the pause between two reservations
    stretch: NonNegative | None = None  # a job is overdue after this many times its own expected run time
    most: Seconds | None = None  # a job is overdue after this long, and then also goes before higher priorities
    # The allowed wait, as a multiple of the wait in order of arrival. A narrow or resumable job is allowed up to five
    # times more.
    backlog: NonNegative | None = 1.0
    ignore_priority_after: Seconds = Seconds(14 * 86400)  # after this wait, an overdue job goes before any priority

    def __post_init__(self) -> None:
        if self.most is not None and self.least > self.most:
            raise ValueError("`least` is longer than `most`")


class FairShare(Document, frozen=True):
    """At equal priority, users who have had less of the cluster go first."""

    half_life: Seconds = Seconds(7 * 86400)  # the time in which past usage fades to half
    weights: dict[str, Positive] = field(default_factory=dict)  # by user; one with weight 2 is due twice the usual 1
    tolerance: Annotated[float, Meta(ge=1)] = 1.5  # users whose usage is within this factor share a tier
    margin: NonNegative = 100.0  # users whose usage differs by that of so many typical jobs also share a tier

    def __post_init__(self) -> None:
        if self.half_life <= 0:
            raise ValueError("`half_life` must be above 0")


class Amounts(Document, frozen=True):
    """Totals over all of some users' running jobs."""

    cpus: NonNegative | None = None  # the number of CPUs
    memory: Bytes | None = None  # main memory
    gpus: NonNegative | None = None  # the number of GPUs, of all models together
    fpgas: NonNegative | None = None  # the number of FPGAs
    gpu_models: dict[Name, NonNegative] = field(default_factory=dict)  # GPUs of each model, which also count in `gpus`


class Quota(Amounts, frozen=True):
    """The most that some users may hold at once, together. A missing amount is not limited."""

    users: tuple[Name, ...] = ()  # those who share it; if empty, the user whom the quota is named after
    borrow: Amounts = Amounts()  # how much more they may hold while no job within its own quota wants it

    def __post_init__(self) -> None:
        for model in self.borrow.gpu_models.keys() - self.gpu_models.keys():
            raise ValueError(f"`borrow` names the GPU model {model!r}, which the quota does not limit")


class Prefetch(Document, frozen=True):
    """Sends a worker its next short jobs in advance, to wait in a prefetch queue behind a running one."""

    depth: Annotated[int, Meta(ge=1, le=1024)] = 16  # attempts that may wait behind a running one
    short: Seconds = Seconds(0.25)  # a program is short if its latest run took less


class Resume(Document, frozen=True):
    """When a policy may stop a resumable job."""

    min_run: Seconds = Seconds(0)  # the least time for which a job runs before a policy may stop it
    most_losses: Annotated[int, Meta(ge=1)] = 2  # a job that loses its work at so many stops in a row is left alone
    most_renewals: Annotated[int, Meta(ge=0)] = 20  # times that a job may go back in the queue at its limit


class Limits(Document, frozen=True):
    """What a job may ask for. They are checked when it is submitted or changed."""

    default_time: Seconds | None = None  # the time limit of a job that gives none; `max_time` if this is missing
    max_time: Seconds | None = None  # the longest time limit that a user may ask for
    max_priority: Annotated[int, Meta(ge=0)] | None = None  # the highest priority that a user may ask for

    def __post_init__(self) -> None:
        if any(time is not None and time <= 0 for time in (self.default_time, self.max_time)):
            raise ValueError("a time limit must be above 0; use null for none")
        if self.default_time and self.max_time and self.default_time > self.max_time:
            raise ValueError("`default_time` is longer than `max_time`")

    def time_limit(self, asked: float | None) -> float | None:
        default = self.default_time or self.max_time
        return float(default) if asked is None and default else asked

    def check_time(self, limit: float | None) -> None:
        if self.max_time and (limit is None or limit > self.max_time):
            asked = "no time limit" if limit is None else f"a time limit of {format_duration(limit)}"
            raise InputError(f"the job has {asked}, but rules.limits.max_time is {format_duration(self.max_time)}")

    def check_priority(self, priority: int) -> None:
        if self.max_priority is not None and priority > self.max_priority:
            raise InputError(
                f"the job asks for priority {priority}, but rules.limits.max_priority is {self.max_priority}"
            )


class Window(Document, frozen=True):
    """A time of maintenance. Times are dates such as `2027-01-05T08:00`, or seconds of Unix time or of a trace."""

    start: float | str  # a date with no time zone is in local time
    end: float | str | None = None  # when the nodes take jobs again
    duration: Seconds | None = None  # its length, in place of `end`
    nodes: str | tuple[str, ...] = ()  # names, or ranges such as `gpu-[01-08]`; empty means all nodes
    reason: str = ""  # shown to the users whose jobs wait for it

    def __post_init__(self) -> None:
        if (self.end is None) == (self.duration is None):
            raise ValueError("a maintenance window needs either `end` or `duration`")
        if not -_LATEST < self.begins < self.ends < _LATEST:
            raise ValueError("a maintenance window must end after it starts, and within 3,000 years of 1970")
        try:
            if self.nodes and not self.hosts:
                raise ValueError("`nodes` names no node; leave it out for all nodes")
        except InputError as error:
            raise ValueError(str(error)) from None

    @property
    def begins(self) -> float:
        return _as_seconds(self.start)

    @property
    def ends(self) -> float:
        return self.begins + (self.duration or 0.0) if self.end is None else _as_seconds(self.end)

    @property
    def hosts(self) -> frozenset[str]:
        return frozenset(expand_hosts(self.nodes if isinstance(self.nodes, str) else ",".join(self.nodes)))


def _as_seconds(time: float | str) -> float:
    try:
        return datetime.fromisoformat(time.strip()).timestamp() if isinstance(time, str) else time
    except (ValueError, OverflowError):
        raise ValueError(f"{time!r} is not a time; write it as in 2027-01-05T08:00") from None


class Rules(Document, frozen=True):
    """The rules that hold under every policy. Setting one to null turns it off."""

    ageing: Ageing | None = None  # reserves room for a job that has waited too long
    fair_share: FairShare | None = None  # orders users by their recent usage
    quotas: dict[Name, Quota] = field(default_factory=dict)  # by name; `*` applies to each other user, separately
    preemption: bool = False  # whether jobs submitted as preemptible are stopped for more urgent ones
    resume: Resume = Resume()  # for resumable jobs
    set_aside_after: Annotated[int, Meta(ge=1)] | None = None  # drains a node that causes so many failures in a row
    lanes: Prefetch | None = None  # sends short jobs to workers in advance; for a live service only
    default_runtime: Seconds = Seconds(3600)  # the typical run time, until some job has finished
    limits: Limits = Limits()  # the time limits and priorities that users may ask for
    maintenance: dict[Name, Window] = field(default_factory=dict)  # by name; jobs are planned around these windows

    def __post_init__(self) -> None:
        owners: dict[str, str] = {}
        for name, quota in self.quotas.items():
            for user in quota.users or (name,):
                if owners.setdefault(user, name) != name:
                    raise ValueError(f"user {user!r} is in two quotas, {owners[user]!r} and {name!r}")


NO_RULES = Rules()
LIVE_RULES = Rules(
    ageing=Ageing(), fair_share=FairShare(), preemption=True, resume=Resume(Seconds(300)), set_aside_after=5
)
"""What a service starts from."""
