"""The simulated truth about how long each run takes, which no policy is shown."""

import math
from collections.abc import Sequence

from duetto.platform.core.jobs import Outcome, Run
from duetto.platform.core.policy import Site
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import Topology
from duetto.platform.units import MILLI


class World:
    def __init__(self, topology: Topology, sites: Sequence[Site]) -> None:
        hidden = {node.name: node.hidden_speed for node in topology.machines}
        self._sites = sites
        self.hidden_speeds = [hidden[site.node.name] for site in sites]

    def speed(self, traced: TraceJob, site: int) -> float:
        """The job's true speed there."""
        model, speed = self._sites[site].model, self._sites[site].speed
        for each, value in traced.job.speeds + traced.speeds:
            if each == model:
                speed = value
        return speed * self.hidden_speeds[site]

    def run_speed(self, traced: TraceJob, run: Run) -> float:
        """A gang goes at the speed of its slowest member."""
        sites = run.sites
        return self.speed(traced, sites[0]) if len(sites) == 1 else min(self.speed(traced, site) for site in sites)

    @staticmethod
    def work_begins(traced: TraceJob, run: Run) -> float:
        return run.started + run.setup + traced.startup + run.restart

    def play(self, traced: TraceJob, run: Run, work_done: float = 0.0) -> tuple[float, Outcome]:
        """The run's length and how it ends, if nothing stops it. Earlier runs have done `work_done`."""
        speed = self.run_speed(traced, run)
        if speed <= 0:
            return run.setup + traced.startup, Outcome.FAILED
        seconds, limit = traced.startup + run.restart + max(traced.runtime - work_done, 0.0) / speed, run.limit
        # The limit counts from when the bitstream is loaded, and rounding in the division must not time a job out.
        if limit is not None and seconds > limit:
            return run.setup + limit, Outcome.SUCCEEDED if math.isclose(seconds, limit) else Outcome.TIMED_OUT
        return run.setup + seconds, Outcome.SUCCEEDED


def hourly_price(run: Run, sites: Sequence[Site]) -> float:
    """The price of the run's devices and CPUs."""
    request, price = run.job.request, 0.0
    for index, share in zip(run.sites, run.shares, strict=True):
        site = sites[index]
        price += site.node.cpu_price * request.millicpus / MILLI
        if share.gpus or share.fpgas or share.cpu_units or share.npus:
            price += site.price * request.amount / MILLI
        if share.fpgas or share.cpu_units:
            for kind, numbers in (("fpga", share.fpgas), ("cpu", share.cpu_units)):
                if numbers and kind != site.kind:
                    groups = (group for group in site.node.devices if group.kind == kind)
                    prices = [group.price for group in groups for _ in range(group.count)]
                    price += sum(prices[number] for number in numbers)
    return price
