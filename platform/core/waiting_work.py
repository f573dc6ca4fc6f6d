"""How much work is waiting, as a measure of the wait that order of arrival would give a new job."""

from dataclasses import dataclass
from typing import NamedTuple

from duetto.platform.core.jobs import Job
from duetto.platform.core.state import Entry, State

_POSITIONS = {"cpu": 0, "gpu": 2, "fpga": 3}  # in `Cluster.size`
_PEAK_HALF_LIFE = 20  # times the wait at the peak
_FADE = 0.995  # the weight that earlier runs keep in a calibration, at each new one
_LONGEST_BY_LIMIT = 20  # typical run times; a limit far beyond that says little about the job


class WorkAhead(NamedTuple):
    """Work over the capacity for it. Jobs of unknown length are kept apart, as the typical run time keeps changing."""

    seconds: float
    typical_runs: float

    def in_seconds(self, typical_runtime: float) -> float:
        return self.seconds + self.typical_runs * typical_runtime


@dataclass(slots=True)
class _Calibration:
    """What finished jobs took, and what they were said to take, in thousandths of a device times seconds."""

    actual: float = 0.0
    told: float = 0.0


class WaitingWork:
    def __init__(self, state: State) -> None:
        self._state = state
        self._jobs: dict[int, tuple[list[float], int, float]] = {}  # its kind's sums, the one that it is in, its part
        self._sums = {kind: [0.0, 0.0] for kind in _POSITIONS}  # in the order of `WorkAhead`
        self._peaks: dict[str, tuple[WorkAhead, float]] = {}  # by kind, with the time at which each was seen
        self._estimates, self._limits = _Calibration(), _Calibration()

    def add(self, entry: Entry) -> None:
        job, request, state = entry.job, entry.job.request, self._state
        size, seconds = request.amount * request.nodes, None
        if entry.history is not None:
            seconds = state.expected_work(job)
        elif job.estimate:
            seconds = job.estimate
        elif job.limit:
            seconds = min(job.limit * self._ratio(self._limits), _LONGEST_BY_LIMIT * state.typical_runtime)
        if seconds and job.estimate:
            seconds *= self._ratio(self._estimates)
        sums = self._sums[request.kind]
        position, part = (1, size) if seconds is None else (0, size * seconds)
        sums[position] += part
        self._jobs[job.id] = (sums, position, part)

    def remove(self, job: int) -> None:
        sums, position, part = self._jobs.pop(job)
        sums[position] = max(sums[position] - part, 0.0)

    @staticmethod
    def _ratio(calibration: _Calibration) -> float:
        return calibration.actual / calibration.told if calibration.told else 1.0

    def note_success(self, job: Job, seconds: float) -> None:
        if told := job.estimate or job.limit:
            calibration = self._estimates if job.estimate else self._limits
            size = job.request.amount * job.request.nodes
            calibration.actual = calibration.actual * _FADE + size * seconds
            calibration.told = calibration.told * _FADE + size * told

    def ahead_of(self, job: Job) -> WorkAhead:
        """The work that waits for the job's kind of device and one typical run more, or a recent peak of that.

        On a cluster whose load comes in bursts, a job that arrives just before one has to expect that wait too.
        """
        kind = job.request.kind
        capacity = self._state.cluster.size[_POSITIONS[kind]] or 1
        known, unknown = self._sums[kind]
        ahead, typical = WorkAhead(known / capacity, unknown / capacity + 1.0), self._state.typical_runtime
        peak, seen = self._peaks.get(kind, (ahead, self._state.now))
        longest = peak.in_seconds(typical)
        fade = 0.5 ** ((self._state.now - seen) / (_PEAK_HALF_LIFE * longest or 1.0))
        if ahead.in_seconds(typical) >= longest * fade:
            self._peaks[kind] = (ahead, self._state.now)
            return ahead
        return WorkAhead(peak.seconds * fade, peak.typical_runs * fade)
