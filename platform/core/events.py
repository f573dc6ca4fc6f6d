"""What the core is told (events), and what it answers (commands).

Every change to a job's state comes out as a command, so a service that stores each step's commands in one
transaction, and only then acts on them, has all that `Restored` needs after a crash.
"""

from collections.abc import Collection, Mapping

from msgspec import Struct

from duetto.platform.core.jobs import Job, JobState, Outcome, Run, Share
from duetto.platform.core.progress import JobHistory
from duetto.platform.core.rules import Rules
from duetto.platform.topology import Node

AttemptKey = tuple[int, int]
"""A job's id and the number of one attempt at it."""


class Event(Struct, gc=False):
    """Something that happened. One that is repeated, or that names a job that has ended, changes nothing."""

    time: float  # the core's clock never runs backwards: an earlier time counts as the present


class Submitted(Event):
    """A job, or an array, that has passed `Core.check`."""

    job: Job
    # The states of its dependencies that have ended, since the core forgets them. A dependency on corresponding
    # tasks also needs that array's tasks that have ended without success.
    settled: Mapping[int, JobState] | None = None


class Underway(Struct, frozen=True):
    """An attempt that had been started, and had not been seen to end, when the service stopped."""

    started: float
    shares: tuple[Share, ...]
    stopping: Outcome | None = None  # from its latest `Stop`
    prefetch_queue: AttemptKey | None = None  # from its `Start`
    stop_reason: str = ""  # from its latest `Stop`


class Restored(Event):
    """An unfinished job from the store. Send the nodes first, then the jobs in order of id.

    An array comes before those of its tasks that have had an attempt and have not ended, with no decision
    in between. If it had been cancelled, send `Cancelled` again after them.
    """

    job: Job  # with its present priority and hold
    settled: Mapping[int, JobState] | None = None
    attempts: int = 0  # the number of the latest attempt
    failures: int = 0  # from its latest `Requeued`
    not_before: float = 0.0  # likewise
    underway: Underway | None = None
    taken: Collection[int] = ()  # of an array: the ids of tasks that have ended, or are restored separately
    worst: JobState = JobState.SUCCEEDED  # of an array: `worst_state` of its ended tasks
    history: JobHistory | None = None  # from its latest `Requeued`


class Reopened(Restored):
    """A job that had ended waits again, under its id, with its whole limit and all its retries.

    An array that had ended is sent before its tasks. Each task gives its array's `worst`, without the reopened tasks.
    """


class Changed(Event):
    """A job, task or array as it is to be from now on. It has passed `Core.check_change`."""

    job: Job
    settled: Mapping[int, JobState] | None = None


class PutBack(Event):
    """Stop a running job, or an array's running tasks, and queue them again. This uses no retry."""

    job: int


class Finished(Event):
    """All of an attempt's processes on one node are gone. The executor enforces time limits, and reports them here."""

    job: int
    attempt: int
    outcome: Outcome
    node: str | None = None  # None stands for all of its nodes
    exit_code: int | None = None
    detail: str = ""
    seconds: float | None = None  # how long it really ran, if the executor measured that
    node_fault: bool = False  # the node is to blame for a failure, not the job
    killed: bool = False  # it was told to stop, and was still there when its grace period ended


class Progressed(Event):
    """The job wrote, at `time`, that it has done this share of its work. This alone calls for no decision."""

    job: int
    attempt: int
    done: float


class Cancelled(Event):
    """A job, a whole array or one task is cancelled."""

    job: int


class Held(Event):
    job: int


class Released(Event):
    job: int


class Reprioritised(Event):
    job: int
    priority: int


class NodeJoined(Event):
    """A node is there, for the first time or again.

    Attempts in `running` that the core has given up are stopped, and the node takes no job until they have finished.
    """

    node: Node
    running: Collection[AttemptKey] = ()
    bitstreams: tuple[str | None, ...] = ()  # loaded in its FPGAs, if known
    ready: bool = True  # False: known from the store, and keeps its jobs, but takes no new one until it joins again


class NodeLost(Event):
    """Its attempts end as lost, and their retry rules apply."""

    node: str


class Drained(Event):
    """The node finishes its jobs and takes no more, even if it leaves and comes back."""

    node: str
    reason: str = ""


class Resumed(Event):
    """Undoes `Drained` and `SetAside`."""

    node: str


class RulesChanged(Event):
    """Jobs that have been accepted keep their limits and priorities, and running jobs go on."""

    rules: Rules


class Tick(Event):
    """Time has passed; send it at `Core.wake_at`."""


class Start(Struct, gc=False):
    """The job is running: launch one process for each of `run.shares`.

    With a `prefetch_queue`, the attempt is sent in advance. It has the same share as the attempt that the queue is
    named after, and begins when that one, and those sent to the queue before it, have ended.
    """

    run: Run
    prefetch_queue: AttemptKey | None = None


class Stop(Struct, gc=False):
    """End the attempt's processes on these nodes. Its devices stay taken until each reports `Finished`."""

    job: int
    attempt: int
    nodes: tuple[str, ...]
    outcome: Outcome  # why it is stopped; LOST for a stale attempt, or else how another member of its gang ended
    reason: str = ""  # for the user, if the job is to run again


class Recall(Struct, gc=False):
    """If the attempt has not begun, drop it from its prefetch queue and report `Finished` as RETURNED."""

    job: int
    attempt: int
    node: str


class NewLimit(Struct, gc=False):
    """The attempt has another time limit, which counts from its beginning as the first one did."""

    job: int
    attempt: int
    nodes: tuple[str, ...]
    limit: float | None


class AttemptEnded(Struct, gc=False):
    """The attempt's devices are free. `Requeued` or `Ended` follows."""

    run: Run
    time: float
    outcome: Outcome
    exit_code: int | None = None  # of the first member that failed
    detail: str = ""


class Requeued(Struct, gc=False):
    """The job is pending again."""

    job: int
    failures: int  # attempts that have used up a retry
    not_before: float
    history: JobHistory | None = None


class Ended(Struct, gc=False):
    """The job, task or array has reached its final state, and the core has forgotten it.

    Tasks that an array never came to get no command of their own: they end with it, as cancelled.
    """

    job: int
    time: float
    state: JobState
    exit_code: int | None = None
    detail: str = ""


class SetAside(Struct, gc=False):
    """The core has drained a node that keeps failing jobs. After a restart, send it back as `Drained`."""

    node: str
    reason: str


Command = Start | Stop | Recall | NewLimit | AttemptEnded | Requeued | Ended | SetAside
