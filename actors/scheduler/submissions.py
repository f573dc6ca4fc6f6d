"""Checks a submission and makes it durable. Only then does it become events for the core."""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from msgspec import structs

from duetto.actors.scheduler.dependencies import check_dependencies_exist, dependencies_of
from duetto.platform.api import limits, specs
from duetto.platform.api.core_jobs import core_job
from duetto.platform.api.errors import ExhaustedError, NotFoundError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.core.core import Core
from duetto.platform.core.events import Submitted
from duetto.platform.core.jobs import Job, JobState
from duetto.platform.errors import InputError
from duetto.platform.store.damage import digest_of
from duetto.platform.store.queries import Queries
from duetto.platform.store.store import Store
from duetto.platform.store.writer import JobWriter, NewJob, NewSubmission
from duetto.platform.topology import Node
from duetto.platform.units import format_size

_RESERVE = 64 * 1024**2  # This much, or 2% of a small disk, is kept for recording how accepted jobs end.


class Accepted(NamedTuple):
    ids: list[int]
    environment_digest: bytes
    events: list[Submitted]  # A repeated submission has none.


class _Checked(NamedTuple):
    job: Job
    settled: dict[int, JobState] | None
    serialised: bytes
    name: bytes
    indices: Sequence[int]


class SubmissionHandler:
    def __init__(
        self, store: Store, writer: JobWriter, queries: Queries, core: Core, nodes: Mapping[str, Node]
    ) -> None:
        self.checks: list[Callable[[str, pb.JobSpec], None]] = []
        self._nodes = nodes
        self._store = store
        self._writer = writer
        self._queries = queries
        self._core = core

    def accept(
        self, user: str, jobs: Sequence[pb.JobSpec], context: pb.Context, key: str, now: float, submitted_by: int | None
    ) -> Accepted:
        """Accept all of the jobs, or none. The store must be up to date with the core."""
        if not 0 < len(jobs) <= limits.BATCH:
            raise InputError(f"one call takes from 1 to {limits.BATCH:,} jobs, not {len(jobs):,}")
        specs.check_names("the idempotency key", [key])
        serialised = [spec.SerializeToString(deterministic=True) for spec in jobs]
        fingerprint = digest_of(serialised)
        if key and (earlier := self._queries.submission(user, key)):
            return self._repeat(key, earlier, fingerprint, jobs)
        self._check_room()
        digest = self._environment_digest(user, context)
        inherited = self._queries.variables(digest) if context.environment_digest else list(context.environment)

        checked: dict[bytes, _Checked] = {}  # Most large batches hold few different jobs.
        new, events, job_id = [], [], self._writer.next_id
        for position, (spec, content) in enumerate(zip(jobs, serialised, strict=True)):
            if content not in checked:
                try:
                    checked[content] = self._check(content, context.directory, inherited, user, now)
                except InputError as error:
                    raise InputError(f"job {position + 1} of the batch: {error}" if jobs[1:2] else error) from None
            job, settled, stored, name, indices = checked[content]
            new.append(NewJob(job_id, spec, stored, name, indices))
            events.append(Submitted(now, structs.replace(job, id=job_id), settled))
            job_id += 1 + len(indices)
            if job_id - self._writer.next_id > limits.ARRAY_TASKS + limits.BATCH:
                raise InputError(f"the arrays in one call have more than the limit of {limits.ARRAY_TASKS:,} tasks")
        umask = context.umask & 0o777 if context.HasField("umask") else 0o022
        self._writer.add(
            NewSubmission(user, now, new, digest, context.environment, umask, key, fingerprint, submitted_by)
        )
        return Accepted([job.id for job in new], digest, events)

    def _repeat(self, key: str, earlier: tuple[int, bytes], fingerprint: bytes, jobs: Sequence[pb.JobSpec]) -> Accepted:
        first, earlier_fingerprint = earlier
        if fingerprint != earlier_fingerprint:
            raise InputError(f"the idempotency key {key!r} was used for job {first}, which is a different one")
        sizes = [1 + len(specs.array_indices(spec.array)) for spec in jobs]
        return Accepted(list(accumulate(sizes[:-1], initial=first)), self._queries.job(first).environment, [])

    def complete(self, spec: pb.JobSpec, user: str, inherited: Sequence[bytes], now: float, with_limit: bool) -> None:
        """Check a spec, and fill in what depends on the cluster and the time, such as the default limit."""
        specs.check_spec(spec)
        specs.check_startable(spec, inherited)
        for check in self.checks:
            check(user, spec)
        if spec.HasField("delay"):
            spec.not_before = now + spec.delay
            spec.ClearField("delay")
        if spec.resources.models:
            spec.resources.models[:] = map(self._spelt_as_known, spec.resources.models)
        if with_limit and (limit := self._core.rules.limits.time_limit(spec.time_limit or None)):
            spec.time_limit = limit

    def _check(self, content: bytes, directory: bytes, inherited: Sequence[bytes], user: str, now: float) -> _Checked:
        spec = pb.JobSpec(directory=directory)
        spec.MergeFromString(content)
        self.complete(spec, user, inherited, now, with_limit=True)
        indices = specs.array_indices(spec.array)
        job, settled = core_job(spec, self._writer.next_id, user, now, len(indices)), None
        if spec.after:
            check_dependencies_exist(self._queries, spec)
            job.after, settled = dependencies_of(self._queries, spec)
        self._core.check(job, settled)
        return _Checked(job, settled, spec.SerializeToString(), specs.shown_name(spec), indices)

    def _spelt_as_known(self, model: str) -> str:
        """`A100` stands for `a100`, unless the cluster has models that differ only in case."""
        groups = (group for node in self._nodes.values() for group in node.devices)
        alike = set()
        for group in groups:
            if group.model == model:
                return model
            if group.model.casefold() == model.casefold():
                alike.add(group.model)
        return alike.pop() if len(alike) == 1 else model

    def _environment_digest(self, user: str, context: pb.Context) -> bytes:
        if context.environment_digest:
            if not self._queries.has_environment(user, context.environment_digest):
                raise NotFoundError("that environment is no longer stored; send it again")
            return context.environment_digest
        digest = digest_of([user.encode(), *context.environment])
        if not self._queries.has_environment(user, digest):
            specs.check_environment(context.environment)
        return digest

    def _check_room(self) -> None:
        disk = os.statvfs(self._store.path.parent)
        free = disk.f_bavail * disk.f_frsize
        if free < min(_RESERVE, disk.f_blocks * disk.f_frsize // 50):
            raise ExhaustedError(
                f"the disk that holds {self._store.path} is full ({format_size(free)} left); "
                "no job is lost, and new ones are accepted again once there is room"
            )
