"""A client's gRPC channel: it finds the service, sends the token, waits through restarts, and raises errors."""

import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its own log lines would repeat our errors.

import grpc
from google.protobuf.message import Message

from duetto.platform.api import limits
from duetto.platform.api.errors import (
    GRPC_CODES,
    ExhaustedError,
    UnavailableError,
    WaitTimeoutError,
)
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.home import Home

Reply = TypeVar("Reply", bound=Message)

QUEUE = "/duetto.v1.Queue/"
_CALL_SECONDS = 300.0
_ERRORS = {code: kind for kind, code in GRPC_CODES.items()}
_NO_CONNECTION = re.compile("failed to connect|resol|DNS", re.IGNORECASE)  # gRPC has one code for these.
_TLS_FAILURE = re.compile(
    "CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|hostname verification|peer name", re.IGNORECASE
)
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # Otherwise a new channel inherits a failed one's back-off.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Connection:
    """`patience` is how long a call waits for a service that has gone away to come back."""

    def __init__(self, address: str | None, token: str | None, home: Home, tls_ca: str | None, patience: float) -> None:
        self.home = home
        self.patience = patience
        self._address = address
        self._token = token
        self._tls_ca = tls_ca
        self._channel: grpc.Channel | None = None
        self._metadata: tuple[tuple[str, str], ...] = ()
        self._target = ""
        self._reached = False

    def call(
        self,
        method: str,
        request: Message,
        reply: type[Reply],
        *,
        timeout: float | None = _CALL_SECONDS,
        repeatable: bool = True,
    ) -> Reply:
        """`method` is a name in the Queue service, or a full path. Only a `repeatable` call is sent again."""
        payload = request.SerializeToString()
        if len(payload) > limits.MESSAGE_BYTES:
            raise ExhaustedError(f"the request is larger than the limit of {limits.MESSAGE_BYTES >> 20} MiB")
        deadline = None if timeout is None else time.monotonic() + timeout
        outage = Outage(self, deadline)
        while True:
            left = None if deadline is None else deadline - time.monotonic()
            try:
                send: Any = self._open().unary_unary(_path(method))
                data = send(payload, timeout=left, metadata=self._metadata)
            except (grpc.RpcError, UnavailableError) as error:
                failure = self._translate(error)
                if not repeatable:
                    raise failure from None
                outage.wait_or_raise(failure)
            else:
                self._reached = True
                return reply.FromString(data)

    def stream(self, method: str, request: Message, reply: type[Reply]) -> Iterator[Reply]:
        """Try the call once. A caller that wants to go on after a failure uses `Outage`."""
        send: Any = self._open().unary_stream(_path(method))
        return self._replies(send(request.SerializeToString(), metadata=self._metadata), reply)

    def exchange(
        self, method: str, requests: Iterator[Message], reply: type[Reply]
    ) -> tuple[Iterator[Reply], Callable[[], object]]:
        """Try a call with many requests once. Returns its replies, and a function that cancels it from any thread."""
        send: Any = self._open().stream_stream(_path(method))
        call = send((request.SerializeToString() for request in requests), metadata=self._metadata)
        return self._replies(call, reply), call.cancel

    def send_all(self, method: str, requests: Iterator[Message], reply: type[Reply]) -> Reply:
        """Try a call with many requests and one reply once."""
        send: Any = self._open().stream_unary(_path(method))
        try:
            return reply.FromString(send((one.SerializeToString() for one in requests), metadata=self._metadata))
        except grpc.RpcError as error:
            raise self._translate(error) from None

    def _replies(self, call: Any, reply: type[Reply]) -> Iterator[Reply]:
        try:
            yield from map(reply.FromString, call)
        except grpc.RpcError as error:
            raise self._translate(error) from None
        finally:
            call.cancel()

    def expects_return(self) -> bool:
        """Whether the service is likely to come back: it answered before, runs this job, or is starting here."""
        is_in_job = (self._token or "").startswith("duetto_job_")
        return self._reached or is_in_job or (self._address is None and self.home.holder() is not None)

    def reset(self) -> None:
        """The next call looks the address up again. Other threads' calls finish on the old channel."""
        self._channel = None

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    def _open(self) -> grpc.Channel:
        if channel := self._channel:
            return channel
        address, tls_ca = self._address, self._tls_ca
        local = self.home.endpoint()
        if local and address in (None, local.address):
            # Whatever has taken the port of a stopped service must not be sent its token.
            if self.home.holder() is None:
                local = None
            else:
                address, tls_ca = local.address, tls_ca or local.tls_ca
        if address is None:
            raise UnavailableError(f"no service is ready in {self.home.root}; start one with `duetto up`")
        token = self._token or (_read(self.home.token).decode() if local and address == local.address else "")
        if not (token.isascii() and token.strip().isprintable()):
            raise InputError("the token holds characters that no token has; copy it again")
        self._metadata = (("authorization", f"Bearer {token.strip()}"),)
        self._target = address
        if tls_ca or address.startswith("grpcs://"):
            credentials = grpc.ssl_channel_credentials(_read(Path(tls_ca)) if tls_ca else None)
            channel = grpc.secure_channel(address.removeprefix("grpcs://"), credentials, _OPTIONS)
        elif "://" in address.removeprefix("grpc://"):
            raise InputError(f"{address} is not a gRPC address; write HOST:PORT, or grpcs://HOST:PORT for TLS")
        else:
            channel = grpc.insecure_channel(address.removeprefix("grpc://"), _OPTIONS)
        self._channel = channel
        return channel

    def _translate(self, error: Any) -> DuettoError:
        if isinstance(error, DuettoError):
            return error
        code, details = error.code().name, error.details()
        if code == "DEADLINE_EXCEEDED":
            return WaitTimeoutError(f"the service at {self._target} did not reply in time")
        if code in ("UNAVAILABLE", "CANCELLED") or details.startswith("Stream removed"):
            cause = details.rpartition("last error: ")[2].rpartition(f"{self._target}: ")[2]
            if _TLS_FAILURE.search(cause):
                return DuettoError(f"no TLS connection to {self._target}; check DUETTO_TLS_CA and the name: {cause}")
            self._reached |= not _NO_CONNECTION.search(details)
            return UnavailableError(f"the service at {self._target} is not available: {cause}")
        return _ERRORS.get(code, DuettoError)(details)


class Outage:
    """Paces the tries of one call while the service is away."""

    def __init__(self, connection: Connection, deadline: float | None = None) -> None:
        self._connection = connection
        self._deadline = deadline
        self._began = self._last_try = -1e9

    def wait_or_raise(self, error: DuettoError) -> None:
        """Pause before another try, or raise `error` if it is no outage or has lasted too long."""
        if not isinstance(error, UnavailableError):
            raise error from None
        self._connection.reset()
        now = time.monotonic()
        # No try to connect takes this long, so the last one was served, and this is a new outage.
        if now - self._last_try > 25:
            self._began = now
        if not self._connection.expects_return() or now - self._began >= self._connection.patience:
            raise error from None
        if self._deadline is not None and now >= self._deadline:
            raise WaitTimeoutError(str(error)) from None
        time.sleep(min(0.5, 0.02 + (now - self._began) / 4))
        self._last_try = time.monotonic()


def _path(method: str) -> str:
    return method if method.startswith("/") else QUEUE + method


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
