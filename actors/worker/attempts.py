"""The attempts that the scheduler has sent to workers, and how the results of a gang's members become one."""

import signal
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import structs

from duetto.platform.core.jobs import Outcome
from duetto.platform.launch.messages import (
    INTERRUPTIONS,
    AttemptResult,
    Launch,
    LimitChange,
    SignalRequest,
    StopRequest,
    UsageReport,
)


@dataclass(slots=True)
class LaunchedAttempt:
    """An attempt, from its launch until its result is acknowledged."""

    launch: Launch
    stop: StopRequest | None = None
    results: dict[int, AttemptResult] = field(default_factory=dict)  # by rank
    given_up: tuple[int, ...] = ()  # the ranks whose nodes were out of reach
    progress: dict[int, float] = field(default_factory=dict)  # the latest report of each rank that has made any
    usage: dict[int, UsageReport] = field(default_factory=dict)  # likewise
    limit: LimitChange | None = None
    unsent_signals: dict[int, list[SignalRequest]] = field(default_factory=dict)  # for ranks whose nodes are away

    @property
    def has_ended(self) -> bool:
        return len(self.results) == len(self.launch.shares)

    def unfinished(self) -> list[int]:
        return [rank for rank in range(len(self.launch.shares)) if rank not in self.results]

    def total_usage(self) -> UsageReport:
        members: list[UsageReport | AttemptResult] = list((self.usage | self.results).values())
        return UsageReport(
            self.launch.job,
            self.launch.attempt,
            sum(member.cpu_seconds for member in members),
            max(member.peak_memory for member in members),
            _mean_gpu_utilization(members),
        )

    def stop_after(self, rank: int) -> StopRequest | None:
        """How the other members are stopped now that this one has ended, if they are."""
        launch, outcome = self.launch, self.results[rank].outcome
        if self.stop or (outcome is Outcome.SUCCEEDED and not launch.first_node_only):
            return None
        number = launch.limit_signal if outcome is Outcome.TIMED_OUT else signal.SIGTERM.value
        if outcome in INTERRUPTIONS:
            number = launch.stop_signal
        return StopRequest(launch.job, launch.attempt, outcome, launch.grace, number)

    def result(self) -> AttemptResult:
        """A gang ends as its first member to fail did, unless it was interrupted."""
        results = self.results
        if min(self.progress.values(), default=0) >= 1:
            results = {rank: self._with_own_outcome(result) for rank, result in results.items()}
        if len(results) == 1:
            return results[0]
        failed = [rank for rank, result in results.items() if result.outcome is not Outcome.SUCCEEDED]
        if self.launch.first_node_only:  # A member that only holds its node counts if it is the cause.
            failed = [rank for rank in failed if 0 in failed and (rank == 0 or results[rank].reason)]
        rank = min(failed, key=lambda rank: _order_of_blame(results[rank]), default=0)
        first, members = results[rank], results.values()
        cause = first.reason or f"exit status {first.exit_code}"
        to_blame = failed and first.outcome not in (Outcome.CANCELLED, *INTERRUPTIONS)
        if rank == 0 and self.launch.first_node_only:
            to_blame = False
        return structs.replace(
            first,
            reason=f"rank {rank} on {self.launch.shares[rank].node}: {cause}" if to_blame else first.reason,
            ran=any(result.ran for result in members),
            seconds=max(result.seconds for result in members),
            cpu_seconds=sum(result.cpu_seconds for result in members),
            peak_memory=max(result.peak_memory for result in members),
            killed=any(result.killed for result in members),
            gpu_utilization=_mean_gpu_utilization(members),
            failed_checks=tuple(check for result in members for check in result.failed_checks),
        )

    def _with_own_outcome(self, result: AttemptResult) -> AttemptResult:
        """The job had reported all its work as done, so an exit that the signal did not force is its real end."""
        forced = (None, 128 + self.launch.stop_signal, 128 + signal.SIGKILL)
        if result.outcome not in INTERRUPTIONS or result.exit_code in forced:
            return result
        return structs.replace(result, outcome=Outcome.FAILED if result.exit_code else Outcome.SUCCEEDED)


def _mean_gpu_utilization(members: Iterable[UsageReport | AttemptResult]) -> float | None:
    known = [member.gpu_utilization for member in members if member.gpu_utilization is not None]
    return sum(known) / len(known) if known else None


def _order_of_blame(result: AttemptResult) -> tuple[bool, bool]:
    """An interruption comes first: a member may crash when its peers exit, before its own signal arrives.

    Otherwise results keep their order of arrival. A restart loses that order, so members that were ended by a signal
    and give no reason come last.
    """
    return result.outcome not in INTERRUPTIONS, not result.reason and result.exit_code in (None, 137, 143)
