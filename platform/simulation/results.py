"""What happened in a simulation: a record for each job, and the figures that policies are compared by."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct

from duetto.platform.core.jobs import Job, JobState, Outcome, Request, Run

SLOWDOWN_FLOOR = 10.0
"""Bounded slowdown counts a shorter run as this many seconds."""

_FEE = attrgetter("fee")
_INTERRUPTED = (Outcome.STOPPED, Outcome.PREEMPTED)


def p99(values: Collection[float]) -> float:
    """The 99th percentile. For a hundred values or fewer, it is the largest value."""
    return sorted(values)[int(0.99 * (len(values) - 1))] if len(values) > 100 else max(values)


class ScheduleRow(NamedTuple):
    id: str
    node: str
    start: float
    end: float


class RunRecord(Struct, gc=False):
    run: Run
    end: float
    outcome: Outcome
    fee: float


class JobRecord(Struct, gc=False):
    """A job that ran. Its last run is the one that ended it; any before were stopped, preempted or failed."""

    id: str  # as the trace spells it
    job: Job
    state: JobState
    runs: list[RunRecord]

    @property
    def start(self) -> float:
        return self.runs[0].run.started

    @property
    def end(self) -> float:
        return self.runs[-1].end

    @property
    def jct(self) -> float:
        return self.runs[-1].end - self.job.submitted

    @property
    def runtime(self) -> float:
        """The length of the runs whose work counted: all of a resumable job's, and the last of any other."""
        if self.job.resumable:
            return math.fsum(record.end - record.run.started for record in self.runs)
        return self.end - self.runs[-1].run.started

    @property
    def stops(self) -> int:
        return sum(record.outcome in _INTERRUPTED for record in self.runs) if len(self.runs) > 1 else 0

    @property
    def wait(self) -> float:
        """All the time from submission to its end in which it did not run."""
        lost = sum(record.end - record.run.started for record in self.runs[:-1]) if len(self.runs) > 1 else 0.0
        return self.runs[-1].run.started - self.job.submitted - lost

    @property
    def bounded_slowdown(self) -> float:
        return max(1.0, self.jct / max(self.runtime, SLOWDOWN_FLOOR))

    @property
    def fee(self) -> float:
        return math.fsum(map(_FEE, self.runs))


@dataclass
class SimulationResult:
    records: list[JobRecord]  # in order of submission
    skipped: list[tuple[str, str]]  # jobs that never ran: the trace's id, and why
    capacity: dict[str, int]  # thousandths of a CPU, GPU and FPGA in the cluster, by kind
    fallbacks: int

    def schedule(self) -> Iterator[ScheduleRow]:
        """One row for each job, node and run."""
        for record in self.records:
            for each in record.runs:
                for share in each.run.shares:
                    yield ScheduleRow(record.id, share.node, each.run.started, each.end)

    def utilizations(self) -> dict[str, float]:
        """By kind: the part of the cluster that jobs held, from the first submission to the last end."""
        seconds: dict[Request, float] = defaultdict(float)
        first, last = math.inf, -math.inf
        for record in self.records:
            job = record.job
            first = job.submitted if job.submitted < first else first
            for each in record.runs:
                seconds[job.request] += each.end - each.run.started
                last = each.end if each.end > last else last
        span = max(last - first, 0.0)
        held = {
            kind: sum(request.totals[place] * total for request, total in seconds.items())
            for kind, place in (("cpu", 0), ("gpu", 2), ("fpga", 3))
        }
        return {kind: held[kind] / (size * span) if span else 0.0 for kind, size in self.capacity.items() if size}

    def utilization(self) -> float:
        """The utilisation of the kinds of accelerator that the jobs used or, if they used none, of the CPUs."""
        by_kind = self.utilizations()
        used = [kind for kind in ("gpu", "fpga") if by_kind.get(kind)]
        if not used:
            return by_kind.get("cpu", 0.0)
        return fmean([by_kind[kind] for kind in used], [self.capacity[kind] for kind in used])

    def metrics(self) -> dict[str, float]:
        """With no job run, every figure is 0."""
        # The records are gone through only once, because reading them is slow in a long log.
        rows = [(each.jct, each.wait, each.bounded_slowdown, each.fee, each.stops) for each in self.records]
        jcts, waits, slowdowns, fees, stops = zip(*rows or [(0.0, 0.0, 0.0, 0.0, 0)], strict=True)
        return {
            "jobs": len(rows),
            "skipped": len(self.skipped),
            "mean_jct": fmean(jcts),
            "p99_jct": p99(jcts),
            "max_wait": max(waits),
            "mean_bounded_slowdown": fmean(slowdowns),
            "mean_fee": fmean(fees),
            "stops_per_job": fmean(stops),
            "utilization": self.utilization(),
            "fallbacks": self.fallbacks,
        }
