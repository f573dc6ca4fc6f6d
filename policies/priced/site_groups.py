"""The sites of one kind of device. Jobs compete only within such a group."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.policy import Site, View
from duetto.platform.hardware import CPU_MODEL
from duetto.policies.estimators.forecasts import Forecast
from duetto.policies.estimators.node_speeds import Floats
from duetto.policies.priced.arrivals import ArrivalStatistics

GROUPS = ("gpu", "fpga", "unit", "cpu")
"""In the order of booking. Accelerators come first, so that CPU jobs do not take the CPUs that their jobs need.

A unit is a cluster of cores or an NPU.
"""

UNUSABLE = 1e7
"""A site where a job cannot run counts as this many times slower than its best, which keeps the arithmetic finite."""

MOST_COLUMNS = 128
"""A group with more sites than this is large, and is priced by model."""

_LEAST_TYPICAL_SPEED = 0.05  # so that a model that no job has wanted yet still has a price
_CACHED_NUMBERS = 2_000_000


def group_of(request: Request) -> str:
    return (
        "gpu"
        if request.milligpus
        else "fpga"
        if request.fpgas
        else "unit"
        if request.cpu_units or request.npus
        else "cpu"
    )


def _group_of_site(site: Site) -> str:
    return "unit" if site.kind in ("cpu", "npu") and site.model != CPU_MODEL else site.kind


class GroupSpeeds(NamedTuple):
    """How fast one job is known to be across a group."""

    best: float  # its highest speed; 0 if no open site can run it
    time_factors: Floats  # its time in each of the group's columns, over its shortest
    relative: Floats  # its speed on each model, over its highest


class SiteGroup:
    """Prices are set for its columns. A column is a site or, in a large group, a model.

    A model's typical speed is the mean, over recent arrivals, of their speed on it over their highest. Capacity is
    counted in thousandths of a device, each multiplied by its typical speed.
    """

    def __init__(
        self, name: str, sites: Sequence[Site], arrivals: ArrivalStatistics, typical_speeds: dict[str, float]
    ) -> None:
        self.name, self.arrivals = name, arrivals
        chosen = [index for index, site in enumerate(sites) if _group_of_site(site) == name]
        self.sites = np.array(chosen, np.intp)
        self.size = np.array([sites[index].size for index in chosen], float)
        self.price = np.array([sites[index].price for index in chosen])
        self.models = list(dict.fromkeys(sites[index].model for index in chosen))
        number = {model: position for position, model in enumerate(self.models)}
        self.model = np.array([number[sites[index].model] for index in chosen], np.intp)
        self.model_size = np.bincount(self.model, self.size, len(self.models))
        self.total_size = max(float(self.size.sum()), 1)
        self.mean_price = float(self.price @ self.size) / self.total_size
        self.typical_speed = np.array([typical_speeds.get(model, 1.0) for model in self.models])
        self.capacity = self._count_capacity()
        self.large = len(chosen) > MOST_COLUMNS
        self.model_price = (np.bincount(self.model, self.price) / np.bincount(self.model)).round(9).tolist()
        self._speeds: dict[tuple[Request, tuple[tuple[str, float], ...]], GroupSpeeds] = {}

    def speeds(self, job: Job, view: View, learnt: dict[str, float]) -> GroupSpeeds:
        """`learnt` holds factors on the known speeds, by model."""
        if learnt:
            factors = np.array([learnt.get(model, 1.0) for model in self.models])
            return self._summarise(view.speeds(job)[self.sites] * factors[self.model])
        speeds = self._speeds.get((job.request, job.speeds))
        if speeds is None:
            if len(self._speeds) * (len(self.sites) + 100) > _CACHED_NUMBERS:
                self._speeds.clear()
            speeds = self._speeds[job.request, job.speeds] = self._summarise(view.speeds(job)[self.sites])
        return speeds

    def _summarise(self, speeds: Floats) -> GroupSpeeds:
        best = float(speeds.max(initial=0))
        speeds = np.maximum(speeds / (best or 1), 1 / UNUSABLE)
        relative = np.zeros(len(self.models))
        np.maximum.at(relative, self.model, speeds)
        return GroupSpeeds(best, 1 / (relative if self.large else speeds), relative)

    def count_arrival(self, now: float, job: Job, forecast: Forecast, speeds: GroupSpeeds) -> None:
        if len(self.models) <= 1:
            self.arrivals.add(now, job, forecast, speeds.best or 1, self.total_size)
        else:
            rate = self.arrivals.add(now, job, forecast, speeds.best or 1, self.capacity)
            self.typical_speed += rate * (np.maximum(speeds.relative, _LEAST_TYPICAL_SPEED) - self.typical_speed)
            self.capacity = self._count_capacity()

    def by_column(self, by_site: Floats) -> Floats:
        """The values of the group's sites or, in a large group, their mean for each model."""
        return np.bincount(self.model, by_site * self.size) / self.model_size if self.large else by_site

    def free_capacity(self, view: View) -> float:
        return float(view.free[self.sites] @ self.typical_speed[self.model])

    def slots(self) -> float:
        """The number of jobs that it can finish in one mean run time."""
        return self.capacity * self.arrivals.seconds / self.arrivals.work

    def _count_capacity(self) -> float:
        return float(self.model_size @ self.typical_speed) or 1.0
