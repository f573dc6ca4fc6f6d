"""The RPCs of uploads.proto, and the removal of uploads that no job needs."""

import asyncio
import logging
from collections.abc import AsyncIterator
from pathlib import Path

from duetto.actors.http.uploads import Uploads, uploads_of
from duetto.actors.scheduler.attempts import parse_spec
from duetto.actors.scheduler.scheduler import Scheduler
from duetto.platform.api.access import Caller
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.generated import uploads_pb2 as upb
from duetto.platform.errors import DuettoError, InputError

log = logging.getLogger(__name__)

UPLOADS = upb.DESCRIPTOR.services_by_name["Uploads"]
_SECONDS_BETWEEN_PRUNINGS = 600
_JOBS_AT_ONCE = 1000


class UploadCalls:
    def __init__(self, scheduler: Scheduler, uploads: Uploads) -> None:
        self._store = scheduler.store
        self._uploads = uploads
        scheduler.spec_checks.append(self._check)

    async def find_upload(self, caller: Caller, request: upb.UploadName) -> upb.UploadState:
        return upb.UploadState(is_stored=self._uploads.use(caller.user, request.name))

    async def upload(self, caller: Caller, parts: AsyncIterator[upb.UploadPart]) -> upb.UploadState:
        first = await anext(parts, upb.UploadPart())

        async def chunks() -> AsyncIterator[bytes]:
            part: upb.UploadPart | None = first
            received = 0
            while part is not None and (received := received + len(part.data)) <= first.size:
                yield part.data
                part = await anext(parts, None)
            if received != first.size:
                raise InputError(f"the upload is not of the {first.size:,} bytes that were announced")

        await self._uploads.add(caller.user, first.name, first.size, chunks())
        return upb.UploadState(is_stored=True)

    async def keep_pruning(self) -> None:
        while True:
            try:
                if stale := await asyncio.to_thread(self._uploads.stale):
                    self._uploads.remove(stale - await self._in_use())
            except (OSError, DuettoError):
                log.exception("old uploads were not removed")
            await asyncio.sleep(_SECONDS_BETWEEN_PRUNINGS)

    def _check(self, user: str, spec: pb.JobSpec) -> None:
        for name in uploads_of(spec):
            if not self._uploads.use(user, name):
                raise InputError(f"{user} has no upload named {name}; it was never sent, or is no longer kept")

    async def _in_use(self) -> set[Path]:
        """The snapshots of all stored jobs, which may be run again, and the other uploads of unfinished ones."""
        used: set[Path] = set()
        last = 0
        while rows := self._store.read(
            "SELECT id, user, state, CASE WHEN instr(spec, CAST('.zip' AS BLOB)) THEN spec END "
            "FROM jobs WHERE id > ? ORDER BY id LIMIT ?",
            (last, _JOBS_AT_ONCE),
        ):
            for _, user, state, serialised in rows:
                if serialised:
                    spec = parse_spec(serialised)
                    names = uploads_of(spec) if state <= pb.RUNNING else filter(None, [spec.snapshot])
                    used.update(self._uploads.folder(user) / name for name in names)
            last = rows[-1][0]
            await asyncio.sleep(0)
        return used
