"""Checking bearer tokens with the queue, which alone knows them, and remembering its answers for a few seconds."""

import asyncio
import time
from collections.abc import Callable

from duetto.platform.api.access import token_hash
from duetto.platform.api.errors import ExhaustedError, UnauthenticatedError
from duetto.platform.errors import DuettoError

_REFRESH_SECONDS = 5.0  # After this long, a token in use is checked again while its requests go on.
_TRUST_SECONDS = 10.0  # After this long, a request waits for the check, so a revoked token stops working by then.
_MAX_NEW_TOKENS = 8  # No more unknown tokens than this are being checked at any time.


class TokenChecker:
    """`ask_queue` returns if the queue accepts a token. While the queue is away, tokens that it accepted stay valid."""

    def __init__(self, ask_queue: Callable[[str], object], clock: Callable[[], float] = time.monotonic) -> None:
        self._ask_queue, self._clock = ask_queue, clock
        self._checked_at: dict[bytes, float] = {}
        self._checks: dict[bytes, asyncio.Task[DuettoError | None]] = {}

    async def require(self, secret: str) -> None:
        if not (secret and secret.isascii() and secret.isprintable() and len(secret) <= 1024):
            raise UnauthenticatedError(
                "this endpoint needs one of the queue's tokens, as `Authorization: Bearer TOKEN`"
            )
        key = token_hash(secret)
        age = self._clock() - self._checked_at[key] if key in self._checked_at else _TRUST_SECONDS
        if age >= _REFRESH_SECONDS and key not in self._checks:
            if key not in self._checked_at and len(self._checks) >= _MAX_NEW_TOKENS:
                raise ExhaustedError("too many tokens are being checked; try again")
            self._checks[key] = asyncio.create_task(self._check(key, secret))
        if age >= _TRUST_SECONDS and (refusal := await asyncio.shield(self._checks[key])):
            raise refusal

    async def _check(self, key: bytes, secret: str) -> DuettoError | None:
        try:
            await asyncio.to_thread(self._ask_queue, secret)
        except UnauthenticatedError as error:
            self._checked_at.pop(key, None)
            return error
        except DuettoError as error:
            if key not in self._checked_at:
                return error
        finally:
            del self._checks[key]
        self._checked_at[key] = self._clock()
        return None
