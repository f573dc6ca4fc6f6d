"""From several sampled plays of one scenario to a `Rollout`: each decision, with what it gained or lost."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from duetto.platform.simulation.results import SLOWDOWN_FLOOR, JobRecord
from duetto.platform.simulation.simulator import Simulation
from duetto.platform.simulation.trace import TraceJob
from duetto.policies.dual.agents import Recording
from duetto.policies.dual.critic import JobStates, Truth, time_ratios
from duetto.policies.dual.inputs import GROUP_INPUTS, JOB_INPUTS, OPTION_INPUTS
from duetto.policies.objective import Objective
from duetto.policies.training.returns import CostCurve, Floats, same_arrival_gae
from duetto.policies.training.task import Rollout, Weights

_JOBS_PER_SAMPLE = 512  # about so many jobs' decisions, in whole rounds
_MOST_WEIGHT = 30.0  # of a very short job's time, which would otherwise be all that an episode teaches
_CRITIC_EXAMPLES = 8192
_MOST_RATIO = 12.0  # of a job's time to the sum of its spans, as a target for the critic
_LEAST_SPREAD = 3e-4  # of a scenario's cost; decisions that change it by less have little to teach
_LEADING_PLACES, _BOOKING_WEIGHT = 3, 0.15
_STOPPABLE = JOB_INPUTS.index("that it can be stopped")
_WAITING = [OPTION_INPUTS.index(name) for name in ("that it is a booking for later", "waiting with no booking")]


class Play(NamedTuple):
    recording: Recording
    simulation: Simulation
    records: list[JobRecord]

    @property
    def times(self) -> Floats:
        """Of its rounds."""
        return np.asarray(self.recording.rounds)[::5]


class Costs:
    """The objective, made linear near the mean of some plays. Its unit is a second of an ordinary job's time."""

    def __init__(self, plays: Sequence[Play], objective: Objective) -> None:
        def table(name: str) -> Floats:
            return np.array([[getattr(record, name) for record in play.records] for play in plays])

        # A weight must not depend on the play, or a job could lower its slowdown by running on a slower device.
        runtimes, jcts = table("runtime").min(0), table("jct")
        self._weights = np.minimum(
            1 + objective.slowdown * runtimes.mean() / np.maximum(runtimes, SLOWDOWN_FLOOR), _MOST_WEIGHT
        )
        self.mean_jct, self.total = float(jcts.mean()), float(jcts.mean(0) @ self._weights)
        self._fees = table("fee").mean(0)
        self._per_fee = objective.fee * self.total / self._fees.sum() if self._fees.any() else 0.0
        self._per_longest_wait = objective.long_waits * self.total / (table("wait").max(1).mean() + runtimes.mean())

    def paid(self, records: Sequence[JobRecord]) -> CostCurve:
        spans = [(each.job.submitted, each.end, weight) for each, weight in zip(records, self._weights, strict=True)]
        worst = max(records, key=lambda record: record.wait)
        spans.append((worst.job.submitted, worst.job.submitted + worst.wait, self._per_longest_wait))
        runs = (each for record in records for each in record.runs if each.fee) if self._per_fee else ()
        spans += [
            (each.run.started, each.end, self._per_fee * each.fee / (each.end - each.run.started)) for each in runs
        ]
        return CostCurve.of_spans(*np.array(spans).T)

    def to_come(self, records: Sequence[JobRecord], states: JobStates, expected_times: Floats) -> Floats:
        times = states.settled.copy()
        times[states.is_open] = expected_times
        fees = np.where(states.settled > 0, [record.runs[-1].fee for record in records], self._fees)
        return np.asarray(times @ self._weights + self._per_fee * (fees * states.share_left).sum(1))


def judge(
    plays: Sequence[Play],
    trace: Sequence[TraceJob],
    weights: Weights,
    objective: Objective,
    decay: float,
    rng: np.random.Generator,
) -> tuple[Floats, NDArray[np.float32], Floats]:
    """The advantage of each round, scaled; and the critic's examples, as its inputs and targets."""
    costs = Costs(plays, objective)
    jobs = [record.job.array or record.job.id for record in plays[0].records]
    truth = Truth(plays[0].simulation, trace, jobs, costs.mean_jct)
    critic = {name: torch.tensor(array) for name, array in weights.items() if name.startswith("critic")}
    last = max(record.end for play in plays for record in play.records) + 1
    forecasts, rows, targets, scales = [], [], [], []
    for play in plays:
        # Rounds at one instant are judged as one.
        moments = np.append(np.unique(play.times), last)
        states = truth.states(play.records, moments)
        expected = time_ratios(critic, torch.from_numpy(states.rows)).numpy() * states.scale
        paid = np.interp(moments, *costs.paid(play.records))
        forecasts.append(CostCurve(moments, paid + costs.to_come(play.records, states, expected)))
        rows.append(states.rows)
        scales.append(states.scale)
        targets.append(np.minimum(states.outcome / states.scale, _MOST_RATIO))
    by_moment = zip(plays, forecasts, same_arrival_gae(forecasts, decay), strict=True)
    advantages = np.concatenate([each[curve.times.searchsorted(play.times)] for play, curve, each in by_moment])
    spread = np.sqrt(np.mean(advantages**2) + (_LEAST_SPREAD * costs.total) ** 2)
    # An error in a long job's time misleads more than one in a short job's, so long jobs are drawn more often.
    chances = np.concatenate(scales)
    examples = rng.choice(len(chances), _CRITIC_EXAMPLES, p=chances / chances.sum())
    return advantages / spread, np.concatenate(rows)[examples], np.concatenate(targets)[examples]


