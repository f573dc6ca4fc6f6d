"""The service's Ray driver: starts or joins Ray, runs the scheduler actor on it, and restarts the actor if it fails."""

import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from msgspec import structs
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from duetto.actors import ray_start
from duetto.actors.ray_folder import RayFolder
from duetto.actors.ray_node import RayNode
from duetto.actors.scheduler.actor import SchedulerActor
from duetto.actors.scheduler.logs import relay
from duetto.actors.scheduler.policy_watchdog import PolicyWatchdog
from duetto.actors.scheduler.settings import ServiceConfig
from duetto.platform.errors import DuettoError
from duetto.platform.home import Endpoint

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_SILENCE_SECONDS = 120  # a scheduler that has not answered for this long counts as frozen
_START_SECONDS = 900
_MOST_FAILED_STARTS = 10  # in a row


class SchedulerStartError(DuettoError):
    """Ray is running, but the scheduler cannot start on it."""


class _RayLostError(Exception):
    """One of the Ray processes that this driver started has died."""


class _PolicyHangError(Exception):
    pass


class _StopRequestedError(Exception):
    pass


class RayDriver:
    """Run it from the main thread. `announce` is given Ray's folder, and the endpoint each time that jobs can run."""

    def __init__(
        self, config: ServiceConfig, watchdog: PolicyWatchdog, announce: Callable[[RayFolder | Endpoint], None]
    ) -> None:
        self._config = config
        self._watchdog = watchdog
        self._announce = announce
        self._stop = False
        self._failed_starts = 0
        self._head: RayNode | None = None
        self._ray_token_file = config.settings.ray_token_file or ""

    def run(self) -> None:
        """Returns when Ray is lost, or when a signal or `duetto down` asks for a stop. Running jobs go on."""
        with suppress(_StopRequestedError, _RayLostError), self._ray():
            log.info("Ray is up")
            while not self._stop:
                self._run_scheduler()

    @property
    def stop_requested(self) -> bool:
        return self._stop

    @contextmanager
    def _ray(self) -> Iterator[None]:
        settings = self._config.settings
        token_file = Path(settings.ray_token_file) if settings.ray_token_file else None
        self._catch_signals()
        if settings.ray_address:
            node_address = None if settings.is_local else settings.node_address
            connection: Any = ray_start.attached(settings.ray_address, token_file=token_file, node_address=node_address)
        else:
            token_file = token_file or self._config.home / "ray-token"
            self._ray_token_file = str(token_file)
            port = settings.ray_port if settings.ray_port is not None else 0 if settings.is_local else 6379
            connection = ray_start.head(token_file, node_address=settings.node_address, port=port, task_events=True)
        with connection as self._head:
            self._catch_signals()  # Ray has put its own handler in place
            if self._head:
                self._announce(self._head.folder)
            yield

    def _run_scheduler(self) -> None:
        """Runs one scheduler actor, until it stops or fails."""
        # On another node it would open an empty store.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options: dict[str, Any] = {"num_cpus": 0, "scheduling_strategy": here, "enable_task_events": False}
        actor: Any = ray.remote(SchedulerActor).options(**options).remote()
        self._failed_starts += 1
        try:
            started = self._get(actor.start.remote(self._config, self._ray_token_file), _START_SECONDS)
            if isinstance(started, str):
                raise SchedulerStartError(started)
            self._failed_starts = 0
            self._config = structs.replace(self._config, overrule_switches=False)
            self._announce(started)
            self._relay_reports(actor)
        except _PolicyHangError as hang:
            log.error("the policy hangs, so the scheduler restarts without it", extra={"reason": str(hang)})
        except RayError as error:
            time.sleep(_POLL_SECONDS)  # the actor's end may be the first sign of Ray's
            if self._head and not self._head.is_in_cluster():
                raise _RayLostError from error
            log.error("the scheduler actor died, and is started again", extra={"reason": str(error)})
            if self._failed_starts >= _MOST_FAILED_STARTS or isinstance(error, RayTaskError):
                cause = str(error).strip().splitlines()[-1]
                raise SchedulerStartError(f"the scheduler cannot start: {cause}") from error
        finally:
            if not self._head or self._head.is_alive():
                ray.kill(actor)
            self._watchdog.scheduler_ended()

    def _relay_reports(self, actor: Any) -> None:
        with suppress(_StopRequestedError):
            while not self._stop:
                report = self._get(actor.report.remote(), _SILENCE_SECONDS)
                relay(report.lines)
                self._stop |= report.stopping
                if report.failed:
                    time.sleep(1)  # the same failure may well happen again
                    return
        relay(ray.get(actor.close.remote(), timeout=10))

    def _get(self, reply: Any, seconds: float) -> Any:
        # It counts polls and reads no clock, so that a suspended machine is not taken for a frozen actor.
        for _ in range(round(seconds / _POLL_SECONDS)):
            if self._stop:
                raise _StopRequestedError
            if self._head and not self._head.is_alive():
                raise _RayLostError
            with suppress(GetTimeoutError):
                return ray.get(reply, timeout=_POLL_SECONDS)
            if hang := self._watchdog.check(_POLL_SECONDS):
                raise _PolicyHangError(hang)
        raise GetTimeoutError(f"it has not answered for {seconds:g} s")

    def _catch_signals(self) -> None:
        def stop(*_: object) -> None:
            self._stop = True

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, stop)
