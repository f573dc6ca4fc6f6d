"""Keeps the queue moving when a policy fails: `planner` takes the decision instead."""

import json
import logging
import math
import operator
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from typing import Any, Literal, Protocol, TypeVar

from duetto.platform.core.jobs import Job, Outcome, Run
from duetto.platform.core.policy import Policy, Proposal, StopProposal, View
from duetto.policies.heuristics.planner import Planner

log = logging.getLogger(__name__)

T = TypeVar("T")
U = TypeVar("U")

_BASELINE_MODULES = ("duetto.policies.heuristics.", "duetto.policies.priced.policy", "duetto.policies.rounds.")
_ALWAYS_LOGGED = 10  # later failures are logged ever more rarely, so that a broken policy cannot fill the disk
_LATE_SHARE = 0.1  # of the service's time, which the late calls of one method may take in the long run
_LATE_BURST = 20  # in deadlines: the time that late calls may take before that share applies


class _RejectedError(Exception):
    """The policy's answer cannot be used."""


class CallObserver(Protocol):
    """Is told when the policy's code runs, so that something outside this thread can notice a call that never ends."""

    def enter(self, method: str) -> None: ...

    def leave(self) -> None: ...


def guarded_in_simulation(policy: Policy) -> Policy:
    """A baseline gets no guard: it must be exactly its rule, and a guard takes a third of the simulator's time."""
    return policy if type(policy).__module__.startswith(_BASELINE_MODULES) else Guarded(policy)


class _CallTimer:
    """Times the calls of a live policy, and skips a method for a while if it keeps missing the deadline."""

    def __init__(self, deadline: float, observer: CallObserver | None) -> None:
        self._deadline = deadline
        self._observer = observer
        self._burst = _LATE_BURST * deadline
        self._repaid_at: dict[str, float] = {}  # when each method's late calls will be back within their share

    def run(self, method: str, call: Callable[[], T]) -> T:
        began = time.monotonic()
        if (self._repaid_at.get(method, began) - began) * _LATE_SHARE > self._burst:
            raise _RejectedError(f"it keeps missing its deadline of {self._deadline} s")
        if self._observer:
            self._observer.enter(method)
        try:
            result = call()
        finally:
            if self._observer:
                self._observer.leave()
            seconds = time.monotonic() - began
            if seconds > self._deadline:  # one long call, as when the machine stalls, never uses up the burst
                charge = min(seconds, self._burst / 2) / _LATE_SHARE
                self._repaid_at[method] = max(self._repaid_at.get(method, began), began + seconds) + charge
        if seconds > self._deadline and method == "propose":
            raise _RejectedError(f"it missed its deadline of {self._deadline} s")
        return result


class Guarded(Policy):
    """Wraps a policy. If it raises, exits, proposes what the core would refuse or is late, `planner` ends the round.

    `deadline` is in seconds for each proposal. Without one no clock is read, so a simulation stays deterministic.
    A call is never interrupted here: in the service, `observer` lets a watchdog deal with one that hangs.
    """

    def __init__(self, policy: Policy, deadline: float | None = None, observer: CallObserver | None = None) -> None:
        self.policy = policy
        self.deadline = deadline
        self.first_failure: str | None = None
        """The traceback of the policy's first failure, or why its first unusable answer was rejected."""
        self._timer = None if deadline is None else _CallTimer(deadline, observer)
        self._planner = Planner()
        self._failures = 0

    @property
    def stops_jobs(self) -> bool:  # type: ignore[override]
        return self._try("stops_jobs", lambda: bool(self.policy.stops_jobs), False)

    def propose(self, view: View) -> Iterator[Proposal | StopProposal]:
        proposals = self._checked_proposals(view)
        proposal: Proposal | StopProposal | Literal[False] | None = False  # None at the end; False after a failure
        try:
            while proposal := self._try("propose", lambda: next(proposals, None), False):
                yield proposal
        finally:
            if proposal is not None:  # closing it runs the policy's `finally` blocks
                self._try("propose().close", proposals.close, None)
        if proposal is False:
            self.fallbacks += 1
            yield from self._planner.propose(view)

    def _checked_proposals(self, view: View) -> Generator[Proposal | StopProposal, None, None]:
        for proposal in self.policy.propose(view):
            if (reason := view.refusal(proposal)) is not None:
                raise _RejectedError(f"it proposed job {proposal.job.id} on sites {proposal.sites}: {reason}")
            yield proposal

    def rank(self, job: Job, view: View) -> float:
        rank = self._try("rank", lambda: _number(self.policy.rank(job, view), "its rank"), None)
        return self._planner.rank(job, view) if rank is None else rank

    def revised_ranks(self, view: View) -> list[tuple[int, float]]:
        def ask() -> list[tuple[int, float]]:
            return [(operator.index(job), _number(rank, "a rank")) for job, rank in self.policy.revised_ranks(view)]

        return self._try("revised_ranks", ask, [])

    def explain(self, job: Job, view: View) -> str:
        return self._try("explain", lambda: str(self.policy.explain(job, view) or ""), "")

    def started(self, run: Run, view: View) -> None:
        self._planner.started(run, view)
        self._try("started", lambda: self.policy.started(run, view), None)

    def ended(self, run: Run, outcome: Outcome, view: View) -> None:
        self._planner.ended(run, outcome, view)
        self._try("ended", lambda: self.policy.ended(run, outcome, view), None)

    def limit_changed(self, run: Run, view: View) -> None:
        self._planner.limit_changed(run, view)
        self._try("limit_changed", lambda: self.policy.limit_changed(run, view), None)

    def withdrawn(self, job: Job, view: View) -> None:
        self._planner.withdrawn(job, view)
        self._try("withdrawn", lambda: self.policy.withdrawn(job, view), None)

    def wake_at(self, view: View) -> float | None:
        def ask() -> float | None:
            wake_at = self.policy.wake_at(view)
            return None if wake_at is None else _number(wake_at, "its wake-up time")

        return self._try("wake_at", ask, None)

    def memory(self) -> dict[str, Any]:
        """It is copied through JSON, so that whatever the store could not save fails here."""
        learnt = self._try("memory", lambda: dict(json.loads(json.dumps(self.policy.memory()))), None)
        return self._planner.memory() | (learnt or {})

    def recall(self, memory: dict[str, Any]) -> None:
        self._try("recall", lambda: self._planner.recall(memory), None)
        self._try("recall", lambda: self.policy.recall(memory), None)

    def _try(self, method: str, call: Callable[[], T], on_failure: U) -> T | U:
        try:
            return self._timer.run(method, call) if self._timer else call()
        except BaseException as error:  # `sys.exit` too
            if isinstance(error, KeyboardInterrupt) and not self._timer:
                raise
            self._report(method, error)
            return on_failure

    def _report(self, method: str, error: BaseException) -> None:
        self._failures += 1
        if self._failures <= _ALWAYS_LOGGED or self._failures.bit_count() == 1:
            rejected = isinstance(error, _RejectedError)
            if self.first_failure is None:
                self.first_failure = f"{method}(): {error}" if rejected else "".join(traceback.format_exception(error))
            log.warning(
                "%s.%s() failed, because %s (failure %d)",
                type(self.policy).__name__,
                method,
                error if rejected else f"it raised {error!r}",
                self._failures,
                extra={"traceback": self.first_failure} if self._failures == 1 and not rejected else None,
            )


def _number(value: float, what: str) -> float:
    if math.isnan(value):  # NaN has no place in an order
        raise _RejectedError(f"{what} is not a number")
    return float(value)
