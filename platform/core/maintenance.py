"""Maintenance windows: when each machine next closes, and whether it is closed now."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from duetto.platform.core.cluster import Cluster
from duetto.platform.core.machines import Machine
from duetto.platform.core.rules import Window


class PlannedWindow(NamedTuple):
    begins: float
    ends: float
    description: str
    hosts: frozenset[str]  # empty means all

    def covers(self, machine: Machine) -> bool:
        return not self.hosts or machine.name in self.hosts


class Maintenance:
    def __init__(self, cluster: Cluster, on_change: Callable[[], None]) -> None:
        self._cluster = cluster
        self._on_change = on_change
        self.windows: list[PlannedWindow] = []  # those that have not ended, the earliest first
        self.next_change = math.inf  # when to call `advance`

    def set_windows(self, windows: Mapping[str, Window], now: float) -> None:
        self.windows = []
        for name, window in windows.items():
            description = f"maintenance {name!r}" + (f" ({window.reason})" if window.reason else "")
            self.windows.append(PlannedWindow(window.begins, window.ends, description, window.hosts))
        self.windows.sort(key=lambda window: window.begins)
        self.advance(now)

    def advance(self, now: float) -> None:
        self.windows = [window for window in self.windows if window.ends > now]
        changes = (window.begins if window.begins > now else window.ends for window in self.windows)
        self.next_change = min(changes, default=math.inf)
        for machine in self._cluster.machines.values():
            self.apply_to(machine, now)
        if self._cluster.machines:
            self._cluster.layout_changed()
        self._on_change()

    def apply_to(self, machine: Machine, now: float) -> None:
        window = self.next_on(machine)
        machine.closes_at = window.begins if window else math.inf
        machine.maintenance = window.description if window and window.begins <= now else None

    def next_on(self, machine: Machine) -> PlannedWindow | None:
        return next((window for window in self.windows if window.covers(machine)), None)

    def last_begun_before(self, time: float) -> float | None:
        """When the last of the windows begins that a job would run into if it ran until this time."""
        return next((window.begins for window in reversed(self.windows) if window.begins < time), None)

    def first_gap(self, machine: Machine, start: float, seconds: float) -> float:
        """The first time from `start` on at which the machine has no maintenance for so long."""
        for window in self.windows:
            if window.covers(machine) and start < window.ends and start + seconds > window.begins:
                start = window.ends
        return start
