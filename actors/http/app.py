"""All the HTTP routes, behind one token check."""

import logging
import socket
import ssl

from aiohttp import web
from aiohttp.http import HttpProcessingError

from duetto.actors.http.calls import AUTHENTICATOR, add_headers, require_token
from duetto.actors.http.metrics import Metrics
from duetto.actors.http.page.routes import Page
from duetto.actors.http.page.workflows import WorkflowPages
from duetto.actors.http.ray_jobs import RayJobs
from duetto.actors.http.ray_state import RayState
from duetto.actors.http.uploads import Uploads
from duetto.actors.scheduler.queue import Queue
from duetto.actors.workflows.calls import WorkflowCalls
from duetto.platform.api.access import Authenticator
from duetto.platform.launch.messages import RunAs

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 1024**2  # uploads are streamed, and have their own limit


def build_app(
    queue: Queue, workflows: WorkflowCalls, authenticator: Authenticator, uploads: Uploads, run_as: RunAs = "service"
) -> web.Application:
    page = Page(queue)
    app = web.Application(middlewares=[require_token(sign_in=page.index)], client_max_size=MAX_REQUEST_BYTES)
    app[AUTHENTICATOR] = authenticator
    app.on_response_prepare.append(add_headers)
    for part in (RayJobs(queue, uploads, run_as), RayState(), Metrics(queue), page, WorkflowPages(workflows)):
        app.add_routes(part.routes())
    return app


async def serve(app: web.Application, listener: socket.socket, tls: ssl.SSLContext | None) -> web.AppRunner:
    log.addFilter(_is_server_error)
    runner = web.AppRunner(app, logger=log, access_log=None, handler_cancellation=True, shutdown_timeout=0.2)
    await runner.setup()
    await web.SockSite(runner, listener, ssl_context=tls).start()
    return runner


def _is_server_error(record: logging.LogRecord) -> bool:
    """aiohttp would log a malformed request with a quotation from it, which may hold a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | ConnectionError))
