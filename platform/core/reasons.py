"""Why a job is not running."""

from enum import StrEnum

from msgspec import Struct


class Reason(StrEnum):
    HELD = "held"
    DEPENDENCY = "dependency"
    EARLIEST_START = "earliest_start"
    SINGLETON = "singleton"  # another job with its user and name has not ended
    BACKOFF = "backoff"  # it waits before a retry
    THROTTLE = "throttle"  # its array runs as many tasks as it may
    QUOTA = "quota"
    NO_NODE = "no_node"  # the nodes that could hold it are away or drained
    MAINTENANCE = "maintenance"  # it could still be running when a maintenance window begins
    RESOURCES = "resources"
    RESERVATION = "reservation"  # the room is kept for another job
    PREEMPTING = "preempting"  # it starts when the jobs that were told to make way have stopped
    PRIORITY = "priority"
    FAIR_SHARE = "fair_share"
    POLICY = "policy"  # it fits, but the policy waits for a better place, or keeps this one for another job
    NOT_WAITING = "not_waiting"
    NOT_STOPPABLE = "not_stoppable"  # a proposal stops a job that may not be stopped, or need not be
    BAD_SITES = "bad_sites"  # a proposal does not give one usable site for each node that the job needs


class Explanation(Struct, frozen=True):
    reason: Reason
    detail: str  # a sentence for the user
    expected_start: float | None = None  # on the core's clock; None if it cannot be foreseen
