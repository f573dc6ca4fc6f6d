"""`hydra/launcher=duetto`. Every Hydra program imports this module, so it loads nothing of Duetto until a launch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclass
class DuettoLauncherConfig:
    """The request of each run. Any other option of `Client.submit` can be added with `+hydra.launcher.NAME=VALUE`."""

    _target_: str = "hydra_plugins.duetto_launcher.DuettoLauncher"
    throttle: int | None = None  # the most runs at once
    name: str = "${hydra.job.name}"
    cpus: float | None = None
    mem: Any = None
    gpus: Any = None
    fpgas: int | None = None
    time: Any = None
    priority: int | None = None
    retries: int | None = None


class DuettoLauncher(Launcher):
    def __init__(self, throttle: int | None = None, **options: Any) -> None:
        self._throttle = throttle
        self._options = options

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._sweep = hydra_context, task_function, config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from duetto.hydra_launcher import SweepBatch, run_as_array

        batch = SweepBatch(*self._sweep, [list(overrides) for overrides in job_overrides], initial_job_idx)
        return run_as_array(batch, self._throttle, self._options)


ConfigStore.instance().store(group="hydra/launcher", name="duetto", node=DuettoLauncherConfig, provider="duetto")
