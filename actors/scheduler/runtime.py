"""Puts the parts of a service together inside the scheduler actor, and takes them apart."""

import asyncio
import gc
import getpass
import inspect
import json
import logging
import os
import time
import uuid
import zlib
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from importlib.metadata import version
from pathlib import Path

from duetto.actors.http.server import HttpServer
from duetto.actors.http.uploads import Uploads
from duetto.actors.job_ray.in_service import cancel_orphaned_nodes, check_ray_cluster
from duetto.actors.notifications.notifier import Notifier
from duetto.actors.scheduler.exec_calls import PROCESSES, ExecCalls
from duetto.actors.scheduler.loop import SchedulerLoop, steady_clock
from duetto.actors.scheduler.policies import PolicyChoice, PolicySwitch
from duetto.actors.scheduler.queue import Queue
from duetto.actors.scheduler.scheduler import Scheduler
from duetto.actors.scheduler.settings import ServiceConfig, variables_for_jobs
from duetto.actors.scheduler.upload_calls import UPLOADS, UploadCalls
from duetto.actors.worker.manager import WorkerManager
from duetto.actors.workflows.calls import WORKFLOWS, WorkflowCalls
from duetto.platform.api.access import Authenticator, Caller, admin_secret, token_hash
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.server import GrpcServer
from duetto.platform.core.core import Core
from duetto.platform.errors import DuettoError
from duetto.platform.formats.documents import as_plain_data
from duetto.platform.home import Endpoint, Home, HomeInUseError
from duetto.platform.store.store import Store

log = logging.getLogger(__name__)

DEFAULT_PORT, DEFAULT_HTTP_PORT = 7470, 7471
_MAINTENANCE_SECONDS = 5.0
_SAVE_EVERY = 6  # rounds of maintenance
_DELETED_AT_ONCE = 1000


