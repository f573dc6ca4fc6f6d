"""How much work is waiting, as a measure of the wait that order of arrival would give a new job."""

from dataclasses import dataclass
from typing import NamedTuple, get_args

from duetto.platform.core.jobs import Job
from duetto.platform.core.state import Entry, State
from duetto.platform.topology import DeviceKind

_PEAK_HALF_LIFE = 20  # times the wait at the peak
_FADE = 0.995  # the weight that earlier jobs keep in a mean, at each new one
_LONGEST_BY_LIMIT = 20  # typical run times; a limit far beyond that says little about the job


class ExpectedWait(NamedTuple):
    """Work over the capacity for it. Jobs of unknown length are kept apart, as the typical run time keeps changing."""

    seconds: float
    typical_runs: float

    def in_seconds(self, typical_runtime: float) -> float:
        return self.seconds + self.typical_runs * typical_runtime


@dataclass(slots=True)
class _FadingRatio:
    above: float = 0.0
    below: float = 0.0
    value: float = 1.0

    def add(self, above: float, below: float) -> None:
        self.above = self.above * _FADE + above
        self.below = self.below * _FADE + below
        self.value = self.above / self.below


class _Demand:
    """For one kind of device. Sizes are thousandths of a device, and work is that times seconds."""

    def __init__(self) -> None:
        self.known_work = 0.0
        self.unknown_size = 0
        self.mean_size = _FadingRatio()
        self.peak, self.peak_time = ExpectedWait(0.0, 0.0), 0.0


class WaitingWork:
    def __init__(self, state: State) -> None:
        self._state = state
        self._demands = {kind: _Demand() for kind in get_args(DeviceKind)}
        self._jobs: dict[int, tuple[_Demand, float, int]] = {}  # what each adds to `known_work` and `unknown_size`
        self._estimates, self._limits = _FadingRatio(), _FadingRatio()  # what jobs took, over what they told

    def note_arrival(self, job: Job) -> None:
        self._demands[job.request.kind].mean_size.add(job.request.size, 1)

    def add(self, entry: Entry) -> ExpectedWait:
        """Returns the work that waits for its kind of device and one typical run more, or a recent peak of that."""
        job, state = entry.job, self._state
        kind, size, typical = job.request.kind, job.request.size, state.typical_runtime
        if entry.history is not None:
            seconds = state.expected_work(job) * (self._estimates.value if job.estimate else 1.0)
        elif job.estimate:
            seconds = job.estimate * self._estimates.value
        else:
            seconds = min((job.limit or 0.0) * self._limits.value, _LONGEST_BY_LIMIT * typical)
        demand, work, unknown = self._jobs[job.id] = (self._demands[kind], size * seconds, 0 if seconds else size)
        demand.known_work += work
        demand.unknown_size += unknown
        capacity = state.cluster.size_by_kind[kind] or 1
        wait, peak = ExpectedWait(demand.known_work / capacity, demand.unknown_size / capacity + 1.0), self.peak(kind)
        if wait.in_seconds(typical) < peak.in_seconds(typical):
            return peak
        demand.peak, demand.peak_time = wait, state.now
        return wait

    def remove(self, job: int) -> None:
        demand, work, unknown = self._jobs.pop(job)
        demand.known_work = demand.known_work - work if demand.known_work > work else 0.0
        demand.unknown_size -= unknown

    def peak(self, kind: str) -> ExpectedWait:
        """The longest such wait that a job has had lately. Load comes in bursts, so the latest says too little."""
        demand, state = self._demands[kind], self._state
        peak = demand.peak
        if (longest := peak.in_seconds(state.typical_runtime)) <= 0:
            return peak
        fade = 0.5 ** ((state.now - demand.peak_time) / (_PEAK_HALF_LIFE * longest))
        return ExpectedWait(peak.seconds * fade, peak.typical_runs * fade)

    def mean_size(self, kind: str) -> float:
        return self._demands[kind].mean_size.value

    def note_success(self, job: Job, seconds: float) -> None:
        if told := job.estimate or job.limit:
            size = job.request.size
            (self._estimates if job.estimate else self._limits).add(size * seconds, size * max(told, 1e-3))
