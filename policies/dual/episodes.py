"""From several sampled plays of one scenario to a `Rollout`: each decision, with what it gained or lost."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from duetto.platform.simulation.results import SLOWDOWN_FLOOR, JobRecord
from duetto.policies.dual.agents import Recording
from duetto.policies.dual.inputs import GROUP_INPUTS, JOB_INPUTS, OPTION_INPUTS
from duetto.policies.dual.trainable import critic_value
from duetto.policies.objective import Objective
from duetto.policies.training.returns import CostCurve, Floats, same_arrival_advantages
from duetto.policies.training.task import Rollout, Weights

_JOBS_PER_SAMPLE = 512  # about so many jobs' decisions, in whole rounds
_MOST_WEIGHT = 30.0  # of a very short job's time, which would otherwise be all that an episode teaches
_LEAST_SPREAD = 0.003  # of a scenario's cost; plays that differ by less have little to teach
_LOAD = JOB_INPUTS.index("the load")


class Play(NamedTuple):
    recording: Recording
    records: list[JobRecord]


def cost_curves(plays: Sequence[Play], objective: Objective) -> list[CostCurve]:
    """The objective, near the plays' mean, as costs that run up over time. The unit is a second of a job's time."""
    every = [record for play in plays for record in play.records]
    runtimes: dict[int, list[float]] = {}
    for record in every:
        runtimes.setdefault(record.job.id, []).append(record.runtime)
    # A weight must not depend on the play, or a job could lower its slowdown by running on a slower device.
    shortest = {job: min(each) for job, each in runtimes.items()}
    mean_runtime = fmean(shortest.values())
    weight = {
        job: min(1 + objective.slowdown * mean_runtime / max(runtime, SLOWDOWN_FLOOR), _MOST_WEIGHT)
        for job, runtime in shortest.items()
    }
    total = sum(weight[record.job.id] * record.jct for record in every) / len(plays)
    fees = sum(record.fee for record in every) / len(plays)
    per_fee = objective.fee * total / fees if fees else 0.0
    longest = [max(play.records, key=lambda record: record.wait) for play in plays]
    per_longest_wait = objective.long_waits * total / (fmean(record.wait for record in longest) + mean_runtime)

    curves = []
    for play, worst in zip(plays, longest, strict=True):
        spans = [(record.job.submitted, record.end, weight[record.job.id]) for record in play.records]
        spans.append((worst.job.submitted, worst.job.submitted + worst.wait, per_longest_wait))
        runs = (each for record in play.records for each in record.runs if each.fee) if per_fee else ()
        spans += [(each.run.started, each.end, per_fee * each.fee / (each.end - each.run.started)) for each in runs]
        curves.append(CostCurve.of_spans(*np.array(spans).T))
    return curves


def to_rollout(plays: Sequence[Play], weights: Weights, objective: Objective, stop_penalty: float) -> Rollout:
    """`stop_penalty` is charged at once to the decision that causes a stop, in units of the spread between plays."""

    def joined(name: str, width: int) -> NDArray[Any]:
        return np.concatenate([np.asarray(getattr(play.recording, name)) for play in plays]).reshape(-1, width)

    _, counts, placed, group_counts, stops = joined("rounds", 5).T
    counts, group_counts = counts.astype(np.intp), group_counts.astype(np.intp)
    order_log_prob, option_counts, chosen, placement_log_prob, extra_stops = joined("decisions", 5).T
    jobs, first_job = joined("jobs", len(JOB_INPUTS)), counts.cumsum() - counts
    position = np.arange(len(jobs)) - np.repeat(first_job, counts)

    times = [np.asarray(play.recording.rounds)[::5] for play in plays]
    curves = cost_curves(plays, objective)
    gains, mean_cost = np.concatenate(same_arrival_advantages(curves, times)), fmean(each.costs[-1] for each in curves)
    gains /= np.sqrt(np.mean(gains**2) + (_LEAST_SPREAD * mean_cost) ** 2)
    rounds = np.column_stack((_critic_inputs(plays, times), np.log(counts) / 4, jobs[first_job, _LOAD])).astype("f")
    critic = {name: torch.tensor(array) for name, array in weights.items() if name.startswith("critic")}
    advantages = gains - critic_value(critic, torch.from_numpy(rounds)).numpy()

    sample_of_round = np.unique(first_job // _JOBS_PER_SAMPLE, return_inverse=True)[1]
    sample_of_job = np.repeat(sample_of_round, counts)
    samples = sample_of_round[-1] + 1
    by_round, by_job = _Padding(sample_of_round, samples), _Padding(sample_of_job, samples)
    by_group = _Padding(np.repeat(sample_of_round, group_counts), samples)
    by_option = _Padding(np.repeat(sample_of_job, option_counts.astype(np.intp)), samples)
    inputs = {
        "rounds": by_round(rounds),
        "group_counts": by_round(group_counts),
        "groups": by_group(joined("groups", len(GROUP_INPUTS))),
        "jobs": by_job(jobs),
        "position": by_job(position),
        "option_counts": by_job(option_counts),
        "chosen": by_job(chosen),
        "options": by_option(joined("options", len(OPTION_INPUTS))),
        "is_round": by_round.mask,
        "is_group": by_group.mask,
        "is_job": by_job.mask,
        "is_option": by_option.mask,
    }

    def as_steps(ordering: NDArray[Any], placement: NDArray[Any]) -> NDArray[np.float32]:
        return np.stack((by_job(ordering), by_job(placement)), axis=2)

    # The last job of a round has no rival, and the order of the jobs that got no turn changes nothing.
    counted = as_steps(position < np.repeat(np.minimum(placed, counts - 1), counts), option_counts > 0)
    advantage, target = np.repeat(advantages, counts), np.repeat(gains, counts)
    extra_round_stops = np.repeat((stops - stops.mean()) / np.sqrt(1 + stops.mean()), counts)
    return Rollout(
        inputs,
        as_steps(order_log_prob, placement_log_prob),
        as_steps(advantage - stop_penalty * extra_round_stops, advantage - stop_penalty * extra_stops),
        as_steps(target, target),
        counted / np.float32(np.sqrt(max(counted.sum(), 1))),  # a long scenario counts for more, but not in proportion
        decisions=len(counts),
    )


def _critic_inputs(plays: Sequence[Play], times: Sequence[Floats]) -> Floats:
    """The critic alone sees how a play stands beside the others, which says much of how it will end."""
    ends = [np.sort([record.end for record in play.records]) for play in plays]
    curves = [CostCurve.of_spans(*np.array([(r.job.submitted, r.end, 1) for r in play.records]).T) for play in plays]
    rows = []
    for number, own_times in enumerate(times):
        finished = np.array([each.searchsorted(own_times, "right") for each in ends], float)
        paid = np.array([np.interp(own_times, *curve) for curve in curves])
        lead = [(each[number] - each.mean(0)) / (each.std(0) + least) for each, least in ((finished, 0.5), (paid, 1.0))]
        rows.append(np.column_stack((*lead, finished.mean(0) / len(ends[0]))))
    return np.concatenate(rows)


class _Padding:
    """Lays rows out as [sample, row], given the sample of each, which must not fall."""

    def __init__(self, sample: NDArray[np.intp], samples: int) -> None:
        counts = np.bincount(sample, minlength=samples)
        self.mask = np.arange(max(counts.max(), 1)) < counts[:, None]

    def __call__(self, rows: NDArray[Any]) -> NDArray[np.float32]:
        padded = np.zeros((*self.mask.shape, *rows.shape[1:]), np.float32)
        padded[self.mask] = rows
        return padded
