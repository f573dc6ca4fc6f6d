"""The attempts that the scheduler has sent to workers, and how the results of a gang's members become one."""

import signal
from dataclasses import dataclass, field

from msgspec import structs

from duetto.platform.core.jobs import Outcome
from duetto.platform.launch.messages import INTERRUPTIONS, AttemptResult, Launch, StopRequest


@dataclass(slots=True)
class LaunchedAttempt:
    """An attempt, from its launch until its result is acknowledged."""

    launch: Launch
    stop: StopRequest | None = None
    results: dict[int, AttemptResult] = field(default_factory=dict)  # by rank
    given_up: tuple[int, ...] = ()  # the ranks whose nodes were out of reach
    progress: dict[int, float] = field(default_factory=dict)  # the latest report of each rank that has made any

    @property
    def has_ended(self) -> bool:
        return len(self.results) == len(self.launch.shares)

    def unfinished(self) -> list[int]:
        return [rank for rank in range(len(self.launch.shares)) if rank not in self.results]

    def result(self) -> AttemptResult:
        """A gang ends as its first member to fail did, unless it was interrupted."""
        results = self.results
        if min(self.progress.values(), default=0) >= 1:
            results = {rank: self._with_own_outcome(result) for rank, result in results.items()}
        if len(results) == 1:
            return results[0]
        failed = [rank for rank, result in results.items() if result.outcome is not Outcome.SUCCEEDED]
        rank = min(failed, key=lambda rank: _order_of_blame(results[rank]), default=0)
        first, members = results[rank], results.values()
        cause = first.reason or f"exit status {first.exit_code}"
        to_blame = failed and first.outcome not in (Outcome.CANCELLED, *INTERRUPTIONS)
        return structs.replace(
            first,
            reason=f"rank {rank} on {self.launch.shares[rank].node}: {cause}" if to_blame else first.reason,
            ran=any(result.ran for result in members),
            seconds=max(result.seconds for result in members),
            cpu_seconds=sum(result.cpu_seconds for result in members),
            peak_memory=max(result.peak_memory for result in members),
            killed=any(result.killed for result in members),
        )

    def _with_own_outcome(self, result: AttemptResult) -> AttemptResult:
        """The job had reported all its work as done, so an exit that the signal did not force is its real end."""
        forced = (None, 128 + self.launch.stop_signal, 128 + signal.SIGKILL)
        if result.outcome not in INTERRUPTIONS or result.exit_code in forced:
            return result
        return structs.replace(result, outcome=Outcome.FAILED if result.exit_code else Outcome.SUCCEEDED)


def _order_of_blame(result: AttemptResult) -> tuple[bool, bool]:
    """An interruption comes first: a member may crash when its peers exit, before its own signal arrives.

    Otherwise results keep their order of arrival. A restart loses that order, so members that were ended by a signal
    and give no reason come last.
    """
    return result.outcome not in INTERRUPTIONS, not result.reason and result.exit_code in (None, 137, 143)
