"""The operator's settings for the rules that hold under every policy. `Rules()` has them all off."""

from typing import Annotated

from msgspec import Meta, field

from duetto.platform.topology import Document, Name, NonNegative, Positive
from duetto.platform.units import Bytes, Seconds

EACH_USER = "*"


class Ageing(Document, frozen=True):
    """A job is overdue after the shortest wait that `backlog`, `stretch` or `most` allows, but not before `least`."""

    least: Seconds = Seconds(60)
    stretch: NonNegative | None = None  # times its own expected run time
    most: Seconds | None = None  # a job that has waited this long also goes before higher priorities
    backlog: NonNegative | None = 1.0  # times the wait in order of arrival, and up to five times that if it is narrow
    ignore_priority_after: Seconds = Seconds(14 * 86400)  # an overdue job then goes before higher priorities

    def __post_init__(self) -> None:
        if self.most is not None and self.least > self.most:
            raise ValueError("`least` is longer than `most`")


class FairShare(Document, frozen=True):
    """At equal priority, users who have had less of the cluster go first."""

    half_life: Seconds = Seconds(7 * 86400)
    weights: dict[str, Positive] = field(default_factory=dict)  # by user; 1 if missing
    tolerance: Annotated[float, Meta(ge=1)] = 1.5  # users whose usage is within this factor share a tier
    margin: NonNegative = 100.0  # as do those whose usage differs by that of so many typical jobs

    def __post_init__(self) -> None:
        if self.half_life <= 0:
            raise ValueError("`half_life` must be above 0")


class Amounts(Document, frozen=True):
    cpus: NonNegative | None = None
    memory: Bytes | None = None
    gpus: NonNegative | None = None
    fpgas: NonNegative | None = None


class Quota(Amounts, frozen=True):
    """The most that some users may hold at once, together. A missing amount is not limited."""

    users: tuple[Name, ...] = ()  # if empty, the user whom the quota is named after
    borrow: Amounts = Amounts()  # more, for as long as no job within its own quota takes it


class Prefetch(Document, frozen=True):
    """Sends a worker its next short jobs in advance, to wait in a prefetch queue behind a running one."""

    depth: Annotated[int, Meta(ge=1, le=1024)] = 16  # attempts that may wait behind a running one
    short: Seconds = Seconds(0.25)  # a program is short if its latest run took less


class Resume(Document, frozen=True):
    """When a policy may stop a resumable job."""

    min_run: Seconds = Seconds(0)  # the least time for which each run goes on
    most_losses: Annotated[int, Meta(ge=1)] = 2  # a job that loses its work at so many stops in a row is left alone


class Rules(Document, frozen=True):
    ageing: Ageing | None = None
    fair_share: FairShare | None = None
    quotas: dict[Name, Quota] = field(default_factory=dict)  # `*` applies to each other user, separately
    preemption: bool = False  # of jobs submitted as preemptible
    resume: Resume = Resume()
    set_aside_after: Annotated[int, Meta(ge=1)] | None = None  # failures in a row that are the node's fault
    lanes: Prefetch | None = None  # for a live service only; the key has its released name
    default_runtime: Seconds = Seconds(3600)  # of a job with no limit, estimate or history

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
