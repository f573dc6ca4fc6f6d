"""The process behind `duetto serve`. It holds the home, and keeps a Ray driver running in a child process.

Ray ends a driver's process without warning when its raylet dies, so this process never loads Ray itself.
"""

import ctypes
import logging
import logging.handlers
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any, NamedTuple

from msgspec import structs

from duetto.actors.ray_folder import RayFolder
from duetto.actors.scheduler.policy_watchdog import PolicyWatchdog
from duetto.actors.scheduler.settings import ServiceConfig
from duetto.platform.errors import DuettoError
from duetto.platform.home import Endpoint, Home

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_STOP_SECONDS = 30  # after which a driver that was told to stop is killed
_MOST_FAILED_STARTS = 10  # in a row
_PR_SET_PDEATHSIG = 1


class _DriverEnd(NamedTuple):
    stop_requested: bool = False
    error: str = ""
    is_final: bool = False  # another start of Ray would meet the same error


class Service:
    """Run it from the main thread, while holding the home's lock."""

    def __init__(self, config: ServiceConfig) -> None:
        self._watchdog = PolicyWatchdog(config.settings.decision_deadline)
        self._config = structs.replace(config, policy_call_file=self._watchdog.path)
        self._stop = False
        self._has_been_ready = False
        self._failed_starts = 0

    def run(self) -> None:
        """Returns after a signal or `duetto down`. Running jobs go on."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._request_stop)
        while not self._stop:
            self._failed_starts += 1
            end = self._run_driver()
            if self._stop or end.stop_requested:
                break
            if end.is_final or (end.error and not self._has_been_ready) or self._failed_starts >= _MOST_FAILED_STARTS:
                cause = end.error or f"Ray died {self._failed_starts} times in a row while it was starting"
                log.error("the service cannot go on", extra={"reason": cause})
                raise DuettoError(cause)
            log.error("Ray died, and is started again", extra={"reason": end.error} if end.error else None)
            time.sleep(self._failed_starts)
        log.info("stopped")

    def _request_stop(self, *_: object) -> None:
        self._stop = True

    def _run_driver(self) -> _DriverEnd:
        forking = multiprocessing.get_context("fork")
        ours, theirs = forking.Pipe(duplex=False)
        driver = forking.Process(target=_drive_ray, args=(self._config, self._watchdog, theirs, os.getpid()))
        driver.start()
        theirs.close()
        end, kill_at = _DriverEnd(), None
        ray_was_stopped: Callable[[], bool] | None = None
        with ours, ExitStack() as cleanup:
            try:
                while True:
                    if self._stop:  # sent again and again, because Ray ignores it at times while it starts
                        kill_at = kill_at or time.monotonic() + _STOP_SECONDS
                        driver.kill() if time.monotonic() > kill_at else driver.terminate()
                    match ours.recv() if ours.poll(_POLL_SECONDS) else None:
                        case logging.LogRecord() as record:
                            logging.getLogger(record.name).handle(record)
                        case RayFolder() as folder:
                            cleanup.callback(folder.remove)
                            ray_was_stopped = cleanup.enter_context(folder.watch_for_sigterm())
                        case Endpoint() as endpoint:
                            self._ready(endpoint)
                        case _DriverEnd() as end:
                            pass
            except EOFError:
                pass
            finally:
                driver.kill()
                driver.join()
            if ray_was_stopped and ray_was_stopped() and not (self._stop or end.stop_requested):
                log.info("Ray was told to stop, as by `ray stop` or `ray down`, so the service stops too")
                self._stop = True
        return end

    def _ready(self, endpoint: Endpoint) -> None:
        self._has_been_ready, self._failed_starts = True, 0
        self._config = structs.replace(self._config, overrule_switches=False)
        Home(self._config.home).publish(endpoint._replace(pid=os.getpid()))
        log.info("ready", extra={"address": endpoint.address, "http_address": endpoint.http_address})


def _drive_ray(config: ServiceConfig, watchdog: PolicyWatchdog, service: Connection, service_pid: int) -> None:
    """The child process. It dies with the service, and sends it everything that is to be logged."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != service_pid:
        return
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    pipe_as_queue: Any = SimpleNamespace(put_nowait=service.send)
    logging.getLogger("duetto").handlers = [logging.handlers.QueueHandler(pipe_as_queue)]

    from duetto.actors.scheduler.ray_driver import RayDriver, SchedulerStartError

    driver = RayDriver(config, watchdog, service.send)
    try:
        driver.run()
    except DuettoError as error:
        service.send(_DriverEnd(driver.stop_requested, str(error), isinstance(error, SchedulerStartError)))
    else:
        service.send(_DriverEnd(driver.stop_requested))
