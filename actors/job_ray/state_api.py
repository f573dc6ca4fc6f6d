"""Serves Ray's state API for a job's cluster, which has no dashboard. aiohttp is loaded at the first connection."""

import asyncio
import select
import socket
import threading

from duetto.actors.ray_node import RayNode


def serve_state_api(head: RayNode) -> str:
    """Returns its URL."""
    listener = socket.create_server((head.address.rpartition(":")[0], 0))
    threading.Thread(target=lambda: asyncio.run(_serve(listener, head)), daemon=True).start()
    return "http://{}:{}".format(*listener.getsockname())


async def _serve(listener: socket.socket, head: RayNode) -> None:
    select.select([listener], [], [])
    from aiohttp import web
    from aiohttp.typedefs import Handler

    from duetto.actors.http.calls import refusal
    from duetto.actors.http.ray_state import RayState
    from duetto.platform.errors import DuettoError

    @web.middleware
    async def explain_refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except DuettoError as error:
            return refusal(error)

    app = web.Application(middlewares=[explain_refusals])
    app.add_routes(RayState(head.gcs).routes())
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    await asyncio.Event().wait()
