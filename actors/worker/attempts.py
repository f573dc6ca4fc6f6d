"""The attempts that the scheduler has handed out, and how the results of a gang's members become one."""

from dataclasses import dataclass, field

from msgspec import structs

from duetto.platform.core.jobs import Outcome
from duetto.platform.launch.messages import AttemptResult, Launch, StopRequest


@dataclass(slots=True)
class LaunchedAttempt:
    """From its launch until its result is acknowledged."""

    launch: Launch
    stop: StopRequest | None = None
    results: dict[int, AttemptResult] = field(default_factory=dict)  # by rank
    given_up: tuple[int, ...] = ()  # the ranks whose nodes were out of reach

    @property
    def has_ended(self) -> bool:
        return len(self.results) == len(self.launch.shares)

    def unfinished(self) -> list[int]:
        return [rank for rank in range(len(self.launch.shares)) if rank not in self.results]

    def result(self) -> AttemptResult:
        """The first failure speaks for the gang."""
        if len(self.results) == 1:
            return self.results[0]
        members = self.results.values()
        failed = [rank for rank, result in self.results.items() if result.outcome is not Outcome.SUCCEEDED]
        rank = min(failed, key=self._order_of_blame, default=0)
        first = self.results[rank]
        cause = first.reason or f"exit status {first.exit_code}"
        to_blame = failed and first.outcome not in (Outcome.CANCELLED, Outcome.PREEMPTED)
        return structs.replace(
            first,
            reason=f"rank {rank} on {self.launch.shares[rank].node}: {cause}" if to_blame else first.reason,
            ran=any(result.ran for result in members),
            seconds=max(result.seconds for result in members),
            cpu_seconds=sum(result.cpu_seconds for result in members),
            peak_memory=max(result.peak_memory for result in members),
        )

    def _order_of_blame(self, rank: int) -> bool:
        """Results are in order of arrival, except after a restart; then those that we stopped still come last."""
        result = self.results[rank]
        return not result.reason and result.exit_code in (None, 137, 143)
