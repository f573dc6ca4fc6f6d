"""The members of running jobs, as arrays, so that their expected ends are computed all at once."""

import numpy as np
from numpy.typing import NDArray

from duetto.platform.core.jobs import Run


class RunTable:
    """Row i of every column is one member of one running job. Rows move as jobs end."""

    def __init__(self) -> None:
        self.runs: list[Run] = []
        self._rows: dict[int, list[int]] = {}  # by job
        self._columns = np.zeros((4, 64))

    def add(self, run: Run, seconds: float) -> None:
        """`seconds` is the run's length according to its submitter."""
        self.remove(run.job.id)
        rows = self._rows[run.job.id] = []
        for site in run.sites:
            if len(self.runs) == self._columns.shape[1]:
                self._columns = np.concatenate((self._columns, self._columns), axis=1)
            rows.append(len(self.runs))
            self._columns[:, rows[-1]] = (site, run.job.request.amount, run.started + run.setup, seconds)
            self.runs.append(run)

    def remove(self, job: int) -> None:
        for row in sorted(self._rows.pop(job, ()), reverse=True):
            last = self.runs.pop()
            if row < len(self.runs):
                self.runs[row] = last
                self._columns[:, row] = self._columns[:, len(self.runs)]
                rows = self._rows[last.job.id]
                rows[rows.index(len(self.runs))] = row

    def _column(self, number: int) -> NDArray[np.float64]:
        return self._columns[number, : len(self.runs)]

    @property
    def sites(self) -> NDArray[np.int64]:
        return self._column(0).astype(np.int64)

    @property
    def amounts(self) -> NDArray[np.int64]:
        return self._column(1).astype(np.int64)

    @property
    def began(self) -> NDArray[np.float64]:
        return self._column(2)

    @property
    def seconds(self) -> NDArray[np.float64]:
        return self._column(3)
