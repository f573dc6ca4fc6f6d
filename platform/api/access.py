"""Who is calling, and what they may do."""

import hashlib
import secrets
from collections.abc import Callable
from typing import NamedTuple

from duetto.platform.api.errors import ExhaustedError, PermissionDeniedError, UnauthenticatedError
from duetto.platform.errors import DuettoError
from duetto.platform.home import Home, write_private


class Caller(NamedTuple):
    user: str
    admin: bool = False
    job: int | None = None  # the job whose own token this is
    may_submit: bool = True

    def owns(self, user: str) -> bool:
        """Whether it may change that user's jobs, and read what is private in them."""
        return self.admin or user == self.user

    def require_owner(self, job_id: int, user: str) -> None:
        if not self.owns(user):
            raise PermissionDeniedError(f"job {job_id} belongs to {user}, not to {self.user}")

    def require_submitter(self) -> None:
        if not self.may_submit:
            raise PermissionDeniedError(f"{self.user} has no token any more, so their jobs cannot add work")

    def require_admin(self) -> None:
        if not self.admin:
            raise PermissionDeniedError(f"this needs an administrator's token, and {self.user}'s is not one")


def new_secret() -> str:
    return f"duetto_{secrets.token_hex(32)}"


def token_hash(secret: str) -> bytes:
    """Secrets are 256 random bits, so a fast, unsalted hash is as good as any."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def admin_secret(home: Home) -> str:
    """The administrator's token, made on first use. Deleting its file revokes it at the next start."""
    if not home.token.exists():
        write_private(home.token, new_secret().encode())
    secret = home.token.read_text().strip()
    if not secret:
        raise DuettoError(f"{home.token} is empty; delete it, and a new token will be made")
    return secret


class Authenticator:
    """Turns tokens into callers, and limits each user's rate of calls."""

    def __init__(self, callers: dict[bytes, Caller], calls_per_second: float, clock: Callable[[], float]) -> None:
        self.callers = callers  # by the hash of their token
        self.identify_job: Callable[[str], Caller | None] = lambda secret: None
        self._rate = calls_per_second
        self._clock = clock
        self._buckets: dict[str, tuple[float, float]] = {}  # each user's remaining calls, and when they were counted

    def identify(self, secret: str) -> Caller:
        if not secret:
            raise UnauthenticatedError("this service needs a token; run `duetto login`, or set DUETTO_TOKEN")
        caller = self.callers.get(token_hash(secret))
        if caller is None and (job := self.identify_job(secret)):
            # Otherwise a user whose tokens have all been revoked could stay for ever, with jobs that submit jobs.
            return job._replace(may_submit=any(other.user == job.user for other in self.callers.values()))
        if caller is None and secret.startswith("duetto_job_"):
            raise UnauthenticatedError("the token is that of a job which is no longer running")
        if caller is None:
            raise UnauthenticatedError("the token is unknown, or has been revoked")
        return caller

    def admit(self, secret: str) -> Caller:
        """Identify the caller and count the call. A user may save up two seconds' worth."""
        caller = self.identify(secret)
        now = self._clock()
        left, then = self._buckets.get(caller.user, (2 * self._rate, now))
        left = min(2 * self._rate, left + (now - then) * self._rate)
        if left < 1:
            raise ExhaustedError(f"{caller.user} is over the limit of {self._rate:,g} calls a second")
        self._buckets[caller.user] = (left - 1, now)
        return caller
