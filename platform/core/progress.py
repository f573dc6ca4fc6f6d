"""How far each job has come, over all its runs, and what its reports say about the time that it still needs."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from duetto.platform.core.jobs import Job, Outcome, Run
from duetto.platform.core.speeds import ProgramSpeeds

_NEWS = 0.02  # a measured length must change by this share before the program's speeds are fitted again
_SHORTEST, _LONGEST = 1e-3, 1e11  # seconds; a length outside these comes from nonsense in the reports


class JobHistory(Struct, gc=False, omit_defaults=True):
    """What a job carries from one run to the next."""

    stops: int = 0  # runs after which it went on from where it was
    used: float = 0.0  # seconds of its time limit
    work: float = 0.0  # seconds at speed 1, going by the speeds that it was said to have
    done: float | None = None  # the share of its work, as last reported
    lengths: dict[str, float] = {}  # its whole work in such seconds, as measured on each model
    restart: float | None = None  # seconds that a resumption was seen to take
    losses: int = 0  # stops in a row that lost its work
    checkpoint_due: float | None = None  # after a stop: its next run has lost its work if it starts below this share
    killed: bool = False  # its latest stop had to kill it, which counts as a loss unless its reports show otherwise
    renewals: int = 0  # times that it went back in the queue at its limit


class Reports(Struct, gc=False):
    """The first and the latest report of one run."""

    first_time: float
    first_done: float
    time: float
    done: float
    done_before: float  # when the run began, as far as was known


class Progress(NamedTuple):
    """What a policy can know of a job's work. Amounts of work are seconds at speed 1."""

    work_done: float
    done: float | None  # the share of its work, if it has reported that
    work_left: float | None  # measured from its reports; None until they allow that
    factors: Mapping[str, float]  # learnt factors on its known speeds, by model; a missing one is 1
    deviation: float  # of the logarithms of those factors
    restart: float  # seconds that a resumption is expected to take
    stops: int


class JobProgress(Struct, frozen=True):
    """What a user is told of a job that has not ended."""

    done: float | None
    expected_end: float | None  # None unless it runs, and has an estimate, a limit or reports to go by
    stops: int
    not_stoppable: str  # why a resumable job is no longer stopped; empty if it still may be
    restart: float | None = None  # seconds that a resumption was seen to take


class Pace(NamedTuple):
    """The model of a run's slowest member, and the speed that the job was said to have there."""

    model: str
    speed: float


def work_in(run: Run, pace: Pace, now: float) -> float:
    return max(now - run.started - run.setup - run.restart, 0.0) * pace.speed


def take_report(history: JobHistory, reports: Reports | None, time: float, done: float) -> Reports | None:
    """The run's reports with this one among them. None if it is to be ignored."""
    if not 0 <= done <= 1 or not math.isfinite(time):
        return None
    if reports is None:
        reports = Reports(time, done, time, done, history.done or 0.0)
        if history.checkpoint_due is not None:
            kept = done >= history.checkpoint_due
            history.losses = 0 if kept else history.losses + (not history.killed)
            history.checkpoint_due = None
    elif done > reports.done:
        reports.time, reports.done = max(time, reports.time), done
    else:
        return None
    history.done = done
    return reports


def measure(history: JobHistory, reports: Reports, run: Run, pace: Pace, speeds: ProgramSpeeds) -> None:
    """Update the job's length on its present model. Two reports are needed to tell its speed from its start-up time."""
    if reports.done > reports.first_done:
        seconds = (reports.time - reports.first_time) / (reports.done - reports.first_done)
        if run.resumed and seconds <= _LONGEST:
            caught_up = reports.first_time - (reports.first_done - reports.done_before) * seconds
            history.restart = max(caught_up - run.started - run.setup, 0.0)
    elif not history.lengths and reports.done > reports.done_before:
        seconds = work_in(run, pace, reports.time) / pace.speed / (reports.done - reports.done_before)
    else:
        return
    if _SHORTEST <= seconds <= _LONGEST:
        work, before = seconds * pace.speed, history.lengths.get(pace.model)
        if before is None or abs(work - before) > _NEWS * before:
            history.lengths[pace.model] = work
            speeds.observe(run.job, history.lengths)


def close_run(
    history: JobHistory, reports: Reports | None, run: Run, pace: Pace, now: float, outcome: Outcome, killed: bool
) -> None:
    """Count a run after which the job will run again."""
    if run.job.resumable:
        history.work += work_in(run, pace, now)
    else:
        history.done = None
    if not keeps_work(run.job, outcome):
        history.used = 0.0  # a retry has its whole limit again
        return
    history.stops += 1
    history.used += max(now - run.started - run.setup - run.restart, 0.0)
    history.losses += killed
    history.killed = killed
    if reports is not None and reports.done > reports.first_done:
        history.checkpoint_due = (reports.first_done + reports.done) / 2
    elif not killed and history.done is None:
        history.losses = 0


def keeps_work(job: Job, outcome: Outcome) -> bool:
    return job.resumable and outcome in (Outcome.STOPPED, Outcome.PREEMPTED)


def progress_of(job: Job, history: JobHistory | None, work_now: float, speeds: ProgramSpeeds) -> Progress:
    """`work_now` is what its present run has done, if it has one."""
    factors, deviation = speeds.factors(job)
    if factors and job.speeds:
        told = dict(job.speeds)
        factors = {model: factor for model, factor in factors.items() if model not in told}
    if history is None:
        return Progress(work_now, None, None, factors, deviation, job.restart, 0)
    left = None
    if history.lengths:
        whole = _geometric_mean([work * factors.get(model, 1.0) for model, work in history.lengths.items()])
        factors = {**factors, **{model: whole / work for model, work in history.lengths.items()}}
        left = whole * (1 - (history.done or 0.0))
    restart = job.restart if history.restart is None else history.restart
    return Progress(history.work + work_now, history.done, left, factors, deviation, restart, history.stops)


def _geometric_mean(values: Sequence[float]) -> float:
    return values[0] if len(values) == 1 else math.exp(sum(map(math.log, values)) / len(values))
