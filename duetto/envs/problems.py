"""The cluster and the jobs of an environment's episodes."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import gymnasium

from duetto.config import compose
from duetto.platform.formats.components import build
from duetto.platform.formats.topologies import load_topology
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.workloads.sessions import Workload

ObservationT = TypeVar("ObservationT")
ActionT = TypeVar("ActionT")

NO_JOBS = "the workload has no job that takes time and fits the topology"


class WorkloadEnv(gymnasium.Env[ObservationT, ActionT]):
    """An episode is one seeded trace, which is played to its last job.

    `workload` is a name or a YAML file, which `overrides` such as `workload.jobs=300` change, or any object with
    `generate(topology, seed)`.
    """

    def __init__(self, topology: str | Path, workload: str | Path | Workload, overrides: Sequence[str]) -> None:
        self.topology = load_topology(topology)
        if isinstance(workload, str | Path):
            self.workload: Workload = build(compose("simulate", overrides, workload=workload)["workload"], "workload")
        else:
            self.workload = workload

    def _draw_jobs(self, seed: int | None) -> list[TraceJob]:
        """With a seed, the jobs are those of `duetto simulate seed=N`. The seed also decides the later episodes."""
        super().reset(seed=seed)
        return self.workload.generate(self.topology, int(self.np_random.integers(2**31)) if seed is None else seed)
