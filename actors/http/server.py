"""The HTTP listener. It loads aiohttp at the first connection, which saves memory in a service that gets none."""

import asyncio
import importlib
import logging
import socket
import ssl
from typing import TYPE_CHECKING

from duetto.actors.http.uploads import Uploads
from duetto.actors.scheduler.queue import Queue
from duetto.actors.workflows.calls import WorkflowCalls
from duetto.platform.api.access import Authenticator
from duetto.platform.launch.messages import RunAs

if TYPE_CHECKING:
    from aiohttp import web

log = logging.getLogger(__name__)


class HttpServer:
    def __init__(
        self, queue: Queue, authenticator: Authenticator, uploads: Uploads, workflows: WorkflowCalls, run_as: RunAs
    ) -> None:
        self._run_as = run_as
        self._queue = queue
        self._workflows = workflows
        self._authenticator = authenticator
        self._uploads = uploads
        self._tasks: list[asyncio.Task[None]] = []
        self._listener: socket.socket | None = None
        self._runner: web.AppRunner | None = None

    async def start(self, host: str, port: int, tls: ssl.SSLContext | None) -> int:
        """Returns the port that it listens on. Raises `OSError` if that is taken."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host.strip("[]"), port), family=family)
        self._tasks = [asyncio.create_task(self._serve(self._listener, tls))]
        return int(self._listener.getsockname()[1])

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._runner:
            await self._runner.cleanup()
        if self._listener:
            self._listener.close()

    async def _serve(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        loop, connecting = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(listener, connecting.set)
        try:
            await connecting.wait()
        finally:
            loop.remove_reader(listener)
        try:
            await asyncio.to_thread(importlib.import_module, "duetto.actors.http.app")  # jobs go on starting meanwhile
            from duetto.actors.http.app import build_app, serve

            app = build_app(self._queue, self._workflows, self._authenticator, self._uploads, self._run_as)
            self._runner = await serve(app, listener, tls)
        except Exception:
            log.exception("the HTTP server did not start")
            listener.close()  # so that clients are refused, and not left waiting
