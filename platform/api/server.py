"""The gRPC server. Methods are bound from the .proto's descriptors, so none can be served without the token check."""

import logging
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from duetto.platform.api import limits
from duetto.platform.api.access import Authenticator
from duetto.platform.api.errors import grpc_code
from duetto.platform.errors import DuettoError, InputError

log = logging.getLogger(__name__)

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Otherwise two servers would share a port silently.
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.keepalive_time_ms", 120_000),  # This ends the calls of clients that have vanished.
    ("grpc.http2.max_pings_without_data", 0),
]
_LONGEST_DETAILS = 2000  # gRPC drops a reply whose trailers are larger than 8 KiB.


class GrpcServer:
    """Serves each service's RPCs with the methods, named in snake case, of its object: `method(caller, request)`.

    Health and reflection need no token: they tell nothing that the published .proto does not.
    """

    def __init__(self, authenticator: Authenticator, services: Mapping[ServiceDescriptor, object]) -> None:
        self._authenticator = authenticator
        self._server = grpc.aio.server(options=_OPTIONS)
        self._health = health.aio.HealthServicer()
        self._names = [service.full_name for service in services]
        for service, calls in services.items():
            handlers = {method.name: self._bind(method, calls) for method in service.methods}
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)

    def bind(self, address: str, key_and_certificate: tuple[bytes, bytes] | None) -> int:
        """Returns the port. Raises `OSError` if it is taken."""
        try:
            if key_and_certificate:
                return self._server.add_secure_port(address, grpc.ssl_server_credentials([key_and_certificate]))
            return self._server.add_insecure_port(address)
        except RuntimeError as error:
            raise OSError(f"cannot listen on {address}") from error

    async def start(self) -> None:
        for name in self._names:
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace=0.2)

    def _bind(self, method: MethodDescriptor, calls: object) -> "grpc.RpcMethodHandler[bytes, bytes]":
        serve: Callable[..., Any] = getattr(calls, method_name(method.name))
        parse_one = GetMessageClass(method.input_type).FromString

        async def parse_each(requests: AsyncIterator[bytes], secret: str) -> AsyncIterator[Any]:
            async for request in requests:
                self._authenticator.identify(secret)
                yield parse_one(request)

        def call(request: Any, secret: str) -> Any:
            caller = self._authenticator.admit(secret)
            return serve(caller, parse_each(request, secret) if method.client_streaming else parse_one(request))

        # The token is checked again before each reply, so that revoking it also ends calls that wait or follow.
        async def unary(request: Any, context: Any) -> bytes:
            async with _reporting(context, method):
                secret = _secret(context)
                reply: bytes = (await call(request, secret)).SerializeToString()
                if method.name != "RevokeToken":
                    self._authenticator.identify(secret)
                return reply

        async def streaming(request: Any, context: Any) -> AsyncIterator[bytes]:
            async with _reporting(context, method):
                secret = _secret(context)
                replies = call(request, secret)
                async with aclosing(replies):
                    async for reply in replies:
                        self._authenticator.identify(secret)
                        yield reply.SerializeToString()

        if method.client_streaming:
            if method.server_streaming:
                return grpc.stream_stream_rpc_method_handler(streaming)
            return grpc.stream_unary_rpc_method_handler(unary)
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(streaming)
        return grpc.unary_unary_rpc_method_handler(unary)


def method_name(rpc: str) -> str:
    """Such as `list_jobs` for `ListJobs`."""
    return re.sub(r"(?<!^)(?=[A-Z])", "_", rpc).lower()


def _secret(context: Any) -> str:
    header = next((value for key, value in context.invocation_metadata() if key == "authorization"), "")
    scheme, _, secret = header.partition(" ")
    return str(secret).strip() if scheme.lower() == "bearer" else ""


@asynccontextmanager
async def _reporting(context: Any, method: MethodDescriptor) -> AsyncIterator[None]:
    try:
        try:
            yield
        except DecodeError as error:
            raise InputError(f"the request is not a valid {method.input_type.name}") from error
    except DuettoError as error:
        details = str(error).encode(errors="backslashreplace")[:_LONGEST_DETAILS].decode(errors="ignore")
        await context.abort(grpc.StatusCode[grpc_code(error)], details)
    except Exception:
        log.exception("a call failed", extra={"method": method.name})
        await context.abort(grpc.StatusCode.INTERNAL, "the service failed on this call; its log has the cause")
