"""Each program's speed on each device model, learnt from jobs that reported their progress on more than one.

A job's log length on a model is its own size less its program's log speed there. Sizes are unknown, so only the
differences within a job count. They are fitted by least squares, starting from what all programs have in common.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from duetto.platform.core.jobs import Job

PRIOR_DEVIATION = 0.5
"""The standard deviation of the logarithm of a speed that has not been measured."""

_NOISE = 0.08  # the standard deviation of the logarithm of one measurement
_JOBS_PER_PROGRAM, _JOBS_IN_COMMON = 16, 64
_MOST_PROGRAMS = 5000
_COMMON_REFIT = 1.3  # the common fit is repeated whenever the number of measurements has grown by this factor

LogLengths = dict[str, float]  # by model


class LearntSpeed(Struct, frozen=True):
    """One program's speed on one model, relative to its speed on the fastest model that it was measured on."""

    user: str
    program: str
    amount: int  # thousandths of a device that its jobs hold, since a program's speeds depend on its size
    model: str
    speed: float
    deviation: float  # of the logarithm of the speed, so 0.1 is about 10%
    jobs: int  # that were measured there and on another model


class SpeedFactors(NamedTuple):
    """Factors on the speeds that the topology gives. A model that is missing has the factor 1."""

    factors: Mapping[str, float]
    deviation: float  # of their logarithms, on average


_NOTHING_LEARNT = SpeedFactors({}, PRIOR_DEVIATION)


class _Program(Struct):
    user: str
    name: str
    amount: int
    jobs: dict[int, LogLengths] = {}


class _Saved(Struct):
    programs: list[_Program] = []
    nominal: dict[str, float] = {}


def _key(job: Job) -> tuple[str, str, int]:
    return job.user, job.name or job.program, job.request.amount * job.request.nodes


def _remember(jobs: dict[int, LogLengths], job: int, lengths: LogLengths, most: int) -> None:
    jobs[job] = lengths
    if len(jobs) > most:
        del jobs[next(iter(jobs))]


def _fit(jobs: Iterable[LogLengths], prior: Mapping[str, float]) -> tuple[list[str], Any, Any]:
    """The models, the logarithm of the factor on each, and the covariance of those."""
    jobs = list(jobs)
    models = list(dict.fromkeys([*prior, *(model for lengths in jobs for model in lengths)]))
    table = np.array([[lengths.get(model, math.nan) for model in models] for lengths in jobs])
    seen = np.isfinite(table)
    counts = seen.sum(axis=1, keepdims=True)
    table = np.where(seen, table, 0.0)
    centred = (table - table.sum(axis=1, keepdims=True) / counts) * seen
    precision = (np.diag(seen.sum(axis=0)) - seen.T @ (seen / counts)) / _NOISE**2
    covariance = np.linalg.inv(precision + np.eye(len(models)) / PRIOR_DEVIATION**2)
    start = np.log([prior.get(model, 1.0) for model in models])
    return models, covariance @ (start / PRIOR_DEVIATION**2 - centred.sum(axis=0) / _NOISE**2), covariance


class ProgramSpeeds:
    def __init__(self) -> None:
        self._programs: dict[tuple[str, str, int], _Program] = {}
        self._nominal: dict[str, float] = {}  # each model's speed in the topology
        self._fitted: dict[tuple[str, str, int], SpeedFactors] = {}
        self._recent: dict[int, LogLengths] = {}
        self._common = _NOTHING_LEARNT
        self._refit_at = 1.0
        self.version = 0  # counts the measurements

    def observe(self, job: Job, lengths: Mapping[str, float]) -> None:
        """`lengths` has the job's whole work, at the speed that it was said to have, as measured on each model."""
        if len(lengths) < 2:
            return
        told = dict(job.speeds)
        logs = {
            model: math.log(work * self._nominal.get(model, 1.0) / told[model] if told.get(model) else work)
            for model, work in lengths.items()
        }
        key = _key(job)
        program = self._programs.pop(key) if key in self._programs else _Program(*key)
        self._programs[key] = program  # the most recently measured comes last
        _remember(program.jobs, job.id, logs, _JOBS_PER_PROGRAM)
        _remember(self._recent, job.id, logs, _JOBS_IN_COMMON)
        self._fitted.pop(key, None)
        if len(self._programs) > _MOST_PROGRAMS:
            oldest = next(iter(self._programs))
            del self._programs[oldest]
            self._fitted.pop(oldest, None)
        self.version += 1
        if self.version >= self._refit_at:
            self._refit_at = min(self.version * _COMMON_REFIT, self.version + 4 * _JOBS_IN_COMMON)
            self._fit_common()

    def note_model(self, model: str, nominal_speed: float) -> None:
        self._nominal[model] = nominal_speed

    def _fit_common(self) -> None:
        if self._recent:
            models, logs, _ = _fit(self._recent.values(), {})
            self._common = SpeedFactors(dict(zip(models, np.exp(logs).tolist(), strict=True)), PRIOR_DEVIATION)
        self._fitted.clear()

    def factors(self, job: Job) -> SpeedFactors:
        """The same object is returned until something new has been learnt about the job's program."""
        if not self._programs or (key := _key(job)) not in self._programs:
            return self._common
        if key not in self._fitted:
            models, logs, covariance = _fit(self._programs[key].jobs.values(), self._common.factors)
            # What all the models have in common cannot be measured, and changes no decision.
            variance = (covariance.trace() - covariance.sum() / len(models)) / (len(models) - 1)
            factors = dict(zip(models, np.exp(logs).tolist(), strict=True))
            self._fitted[key] = SpeedFactors(factors, math.sqrt(variance))
        return self._fitted[key]

    def table(self) -> list[LearntSpeed]:
        rows = []
        for key, program in sorted(self._programs.items()):
            models, logs, covariance = _fit(program.jobs.values(), self._common.factors)
            logs += np.log([self._nominal.get(model, 1.0) for model in models])
            counts = [sum(model in lengths for lengths in program.jobs.values()) for model in models]
            measured = sorted(np.flatnonzero(counts).tolist(), key=lambda at: -logs[at])
            best = measured[0]
            for at in measured:
                deviation = math.sqrt(max(covariance[at, at] + covariance[best, best] - 2 * covariance[at, best], 0))
                rows.append(LearntSpeed(*key, models[at], math.exp(logs[at] - logs[best]), deviation, counts[at]))
        return rows

    def dump(self) -> dict[str, Any]:
        saved: dict[str, Any] = msgspec.to_builtins(_Saved(list(self._programs.values()), self._nominal), str_keys=True)
        return saved

    def load(self, data: Mapping[str, Any]) -> None:
        """Raises `ValueError`, and changes nothing, if the data cannot be used."""
        saved = msgspec.convert(data, _Saved, str_keys=True)
        jobs = {job: lengths for program in saved.programs for job, lengths in program.jobs.items()}
        measured = (lengths for program in saved.programs for lengths in program.jobs.values())
        if not all(len(each) > 1 and all(abs(log) < 100 for log in each.values()) for each in measured):
            raise ValueError("a job's measured lengths are missing or out of range")
        if not all(0 < speed < math.inf for speed in saved.nominal.values()):
            raise ValueError("a model's speed is out of range")
        self._programs = {(each.user, each.name, each.amount): each for each in saved.programs if each.jobs}
        self._nominal = saved.nominal
        self._recent = dict(sorted(jobs.items())[-_JOBS_IN_COMMON:])
        self.version += len(jobs)
        self._fit_common()
