"""The central Ray actor. It holds the core, the store and both servers, on one event loop."""

import asyncio
import logging
import os
import sys
from contextlib import suppress
from typing import NamedTuple

import ray

from duetto.actors.ray_start import cluster_warnings
from duetto.actors.scheduler.logs import Collector, log_to
from duetto.actors.scheduler.settings import ServiceConfig
from duetto.platform.errors import DuettoError
from duetto.platform.home import Endpoint

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


class SchedulerReport(NamedTuple):
    lines: list[str]
    stopping: bool = False  # An administrator has asked the service to stop.
    failed: bool = False  # The core and the store disagree, and only a restart can mend that.


class SchedulerActor:
    def __init__(self) -> None:
        self._lines = Collector()
        self._failed = False
        log_to(self._lines)

    async def start(self, config: ServiceConfig, ray_token_file: str) -> Endpoint | str:
        """Start serving. Returns the addresses, or else a message that says why it cannot."""
        # Imported here, so that the service's own process, which only names this class, stays small.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        from duetto.actors.scheduler.runtime import Runtime
        from duetto.platform.api.generated import duetto_pb2 as pb

        sys.path += [entry for entry in config.import_path if entry not in sys.path]
        context = ray.get_runtime_context()
        self._runtime = Runtime(config, self._fail)
        try:
            return await self._runtime.start(
                pb.ServiceInfo(
                    ray_address=context.gcs_address, ray_token_file=ray_token_file, warnings=cluster_warnings()
                ),
            )
        except DuettoError as error:
            await self._runtime.close()
            return str(error)

    async def report(self) -> SchedulerReport:
        """Returns within a few seconds, which shows that the loop is alive."""
        stopping = self._runtime.queue.stopping
        for _ in range(10):
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), _POLL_SECONDS)
            if stopping.is_set() or self._lines.has_lines:
                break
        return SchedulerReport(self._lines.fetch(), stopping.is_set(), self._failed)

    async def close(self) -> list[str]:
        await self._runtime.close()
        return self._lines.fetch()

    def _fail(self, error: Exception) -> None:
        if not self._failed:
            log.error("the scheduler failed, and restarts from the store", exc_info=error)
        self._failed = True
        self._runtime.halt()
