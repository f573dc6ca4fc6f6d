"""The process behind `duetto serve`: it holds the home, starts Ray and the scheduler actor, and restarts either."""

import logging
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from msgspec import structs
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from duetto.actors import ray_start
from duetto.actors.scheduler.actor import SchedulerActor
from duetto.actors.scheduler.logs import relay
from duetto.actors.scheduler.settings import ServiceConfig
from duetto.platform.errors import DuettoError
from duetto.platform.home import Home

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.2
_SILENCE_SECONDS = 120  # after which a scheduler counts as frozen
_START_SECONDS = 900
_MOST_FAILED_STARTS = 10  # in a row


class _RayLostError(Exception):
    """One of the Ray processes that this service started has died."""


class _StopRequestedError(Exception):
    pass


class Service:
    """Run it from the main thread, while holding the home's lock."""

    def __init__(self, plan: ServiceConfig) -> None:
        self._plan = plan
        self._home = Home(plan.home)
        self._stop = False
        self._failed_starts = 0
        self._ray_is_alive: Callable[[], bool] = lambda: True
        self._ray_token_file = plan.settings.ray_token_file or ""

    def run(self) -> None:
        """Until a signal or `duetto down`. Running jobs are left to go on."""
        with suppress(_StopRequestedError):
            while not self._stop:
                try:
                    with self._ray():
                        log.info("Ray is up")
                        while not self._stop:
                            self._run_scheduler()
                except _RayLostError:
                    log.error("Ray died, and is started again")
        log.info("stopped")

    @contextmanager
    def _ray(self) -> Iterator[None]:
        settings = self._plan.settings
        token_file = Path(settings.ray_token_file) if settings.ray_token_file else None
        self._catch_signals()
        if settings.ray_address:
            node_address = None if settings.is_local else settings.node_address
            with ray_start.attached(settings.ray_address, token_file=token_file, node_address=node_address):
                self._catch_signals()  # Ray has put its own handler in place
                yield
            return
        token_file = token_file or self._home.root / "ray-token"
        self._ray_token_file = str(token_file)
        port = settings.ray_port if settings.ray_port is not None else 0 if settings.is_local else 6379
        with ray_start.head(token_file, node_address=settings.node_address, port=port) as head:
            self._catch_signals()
            self._ray_is_alive = head.is_alive
            yield

    def _run_scheduler(self) -> None:
        """One life of the actor."""
        if not self._ray_is_alive():
            raise _RayLostError
        # On another node it would open an empty store.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor: Any = ray.remote(SchedulerActor).options(num_cpus=0, scheduling_strategy=here).remote()
        self._failed_starts += 1
        try:
            started = self._get(actor.start.remote(self._plan, self._ray_token_file), _START_SECONDS)
            if isinstance(started, str):
                raise DuettoError(started)
            self._failed_starts = 0
            self._plan = structs.replace(self._plan, overrule_switches=False)
            self._home.publish(started._replace(pid=os.getpid()))
            log.info("ready", extra={"address": started.address, "http_address": started.http_address})
            self._watch(actor)
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            log.error("the scheduler actor died, and is started again", extra={"reason": str(error)})
            if self._failed_starts >= _MOST_FAILED_STARTS or isinstance(error, ray.exceptions.RayTaskError):
                raise DuettoError(f"the scheduler cannot start: {cause}") from error
        finally:
            if self._ray_is_alive():
                ray.kill(actor)

    def _watch(self, actor: Any) -> None:
        with suppress(_StopRequestedError):
            while not self._stop:
                news = self._get(actor.report.remote(), _SILENCE_SECONDS)
                relay(news.lines)
                if news.failed:
                    time.sleep(1)  # the same failure may well happen again
                    return
                self._stop |= news.stopping
        relay(ray.get(actor.close.remote(), timeout=10))

    def _get(self, reply: Any, patience: float) -> Any:
        # Counts looks, not seconds, so that a suspended machine is not taken for a frozen actor.
        for _ in range(round(patience / _LOOK_SECONDS)):
            if self._stop:
                raise _StopRequestedError
            if not self._ray_is_alive():
                raise _RayLostError
            with suppress(GetTimeoutError):
                return ray.get(reply, timeout=_LOOK_SECONDS)
        raise GetTimeoutError(f"it has not answered for {patience:g} s")

    def _catch_signals(self) -> None:
        def stop(*_: object) -> None:
            self._stop = True

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, stop)
