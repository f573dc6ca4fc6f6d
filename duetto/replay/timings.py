"""When each job ran, as arrays: the form in which simulated and recorded schedules are set side by side."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from duetto.platform.formats.traces.log import JobLog
from duetto.platform.simulation.results import SLOWDOWN_FLOOR, SimulationResult, p99

Floats = NDArray[np.float64]
JobNumbers = NDArray[np.int64]  # as in `Job.id`


class Runs(NamedTuple):
    """One entry for each run. A job that was stopped or preempted has several."""

    jobs: JobNumbers
    start: Floats
    end: Floats


@dataclass(frozen=True)
class Timings:
    """One entry for each job that ran."""

    jobs: JobNumbers
    submit: Floats
    wait: Floats  # all the time between its submission and its end in which it did not run
    jct: Floats
    runs: Runs
    stops: int | None = None  # of all jobs, where a log records them

    @classmethod
    def simulated(cls, result: SimulationResult) -> "Timings":
        rows = [(r.job.array or r.job.id, r.job.submitted, r.wait, r.jct) for r in result.records]
        jobs, submit, wait, jct = np.array(rows, dtype=np.float64).reshape(-1, 4).T
        runs = [(r.job.array or r.job.id, each.run.started, each.end) for r in result.records for each in r.runs]
        ran, start, end = np.array(runs, dtype=np.float64).reshape(-1, 3).T
        return cls(jobs.astype(np.int64), submit, wait, jct, Runs(ran.astype(np.int64), start, end))

    @classmethod
    def recorded(cls, log: JobLog | None, among: "Timings") -> "Timings | None":
        """What really happened to those jobs, where the log says. A job's runs count as one, just before its end."""
        if log is None or "wait" not in log.table.columns:
            return None
        table = log.table.with_columns(job=pl.int_range(1, pl.len() + 1)).gather(among.jobs - 1).drop_nulls("wait")
        if table.is_empty():
            return None
        columns = table.select("job", "submit", "wait", pl.coalesce(*{"held"} & set(table.columns), "runtime"))
        jobs, submit, wait, held = (column.to_numpy() for column in columns)
        stops = int(table["stops"].sum()) if "stops" in table.columns else None
        return cls(jobs, submit, wait, wait + held, Runs(jobs, submit + wait, submit + wait + held), stops)

    def figures(self) -> dict[str, float]:
        """Those of `SimulationResult.metrics` that do not depend on the cluster."""
        slowdowns = np.maximum(self.jct / np.maximum(self.jct - self.wait, SLOWDOWN_FLOOR), 1)
        return {
            "jobs": len(self.jobs),
            "mean_jct": float(self.jct.mean()),
            "p99_jct": p99(self.jct.tolist()),
            "max_wait": float(self.wait.max()),
            "mean_bounded_slowdown": float(slowdowns.mean()),
        } | ({} if self.stops is None else {"stops_per_job": self.stops / len(self.jobs)})
