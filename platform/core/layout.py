"""The cluster as arrays with one entry for each site, so that a request is matched against all of them at once."""

from typing import get_args

import numpy as np
from numpy.typing import NDArray

from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.machines import Machine, Pool, Room
from duetto.platform.devices.models import is_mig_instance
from duetto.platform.topology import DeviceKind
from duetto.platform.units import MILLI

Mask = NDArray[np.bool_]


class RoomTable:
    """One `Room` for each machine, as arrays with an entry per site."""

    def __init__(self, size: int) -> None:
        self.largest, self.cpus, self.memory, self.fpgas, self.units = np.zeros((5, size), np.int64)

    def write(self, room: Room) -> None:
        for pool in room.pools:
            index = pool.index
            self.largest[index] = room.largest[pool.position]
            self.cpus[index] = room.cpus
            self.memory[index] = room.memory
            if "fpga" in room.devices or "cpu" in room.devices:
                self.fpgas[index] = room.whole("fpga")
                self.units[index] = room.whole("cpu")

    def holds(self, request: Request, need: int | NDArray[np.int64], among: Mask) -> Mask:
        """`Room.holds` for all sites at once."""
        mask: Mask = self.largest >= need
        mask &= among
        mask &= self.cpus >= request.millicpus
        if request.memory:
            mask &= self.memory >= request.memory
        if request.fpgas:
            mask &= self.fpgas >= request.fpgas
        if request.cpu_units:
            mask &= self.units >= request.cpu_units
        return mask


class SiteLayout:
    """The sites' fixed properties, as arrays. It is built again when a machine is added."""

    def __init__(self, pools: list[Pool], machines: dict[str, Machine]) -> None:
        self.pools = pools
        self.capacity = RoomTable(len(pools))
        for machine in machines.values():
            self.capacity.write(machine.capacity)
        self.known = np.array([machines[pool.machine.name] is pool.machine for pool in pools], np.bool_)
        self.longest_setup = max((max(each.reconfiguration, default=0.0) for each in machines.values()), default=0.0)
        self.machine = np.array([pool.machine.number for pool in pools], np.int64)
        self.speed = np.array([pool.site.speed for pool in pools], np.float64)
        self.device_memory = np.array([pool.memory for pool in pools], np.int64)
        per_cpu = np.array([pool.accelerators_per_cpu for pool in pools], np.float64)
        self.accelerators_per_cpu = per_cpu if per_cpu.any() else None
        self.kind = np.array([pool.kind if pool.numbers else "" for pool in pools], np.str_)
        self.models: dict[str, list[int]] = {}
        self.hosts: dict[str, list[int]] = {}
        self.labels: dict[tuple[str, str], list[int]] = {}
        for pool in pools:
            self.models.setdefault(pool.site.model, []).append(pool.index)
            self.hosts.setdefault(pool.machine.name, []).append(pool.index)
            for label in pool.site.node.labels.items():
                self.labels.setdefault(label, []).append(pool.index)
        self.of_model = {model: self.mask(sites) for model, sites in self.models.items()}
        self._of_kind: dict[str, Mask] = {
            kind: self.known & (self.kind == kind) for kind in ("", *get_args(DeviceKind))
        }
        self.is_gpu = self._of_kind["gpu"]
        self.is_mig = np.array([pool.kind == "gpu" and is_mig_instance(pool.site.model) for pool in pools], np.bool_)

    def mask(self, *site_lists: list[int]) -> Mask:
        mask = np.zeros(len(self.pools), np.bool_)
        for sites in site_lists:
            mask[sites] = True
        return mask

    def of_kind(self, request: Request) -> Mask:
        return self._of_kind[request.kind if request.kind != "cpu" or request.cpu_units else ""]

    def need(self, request: Request) -> int | NDArray[np.int64]:
        """`Pool.need` for all sites at once."""
        if request.gpu_memory and 0 < request.milligpus < MILLI:
            for_memory = -(-min(request.gpu_memory, 2**52) * MILLI // self.device_memory)
            return np.maximum(for_memory, request.milligpus)
        return request.amount

    def suited(self, request: Request) -> Mask:
        """Sites that could hold one node's worth of the request if they were empty."""
        mask = self.capacity.holds(request, self.need(request), self.of_kind(request))
        if request.milligpus and request.gpu_memory:
            mask &= self.device_memory >= request.gpu_memory
        if request.milligpus > MILLI:  # CUDA shows a process only one MIG instance
            mask &= ~self.is_mig
        if request.models:
            mask &= self.mask(*(self.models.get(model, []) for model in request.models))
        if request.hosts:
            mask &= self.mask(*(self.hosts.get(host, []) for host in request.hosts))
        if request.excluded_hosts:
            mask &= ~self.mask(*(self.hosts.get(host, []) for host in request.excluded_hosts))
        for label in request.labels:
            mask &= self.mask(self.labels.get(label, []))
        return mask

    def speeds(self, job: Job, among: Mask) -> NDArray[np.float64]:
        speeds = self.speed.copy()
        for model, speed in job.speeds:
            if model in self.of_model:
                speeds[self.of_model[model]] = speed
        speeds *= among
        return speeds

    def on_empty_machines(self, table: RoomTable) -> Mask:
        in_use = np.bincount(self.machine, table.largest != self.capacity.largest)
        empty: Mask = in_use[self.machine] == 0
        return empty

    def count_machines(self, among: Mask) -> int:
        return len(np.unique(self.machine[among]))