class Runtime:
    queue: Queue

    def __init__(self, config: ServiceConfig, fail: Callable[[Exception], None]) -> None:
        self._config = config
        self._settings = config.settings
        self._home = Home(config.home)
        self._loop = SchedulerLoop(fail)
        self._parts = AsyncExitStack()
        self._saved_at: object = None

    async def start(self, fixed_info: pb.ServiceInfo) -> Endpoint:
        """Returns once jobs can run."""
        config, settings, home = self._config, self._settings, self._home
        await self._lock_store()
        store = Store(home.store)
        self._parts.callback(store.close)
        cluster = store.setting("cluster") or uuid.uuid4().hex
        shape = zlib.crc32(json.dumps(as_plain_data(config.topology)).encode())
        same_topology = store.setting("topology") == shape
        wanted = {"cluster": cluster, "topology": shape}
        if config.overrule_switches:
            wanted["policy_switches"] = []
        for name, value in wanted.items():
            if store.setting(name) != value:  # A restart must need no room on the disk.
                store.save(name, value)
        store.commit()

        configured = PolicyChoice(config.policy_name, config.policy)
        self._policies = PolicySwitch(
            store, home.policies, configured, settings.decision_deadline, config.config_dir, config.policy_call_file
        )
        job_environment: dict[str, str] = {}
        self._workers = WorkerManager(home.root, cluster, config.topology, settings.node, self._loop, job_environment)
        scheduler = Scheduler(store, Core(self._policies.policy, settings.rules), self._workers, steady_clock())
        self._loop.attach(scheduler)

        callers = {token.hash: Caller(token.user, bool(token.admin)) for token in store.tokens()}
        callers[token_hash(admin_secret(home))] = Caller(_unix_user(), admin=True)
        authenticator = Authenticator(callers, settings.calls_per_second, time.monotonic)
        self.queue = Queue(self._loop, self._workers, authenticator, self._policies)
        self.queue.give_jobs_tokens(admin_secret(home), _unix_user() if settings.run_as == "service" else None)
        self._parts.push_async_callback(Notifier(settings.notifications, scheduler).close)
        scheduler.spec_checks.append(check_ray_cluster)
        scheduler.recover(same_topology=same_topology)
        self._workflows = WorkflowCalls(self._loop, self._workers, config.topology)
        gc.freeze()  # A full collection would otherwise walk every module, and every job restored.

        commands = ExecCalls(scheduler, self._workers)
        uploads = Uploads(home.root / "uploads")
        upload_calls = UploadCalls(scheduler, uploads)
        services = {
            pb.DESCRIPTOR.services_by_name["Queue"]: self.queue,
            WORKFLOWS: self._workflows,
            PROCESSES: commands,
            UPLOADS: upload_calls,
        }
        server = GrpcServer(authenticator, services)
        http = HttpServer(self.queue, authenticator, uploads, self._workflows, settings.run_as)
        endpoint = await self._bind(server, http)
        job_environment["RAY_API_SERVER_ADDRESS"] = endpoint.http_address
        job_environment.update(variables_for_jobs(endpoint))
        self._parts.callback(self._save)
        self._parts.push_async_callback(self._workers.close)
        await self._workers.start()
        self._parts.push_async_callback(http.close)

        fixed_info.address, fixed_info.http_address, fixed_info.tls_ca, _ = endpoint
        fixed_info.version, fixed_info.started = version("duetto"), scheduler.clock()
        fixed_info.token_file, fixed_info.scheduler_pid = str(home.token), os.getpid()
        fixed_info.links = json.dumps(as_plain_data(config.topology.links if config.topology else ()))
        fixed_info.run_as = settings.run_as
        fixed_info.clients = json.dumps(settings.clients)
        self.queue.fixed_info = fixed_info
        await server.start()
        self._parts.push_async_callback(server.stop)
        self._parts.callback(commands.stop)
        self._parts.callback(asyncio.create_task(self._maintain()).cancel)
        self._parts.callback(asyncio.create_task(cancel_orphaned_nodes(self.queue)).cancel)
        self._parts.callback(asyncio.create_task(upload_calls.keep_pruning()).cancel)
        self._parts.callback(self._workflows.close)
        await self._workflows.start()
        self._loop.wake()
        return endpoint

    async def close(self) -> None:
        await self._parts.aclose()

    def halt(self) -> None:
        """After a failure, what is in memory cannot be trusted, so nothing more may be written or acted on."""
        self._loop.scheduler.store.close()

    async def _lock_store(self) -> None:
        """The actor of a service that was killed may outlive it by a moment."""
        for _ in range(300):
            with suppress(HomeInUseError):
                self._parts.enter_context(self._home.lock("store"))
                return
            await asyncio.sleep(0.1)
        raise HomeInUseError(f"process {self._home.holder('store')} still has the store in {self._home.root} open")

    async def _bind(self, server: GrpcServer, http: HttpServer) -> Endpoint:
        settings, last = self._settings, self._home.endpoint() or Endpoint("")
        tls = settings.tls_context()
        pair = (Path(str(settings.tls_key)).read_bytes(), Path(str(settings.tls_cert)).read_bytes()) if tls else None
        port = await self._first_free(
            lambda port: server.bind(f"{settings.listen}:{port}", pair), settings.port, last.address, DEFAULT_PORT
        )
        http_port = await self._first_free(
            lambda port: http.start(settings.listen, port, tls),
            settings.http_port,
            last.http_address,
            DEFAULT_HTTP_PORT,
        )
        return Endpoint(
            address=f"{settings.host}:{port}",
            http_address=f"{'https' if tls else 'http'}://{settings.host}:{http_port}",
            tls_ca=settings.tls_ca or settings.tls_cert or "",
        )

    async def _first_free(
        self, bind: Callable[[int], int | Awaitable[int]], wanted: int | None, last_address: str, default: int
    ) -> int:
        """Unless a port is given, the one from last time comes first, so that clients find the service again."""
        last = [int(last_address.rpartition(":")[2])] if last_address else []
        for port in [wanted] if wanted else [*last, *([default] if wanted is None else []), 0]:
            with suppress(OSError, DuettoError):
                bound = bind(port)
                return await bound if inspect.isawaitable(bound) else bound
        raise DuettoError(f"cannot listen on {self._settings.listen}:{wanted or 0}: the port is taken")

    async def _maintain(self) -> None:
        rounds = 0
        while True:
            await asyncio.sleep(min(_MAINTENANCE_SECONDS, max(self._settings.keep_for, 0.2)))
            rounds += 1
            try:
                if rounds % _SAVE_EVERY == 0:
                    self._save()
                await self._expire()
            except DuettoError as error:
                log.warning("retention is put off", extra={"reason": str(error)})

    def _save(self) -> None:
        """Save what has been learnt. A crash loses the last half minute of it, and no more."""
        scheduler = self._loop.scheduler
        activity = scheduler.totals["rounds"] + scheduler.reports_taken
        if self._saved_at != activity and not scheduler.blocked:
            self._saved_at = activity
            self._policies.save_memory()
            scheduler.save_learnt()
            with suppress(DuettoError):
                scheduler.store.commit()

    async def _expire(self) -> None:
        scheduler, settings = self._loop.scheduler, self._settings
        self._workflows.records.expire(scheduler.clock() - settings.keep_for)
        while scheduler.writer.expire(scheduler.clock() - settings.keep_for, settings.keep_jobs, _DELETED_AT_ONCE):
            await asyncio.sleep(0.01)
        for node in list(scheduler.away):
            if jobs := scheduler.queries.stale_logs(node, _DELETED_AT_ONCE):
                await self._workers.log_copies.delete(jobs)
        for node in scheduler.nodes.keys() - scheduler.away.keys():
            while jobs := scheduler.queries.stale_logs(node, _DELETED_AT_ONCE):
                await self._workers.delete_logs(node, jobs)
                scheduler.writer.logs_removed(node, jobs)


def _unix_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid-{os.getuid()}"
