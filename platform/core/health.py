"""Tells a node that keeps failing jobs from jobs that would fail anywhere."""

from collections import deque
from dataclasses import dataclass, field

from duetto.platform.core.jobs import Job

_MOST_SUSPECTED = 100


@dataclass
class _Streak:
    """A node's failures since its latest success."""

    proven: int = 0
    suspected: deque[tuple[str | int, float]] = field(default_factory=lambda: deque(maxlen=_MOST_SUSPECTED))


def _program(job: Job) -> str | int:
    # An array's tasks differ in their inputs, so one task's success says nothing about another's failure.
    return job.program if job.program and job.array is None else job.id


class Health:
    """A failure counts if the node was to blame, or once the same program has succeeded on another node.

    That success must have been submitted before the failure: one submitted later may simply have had its bug fixed.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._streaks: dict[str, _Streak] = {}

    def failed(self, node: str, job: Job, now: float, node_fault: bool) -> list[str]:
        """Returns the nodes that have reached the limit, as does `succeeded`."""
        streak = self._streaks.setdefault(node, _Streak())
        if node_fault:
            streak.proven += 1
        else:
            streak.suspected.append((_program(job), now))
        return [node] if streak.proven >= self._limit else []

    def succeeded(self, node: str, job: Job) -> list[str]:
        self.reset(node)
        program = _program(job)
        for streak in self._streaks.values():
            for failure in [each for each in streak.suspected if each[0] == program and each[1] >= job.submitted]:
                streak.suspected.remove(failure)
                streak.proven += 1
        return [name for name, streak in self._streaks.items() if streak.proven >= self._limit]

    def reset(self, node: str) -> None:
        self._streaks.pop(node, None)
