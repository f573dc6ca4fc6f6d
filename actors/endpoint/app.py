"""An endpoint's routes, and its limits on the requests that it accepts."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from duetto.actors.endpoint import protocol
from duetto.actors.endpoint.backend import EndpointBackend
from duetto.actors.endpoint.metrics import EndpointMetrics
from duetto.actors.endpoint.tokens import TokenChecker
from duetto.actors.http.calls import add_headers, whole_number
from duetto.actors.stages.dispatcher import UnknownQueueError
from duetto.actors.stages.errors import ItemError
from duetto.platform.api import errors
from duetto.platform.chains.devices import quoted
from duetto.platform.chains.signatures import Signature
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.units import format_size

log = logging.getLogger(__name__)

MAX_BYTES_IN_PROGRESS = 128 * 2**20  # This limit is for each model, so a flood of one cannot shut out another.
_TRANSFER_SECONDS = 60  # A client that takes longer to send its request, or to read the answer, loses its place.


class TooLargeError(InputError):
    pass


_STATUSES: dict[type[DuettoError], int] = {
    errors.UnauthenticatedError: 401,
    errors.NotFoundError: 404,
    UnknownQueueError: 404,
    TooLargeError: 413,
    errors.ExhaustedError: 429,
    InputError: 400,
    ItemError: 500,
    DuettoError: 503,
}
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class RequestLimits(NamedTuple):
    max_request: int = 16 * 2**20  # bytes
    max_waiting: int = 64  # requests of each model, including those that are running


class EndpointRoutes:
    def __init__(self, backend: EndpointBackend, tokens: TokenChecker, limits: RequestLimits) -> None:
        self._backend, self._tokens, self._limits = backend, tokens, limits
        self._metrics = EndpointMetrics()
        self._requests: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()

    def app(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app.on_response_prepare.append(add_headers)
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            app.router.add_post(f"{model}/infer", self._infer)
            app.router.add_get(model, self._model_metadata)
            app.router.add_get(f"{model}/ready", self._model_ready)
        app.router.add_get("/v2", self._server_metadata)
        app.router.add_get("/v2/health/{check:live|ready}", self._health)
        app.router.add_post("/v2/repository/index", self._index)
        app.router.add_get("/metrics", self._scrape)
        app.router.add_get("/plan", self._plan)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Every route but the two health checks needs a token, and every error is in the protocol's form."""
        try:
            if "check" not in request.match_info:
                scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
                await self._tokens.require(secret.strip() if scheme.lower() == "bearer" else "")
            return await handler(request)
        except DuettoError as error:
            status = _status_of(error)
            return web.json_response({"error": str(error)}, status=status, headers=_HEADERS_BY_STATUS.get(status))
        except web.HTTPException as error:
            return web.json_response({"error": f"this endpoint has no such route: {error.reason}"}, status=error.status)

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({request.match_info["check"]: True})

    async def _server_metadata(self, _: web.Request) -> web.Response:
        return web.json_response({"name": "duetto", "version": version("duetto"), "extensions": ["binary_tensor_data"]})

    async def _index(self, _: web.Request) -> web.Response:
        names = self._backend.signatures
        return web.json_response([{"name": name, "version": protocol.VERSION, "state": "READY"} for name in names])

    async def _model_metadata(self, request: web.Request) -> web.Response:
        return web.json_response(protocol.metadata(*self._model(request)))

    async def _model_ready(self, request: web.Request) -> web.Response:
        return web.json_response({"name": self._model(request)[0], "ready": True})

    async def _plan(self, _: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(self._backend.plan))

    async def _scrape(self, _: web.Request) -> web.Response:
        plan = await asyncio.to_thread(self._backend.plan)
        body = self._metrics.scrape({name: self._requests[name] for name in self._backend.signatures}, plan)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        start, (name, signature) = time.perf_counter(), self._model(request)
        try:
            with self._accepted(name, self._size_of(request)):
                response = await self._answer(request, name, signature)
                self._metrics.count(name, response.status, time.perf_counter() - start)
                await _send(request, response)
                return response
        except DuettoError as error:
            self._metrics.count(name, _status_of(error), time.perf_counter() - start)
            if isinstance(error, ItemError):
                log.warning("a request to %r failed: %s", name, error)
            raise

    async def _answer(self, request: web.Request, name: str, signature: Signature) -> web.Response:
        given = request.headers.get(protocol.HEADER_LENGTH)
        header_length = None if given is None else whole_number(given, protocol.HEADER_LENGTH)
        inference = protocol.read_request(await self._body_of(request), header_length, signature)
        outputs = await asyncio.wrap_future(self._backend.submit(name, inference.arrays))
        message = protocol.write_response(name, inference, outputs)
        if not message.tensors:
            return web.Response(body=message.header, content_type="application/json")
        return web.Response(body=message.joined(), headers={protocol.HEADER_LENGTH: str(len(message.header))})

    def _model(self, request: web.Request) -> tuple[str, Signature]:
        name, signatures = request.match_info["model"], self._backend.signatures
        if name not in signatures:
            raise errors.NotFoundError(f"there is no model {name[:200]!r}; the models are {quoted(signatures)}")
        if request.match_info.get("version", protocol.VERSION) != protocol.VERSION:
            raise errors.NotFoundError(f"{name!r} has only the version {protocol.VERSION}")
        return name, signatures[name]

    def _size_of(self, request: web.Request) -> int:
        """A body whose size is not known until it has been read counts as the largest allowed."""
        self._require_size(request.content_length or 0)
        is_known = request.content_length is not None and "Content-Encoding" not in request.headers
        return (request.content_length or 0) if is_known else self._limits.max_request

    def _require_size(self, size: int) -> None:
        if size > self._limits.max_request:
            raise TooLargeError(f"the request is larger than the limit of {format_size(self._limits.max_request)}")

    @contextmanager
    def _accepted(self, name: str, size: int) -> Iterator[None]:
        """A request is refused before its body is read, so refusals take neither time nor memory."""
        count = self._requests[name]
        if count >= self._limits.max_waiting or (count and self._bytes[name] + size > MAX_BYTES_IN_PROGRESS):
            raise errors.ExhaustedError(f"{name!r} is overloaded, with {count} requests in progress; try again")
        self._requests[name] += 1
        self._bytes[name] += size
        try:
            yield
        finally:
            self._requests[name] -= 1
            self._bytes[name] -= size

    async def _body_of(self, request: web.Request) -> bytearray:
        body = bytearray()
        try:
            async with asyncio.timeout(_TRANSFER_SECONDS):
                while chunk := await request.content.readany():
                    body += chunk
                    self._require_size(len(body))
        except TimeoutError:
            raise InputError(f"the request's body did not arrive within {_TRANSFER_SECONDS} s") from None
        except (web.RequestPayloadError, ConnectionError) as error:
            raise InputError("the request's body is incomplete, or is not encoded as its headers say") from error
        return body


async def _send(request: web.Request, response: web.Response) -> None:
    """The answer is sent while its request still counts, so that a client that does not read cannot pile them up."""
    try:
        async with asyncio.timeout(_TRANSFER_SECONDS):
            await response.prepare(request)
            await response.write_eof()
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()


def _status_of(error: DuettoError) -> int:
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
