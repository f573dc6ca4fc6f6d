"""The one critic: how long each unfinished job has still to spend in the system.

It is used only in training, so it may know what the agents may not: true run times, true speeds and the arrivals to
come. A job's time is a learnt mix of a few natural spans, such as its own run time and the work ahead of it. Every job
at every round is an example to learn from, and the sum over jobs changes smoothly with each decision.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duetto.platform.simulation.results import JobRecord
from duetto.platform.simulation.simulator import Simulation
from duetto.platform.simulation.trace import TraceJob
from duetto.policies.dual.network import CRITIC_SPANS
from duetto.policies.rounds.expectations import GroupTraits
from duetto.policies.training.returns import Floats

_LEAST_NEARNESS = 0.03  # a job whose arrival is further off is left out, in all plays alike
_SHORTEST = 1e-3


def time_ratios(weights: Mapping[str, Tensor], rows: Tensor) -> Tensor:
    """Each job's expected time in the system over the sum of its spans. A row begins with the share of each span."""
    hidden = torch.tanh(rows @ weights["critic_in"] + weights["critic_in_bias"])
    factors = torch.nn.functional.softplus(hidden @ weights["critic_out"] + weights["critic_out_bias"])
    return (factors * rows[..., :CRITIC_SPANS]).sum(-1)


class JobStates(NamedTuple):
    """The jobs of one play at some moments. Arrays are [moment, job], but for the rows."""

    is_open: NDArray[np.bool_]  # it has not ended, and how long it will take is not settled yet
    rows: NDArray[np.float32]  # the critic's inputs, one for each of those
    scale: Floats  # the sum of the spans of each of those
    outcome: Floats  # and the time that it went on to spend in the system
    settled: Floats  # the time left of each running job that cannot be stopped
    share_left: Floats  # of its work


class Truth:
    """What is the same in all plays of a scenario. Arrays have an entry for each job that ran."""

    def __init__(self, simulation: Simulation, trace: Sequence[TraceJob], jobs: Sequence[int], horizon: float) -> None:
        """`horizon` is the time over which an arrival comes to matter."""
        view, by_id = simulation.core.view, {traced.job.id: traced for traced in trace}
        self._world, self._traced, self._horizon = simulation.world, [by_id[job] for job in jobs], horizon
        profiles: dict[object, Floats] = {}
        for each in self._traced:
            if (key := (each.job.request, each.job.speeds, each.speeds)) not in profiles:
                true = [self._world.speed(each, site) for site in range(len(view.sites))]
                profiles[key] = np.where(view.speeds(each.job) > 0, true, 0.0)
        speeds = np.array([profiles[each.job.request, each.job.speeds, each.speeds] for each in self._traced])
        best, site_size = np.maximum(speeds.max(1), _SHORTEST), np.array([site.size for site in view.sites])
        relative = speeds / best[:, None]
        self._kind = np.array([GroupTraits.of(view.sites[site]).kind for site in speeds.argmax(1)])
        self._worth = relative.sum(0) / np.maximum((relative > 0).sum(0), 1)
        same_kind = self._kind[:, None] == np.array([GroupTraits.of(site).kind for site in view.sites])
        capacity = np.maximum(same_kind @ (self._worth * site_size), 1.0)
        self._runtime = np.maximum([each.runtime for each in self._traced], _SHORTEST)
        self._seconds = self._runtime / best
        self._arrival = np.array([each.job.submitted for each in self._traced])
        self._share = np.array([each.job.request.amount * each.job.request.nodes for each in self._traced]) / capacity
        self._is_unknown = np.array([each.job.estimate is None and not each.reports for each in self._traced])
        self._constants = np.column_stack(
            (
                np.log(self._share) / 3 + 1,
                np.log(np.maximum(relative @ site_size / capacity, 0.05)),
                [each.job.resumable for each in self._traced],
                self._is_unknown,
            )
        )

    def states(self, records: Sequence[JobRecord], moments: Floats) -> JobStates:
        """Just before each moment's decisions."""
        now = moments[:, None]
        share_left = np.array([self._share_left(*pair, moments) for pair in zip(self._traced, records, strict=True)]).T
        end = np.array([record.end for record in records])
        fixed_from = np.array([np.inf if each.job.resumable else each.runs[-1].run.started for each in records])
        held_worth = np.array([self._worth[record.runs[-1].run.sites[0]] for record in records]) * self._share
        settled = np.where((now > fixed_from) & (now < end), end - now, 0.0)
        nearness = np.exp(np.minimum(now - self._arrival, 0) / self._horizon)
        is_open = (now < end) & (now <= fixed_from) & (nearness > _LEAST_NEARNESS)
        own = np.maximum(share_left * self._seconds, _SHORTEST)
        area, presence = own * self._share, nearness * is_open
        attained = (self._seconds - own) * self._share

        waits, busy = np.zeros((7, *own.shape)), np.zeros(own.shape)
        for kind in np.unique(self._kind):
            jobs = self._kind == kind
            running, held = settled[:, jobs], held_worth[jobs] * (settled[:, jobs] > 0)
            busy[:, jobs] = held.sum(1, keepdims=True)
            waits[6][:, jobs] = _catching_up(attained[:, jobs], presence[:, jobs]) * self._is_unknown[jobs]
            waits[:6, :, jobs] = _waits(area[:, jobs], presence[:, jobs], self._share[jobs], running, held)
        near, job = nearness[is_open], is_open.nonzero()[1]
        spans = np.column_stack((own[is_open], (waits[:, is_open] * near).T, (1 - near) * self._horizon / 4))
        scale = spans.sum(1)
        logs = np.log(np.column_stack((spans[:, 0] / self._horizon + 1e-3, scale / self._horizon + 1e-3))) / 3
        logs = np.column_stack((logs, np.log(attained[is_open].clip(0) / self._share[job] / self._horizon + 1e-2) / 3))
        rows = np.column_stack((spans / scale[:, None], logs, near, busy[is_open], self._constants[job]))
        outcome = (end - np.maximum(now, self._arrival))[is_open]
        return JobStates(is_open, rows.astype(np.float32), scale, outcome, settled, share_left)

    def _share_left(self, traced: TraceJob, record: JobRecord, moments: Floats) -> Floats:
        times, shares, left = [], [], 1.0
        for each in record.runs if traced.job.resumable else record.runs[-1:]:
            begins = min(self._world.work_begins(traced, each.run), each.end)
            times += [begins, each.end]
            shares.append(left)
            left -= (each.end - begins) * self._world.run_speed(traced, each.run) / max(traced.runtime, _SHORTEST)
            shares.append(max(left, 0.0))
        return np.asarray(np.interp(moments, times, shares, right=0.0))


