"""The token with which a running job calls the service, as its owner."""

import hashlib
import hmac
import re
from collections.abc import Callable

from duetto.platform.api.access import Caller
from duetto.platform.core.jobs import Run

_TOKEN = re.compile(r"duetto_job_([0-9]{1,18})_[0-9a-f]{48}")


class JobTokens:
    """A token is a signature of one attempt. So none is stored, and it works until that attempt ends, through restarts.

    It has the administrator's role only for the jobs of `administrator`. Name one only if jobs run as the service's
    own account, and so could read the administrator's token anyway.
    """

    def __init__(self, secret: str, open_run: Callable[[int], Run | None], administrator: str | None = None) -> None:
        self._key = hmac.digest(secret.encode(), b"job tokens", "sha256")
        self._open_run = open_run
        self._administrator = administrator

    def identify(self, secret: str) -> Caller | None:
        match = _TOKEN.fullmatch(secret)
        run = self._open_run(int(match[1])) if match else None
        if run is None or not hmac.compare_digest(secret, self.token(run)):
            return None
        return Caller(run.job.user, admin=run.job.user == self._administrator, job=run.job.id)

    def token(self, run: Run) -> str:
        signed = f"{run.job.id} {run.attempt} {run.job.user}".encode()
        return f"duetto_job_{run.job.id}_{hashlib.blake2b(signed, key=self._key, digest_size=24).hexdigest()}"
