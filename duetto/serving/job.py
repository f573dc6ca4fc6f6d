"""The job that serves an endpoint: `python -m duetto.serving.job DESCRIPTION`."""

import asyncio
import gc
import json
import logging
import os
import pkgutil
import signal
import socket
import ssl
import sys
import time
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from duetto.actors.endpoint import protocol
from duetto.actors.endpoint.app import EndpointRoutes, RequestLimits
from duetto.actors.endpoint.backend import EndpointBackend
from duetto.actors.endpoint.tokens import TokenChecker
from duetto.actors.stages.stage import keep_freed_memory
from duetto.client import Client
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.home import Home
from duetto.serving.launch import DRAIN_SECONDS, REPORT_PREFIX, EndpointJob, EndpointSettings

log = logging.getLogger("duetto.serving")

_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # The job reaches itself at the second of each pair.
_READ_BUFFER = 2**20  # A smaller one would pause the connection several times for each image.


def main(job: EndpointJob) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("duetto").setLevel(logging.INFO)
    logging.captureWarnings(True)
    # aiohttp would log a malformed request with a quotation from it, which may hold a token.
    log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Exiting cancels the waiting leases.
    keep_freed_memory()
    try:
        tls, open_backend = _tls_context(job.settings), pkgutil.resolve_name(job.factory)
        # Connections that arrive while the models load wait in the listener's backlog.
        with _listen(job.settings) as listener, Client() as client, open_backend(client, **job.arguments) as backend:
            for name, signature in backend.signatures.items():
                protocol.require_servable(name, signature)
            asyncio.run(_serve(backend, listener, tls, job.settings))
    except DuettoError as error:
        _report({"error": str(error), "is_input": isinstance(error, InputError)})
        sys.exit(1)


async def _serve(
    backend: EndpointBackend, listener: socket.socket, tls: ssl.SSLContext | None, settings: EndpointSettings
) -> None:
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    endpoint = EndpointRoutes(
        backend, TokenChecker(_ask_queue), RequestLimits(settings.max_request, settings.max_waiting)
    )
    runner = web.AppRunner(
        endpoint.app(), logger=log, access_log=None, shutdown_timeout=DRAIN_SECONDS, read_bufsize=_READ_BUFFER
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, ssl_context=tls, backlog=socket.SOMAXCONN).start()
        own_url = _url(settings, _ANY_ADDRESS.get(settings.host, settings.host))
        async with aiohttp.ClientSession(own_url, headers={"Authorization": f"Bearer {_own_token()}"}) as session:
            models = [await _try_example(session, backend, name) for name in backend.signatures]
        host = socket.gethostname() if settings.host in _ANY_ADDRESS else settings.host
        _report({"url": _url(settings, host), "machine": socket.gethostname(), "models": models})
        gc.freeze()  # Otherwise a full collection would hold up every request while it walks the imported libraries.
        await stopping.wait()
        log.info("stopping, once the accepted requests have been answered")
    finally:
        await runner.cleanup()


async def _try_example(session: aiohttp.ClientSession, backend: EndpointBackend, name: str) -> dict[str, Any]:
    """Send the model's example as a client would. The second request is timed, as the first checks the token."""
    message = protocol.write_request(backend.example(name))
    path, headers = f"/v2/models/{quote(name, safe='')}/infer", {protocol.HEADER_LENGTH: str(len(message.header))}
    for _ in range(2):
        start = time.perf_counter()
        # The certificate need not name the loopback address.
        async with session.post(path, data=memoryview(message.joined()), headers=headers, ssl=False) as response:
            body = await response.read()
    seconds = time.perf_counter() - start
    answer = json.loads(body[: int(response.headers.get(protocol.HEADER_LENGTH, len(body)))])
    if not response.ok:
        raise InputError(f"{name!r} did not answer its example: {answer['error']}")
    inputs, outputs = (
        {tensor["name"]: tensor["shape"] for tensor in tensors}
        for tensors in (json.loads(message.header)["inputs"], answer["outputs"])
    )
    return {"name": name, "inputs": inputs, "outputs": outputs, "seconds": seconds}


def _ask_queue(secret: str) -> None:
    with Client(token=secret, patience=0) as client:
        client.info()


def _own_token() -> str:
    return os.environ.get("DUETTO_TOKEN") or Home().token.read_text().strip()


def _listen(settings: EndpointSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise InputError(f"the endpoint cannot listen on {settings.host}:{settings.port}: {error.strerror}") from error


def _tls_context(settings: EndpointSettings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise InputError(f"{settings.tls_cert} and its key cannot be used for TLS: {error.strerror}") from error
    return context


def _url(settings: EndpointSettings, host: str) -> str:
    return f"{'https' if settings.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{settings.port}"


def _report(document: dict[str, Any]) -> None:
    print(REPORT_PREFIX + json.dumps(document), flush=True)


if __name__ == "__main__":
    main(msgspec.json.decode(sys.argv[1], type=EndpointJob))