def _catching_up(attained: Floats, presence: Floats) -> Floats:
    """For each job, a share of the work that the others need to get as far as it is. Unknown jobs wait for that."""
    order = attained.argsort(1)
    rising, weight = np.take_along_axis(attained, order, 1), np.take_along_axis(presence, order, 1)
    return np.asarray(_unsorted(rising * weight.cumsum(1) - (rising * weight).cumsum(1), order).clip(0) / 2)


def _unsorted(values: Floats, order: NDArray[np.intp]) -> Floats:
    result = np.empty_like(values)
    np.put_along_axis(result, order, values, 1)
    return result


def _waits(areas: Floats, presence: Floats, shares: Floats, running: Floats, held: Floats) -> Floats:
    """Six measures of how long each job will wait, as [measure, moment, job], treating the devices as a fluid.

    Areas are seconds of the whole cluster. Jobs that cannot be stopped hold `held` of it for `running` seconds more.
    """
    order = areas.argsort(1)
    rising, weight = np.take_along_axis(areas, order, 1), np.take_along_axis(presence, order, 1)
    work, present_work = rising * weight, rising * (weight == 1)
    smaller, smaller_present = (_unsorted(each.cumsum(1) - each, order) for each in (work, present_work))
    if_all_shared = smaller + _unsorted(rising * (weight.sum(1, keepdims=True) - weight.cumsum(1)), order)
    whole = np.broadcast_to(work.sum(1, keepdims=True), areas.shape)
    waits = np.array([if_all_shared, whole / 20, smaller, smaller_present, *np.zeros((2, *areas.shape))])
    for moment in np.flatnonzero(held.any(1)):
        by_end = running[moment].argsort()
        ends = np.concatenate(([0.0], running[moment, by_end], [running[moment].max() + whole[moment, 0] + 1]))
        free = np.maximum(np.concatenate(([0.0], held[moment, by_end].cumsum())) + 1 - held[moment].sum(), 1e-9)
        work_done = np.concatenate(([0.0], (free * np.diff(ends)).cumsum()))
        waits[2:4, moment] = np.interp(waits[2:4, moment], work_done, ends)  # until the smaller jobs are done
        waits[4, moment] = np.interp(shares, free, ends[:-1])  # until there is room for it
        waits[5, moment] = running[moment] @ held[moment] / 8
    return waits