def to_rollout(
    plays: Sequence[Play],
    judged: tuple[Floats, NDArray[np.float32], Floats],
    temperature: float,
    stop_penalty: float,
    rng: np.random.Generator,
) -> Rollout:
    """`stop_penalty` is charged at once to the decision that causes a stop, in the units of the advantages."""

    def joined(name: str, width: int) -> NDArray[Any]:
        return np.concatenate([np.asarray(getattr(play.recording, name)) for play in plays]).reshape(-1, width)

    _, counts, placed, group_counts, stops = joined("rounds", 5).T
    counts, group_counts = counts.astype(np.intp), group_counts.astype(np.intp)
    order_log_prob, option_counts, chosen, placement_log_prob, extra_stops = joined("decisions", 5).T
    jobs, first_job = joined("jobs", len(JOB_INPUTS)), counts.cumsum() - counts
    options, option_counts = joined("options", len(OPTION_INPUTS)), option_counts.astype(np.intp)
    position = np.arange(len(jobs)) - np.repeat(first_job, counts)
    advantages, critic_rows, critic_targets = judged
    examples = rng.integers(len(critic_rows), size=len(jobs))  # each decision carries one for the critic

    sample_of_round = np.unique(first_job // _JOBS_PER_SAMPLE, return_inverse=True)[1]
    sample_of_job = np.repeat(sample_of_round, counts)
    samples = sample_of_round[-1] + 1
    by_round, by_job = _Padding(sample_of_round, samples), _Padding(sample_of_job, samples)
    by_group = _Padding(np.repeat(sample_of_round, group_counts), samples)
    by_option = _Padding(np.repeat(sample_of_job, option_counts), samples)
    inputs = {
        "group_counts": by_round(group_counts),
        "groups": by_group(joined("groups", len(GROUP_INPUTS))),
        "jobs": by_job(jobs),
        "temperature": by_job(np.full(len(jobs), temperature)),
        "position": by_job(position),
        "option_counts": by_job(option_counts),
        "chosen": by_job(chosen),
        "options": by_option(options),
        "critic": by_job(critic_rows[examples]),
        "is_round": by_round.mask,
        "is_group": by_group.mask,
        "is_job": by_job.mask,
        "is_option": by_option.mask,
    }

    def as_steps(ordering: NDArray[Any], placement: NDArray[Any]) -> NDArray[np.float32]:
        return np.stack((by_job(ordering), by_job(placement)), axis=2)

    # The last job of a round has no rival, and the order of the jobs that got no turn changes nothing.
    # Where jobs cannot be stopped, most decisions are bookings that the next round makes afresh. They count for less.
    is_ordered = position < np.repeat(np.minimum(placed, counts - 1), counts)
    may_stop = np.repeat(np.maximum.reduceat(jobs[:, _STOPPABLE], first_job) > 0, counts)
    starts = ~options[:, _WAITING].any(1)
    may_start = np.bincount(np.repeat(np.arange(len(jobs)), option_counts), starts, len(jobs)) > 0
    counted = as_steps(
        is_ordered * np.where(may_stop, 1, _LEADING_PLACES / (_LEADING_PLACES + position)),
        (option_counts > 0) * np.where(may_start, 1, _BOOKING_WEIGHT),
    )
    advantage = np.repeat(advantages, counts)
    extra_round_stops = np.repeat((stops - stops.mean()) / np.sqrt(1 + stops.mean()), counts)
    return Rollout(
        inputs,
        as_steps(order_log_prob, placement_log_prob),
        as_steps(advantage - stop_penalty * extra_round_stops, advantage - stop_penalty * extra_stops),
        as_steps(critic_targets[examples], critic_targets[examples]),
        counted
        / np.float32(np.sqrt(max((counted**2).sum(), 1))),  # a long scenario counts for more, but not in proportion
        decisions=len(counts),
    )


class _Padding:
    """Lays rows out as [sample, row], given the sample of each, which must not fall."""

    def __init__(self, sample: NDArray[np.intp], samples: int) -> None:
        counts = np.bincount(sample, minlength=samples)
        self.mask = np.arange(max(counts.max(), 1)) < counts[:, None]

    def __call__(self, rows: NDArray[Any]) -> NDArray[np.float32]:
        padded = np.zeros((*self.mask.shape, *rows.shape[1:]), np.float32)
        padded[self.mask] = rows
        return padded
