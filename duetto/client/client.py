"""`duetto.Client`: the live queue, from Python."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

from duetto.client.cluster_calls import ClusterCalls
from duetto.client.job_changes import job_changes
from duetto.client.job_options import (
    ALIASES,
    CONDITIONS,
    JobId,
    JobOptions,
    SignalTarget,
    Word,
    caller_context,
    job_id,
    job_spec,
    signal_number,
    signal_target,
    split_ids,
    task_indices,
)
from duetto.client.messages import build_request, valid_text
from duetto.client.process_calls import ProcessCalls
from duetto.client.results import STATES, JobStatus, as_dict
from duetto.platform.api import limits
from duetto.platform.api.connection import Connection, Outage
from duetto.platform.api.errors import WaitTimeoutError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.home import Home
from duetto.platform.logins import Login, with_saved_login
from duetto.platform.units import parse_duration

_BATCH_JOBS = 2_000  # The service answers nobody else while it takes one batch.


class Client(ClusterCalls, ProcessCalls):
    """A connection to a service; threads may share it.

    With no arguments it uses `DUETTO_ADDRESS`, `DUETTO_TOKEN` and `DUETTO_TLS_CA`, or else the service that runs in
    `DUETTO_HOME`, or else what `duetto login` kept. If the service goes away, calls wait up to `patience` seconds
    for it to come back.

    A task of an array may be named by its index, as in `"20_3"`, and several tasks as in `"20_[1,3-5]"`.
    """

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        *,
        home: str | os.PathLike[str] | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        patience: float = 300.0,
    ) -> None:
        given = {} if home else os.environ
        login = Login(
            address or given.get("DUETTO_ADDRESS") or None,
            token or given.get("DUETTO_TOKEN"),
            os.fspath(tls_ca) if tls_ca else given.get("DUETTO_TLS_CA"),
        )
        login = login if home else with_saved_login(login)
        self._connection = Connection(login.address, login.token, Home(home), login.tls_ca, patience)
        self._call = self._connection.call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def submit(
        self,
        command: Sequence[Word],
        *,
        idempotency_key: str | None = None,
        inherit_env: bool = True,
        **options: Unpack[JobOptions],
    ) -> int:
        """Queue a command to run in this process's directory and environment. Returns its id once it is durable.

        A repeat with the same `idempotency_key` returns the same id. Without one, only this call's own retries do.
        """
        request = pb.SubmitRequest(
            job=self._spec(command, options, {}),
            context=caller_context(inherit_env),
            idempotency_key=valid_text(idempotency_key or os.urandom(16).hex()),
        )
        return self._call("Submit", request, pb.SubmitReply).id

    def submit_many(
        self, jobs: Iterable[Mapping[str, Any]], *, idempotency_key: str | None = None, inherit_env: bool = True
    ) -> list[int]:
        """Queue any number of jobs, each a dict of `command` and the options of `submit`.

        They go in batches, each all or none. If a later batch is refused, the error's `submitted` has the ids so far.
        """
        context, key = caller_context(inherit_env), valid_text(idempotency_key or os.urandom(16).hex())
        ids: list[int] = []
        try:
            for batch in _batches(jobs, partial(self._spec, snapshots={})):
                request = pb.SubmitManyRequest(jobs=batch, context=context, idempotency_key=f"{key}/{len(ids)}")
                reply = self._call("SubmitMany", request, pb.SubmitManyReply)
                ids.extend(reply.ids)
                if reply.environment_digest:
                    del context.environment[:]
                    context.environment_digest = reply.environment_digest
        except DuettoError as error:
            if ids:
                error.args = (f"{error} (the first {len(ids):,} jobs were accepted, as ids {ids[0]} to {ids[-1]})",)
            vars(error)["submitted"] = ids
            raise
        return ids

    def status(self, job: JobId) -> JobStatus:
        return JobStatus(self._call("Status", pb.JobId(id=self._job_id(job)), pb.Job))

    def wait(self, jobs: JobId | Iterable[JobId], timeout: float | None = None) -> list[JobStatus]:
        """The jobs, in the order given, once all have ended. Raises `WaitTimeoutError`, a `TimeoutError`."""
        if timeout is not None and math.isnan(timeout):
            raise InputError("the timeout is not a number")
        deadline = None if timeout is None or timeout > limits.LONGEST else time.monotonic() + timeout
        ended: list[JobStatus] = []
        for ids in self._chunks(jobs):
            # Jobs that have already ended are reported even if no time is left.
            left = None if deadline is None else max(0.0, deadline - time.monotonic())
            request = pb.WaitRequest(ids=ids, timeout=left)
            page = self._call("Wait", request, pb.JobList, timeout=None if left is None else left + 5).jobs
            if late := next((job for job in page if job.state <= pb.RUNNING), None):
                raise WaitTimeoutError(f"job {late.id} is still {STATES[late.state]} after {timeout:g} s")
            ended.extend(map(JobStatus, page))
        return ended

    def jobs(
        self,
        *,
        states: Iterable[str] = (),
        user: str = "",
        name: str | bytes = "",
        tag: str = "",
        array: JobId = 0,
        node: str = "",
        newest_first: bool = False,
        after: JobId = 0,
        limit: int | None = None,
        history: bool = False,
        ids: JobId | Iterable[JobId] | None = None,
        since: float = 0,
        reasons: bool = False,
    ) -> Iterator[JobStatus]:
        """Jobs that match every filter given, in order of id, from the one that follows `after`.

        `since` leaves out jobs that ended before that Unix time, and `reasons` fills each job's `waiting_for`.
        """
        request = build_request(
            pb.ListRequest,
            states=_states(states),
            user=user,
            name=os.fsencode(name),
            tag=tag,
            array_id=job_id(array),
            node=node,
            newest_first=newest_first,
            cursor=self._job_id(after),
            with_commands=True,
            with_history=history,
            ids=() if ids is None else self.resolve(ids),
            since=since,
            with_reasons=reasons,
        )
        if ids is not None and not request.ids:
            return
        if limit is not None and limit < 0:
            raise InputError(f"the limit must be 0 or more, not {limit}")
        while limit != 0:
            request.page_size = min(limit or 1000, 1000)
            page = self._call("ListJobs", request, pb.JobList)
            yield from map(JobStatus, page.jobs)
            limit = limit and limit - len(page.jobs)
            request.cursor = page.next_cursor
            if not page.next_cursor:
                return

    def stream_logs(self, job: JobId, *, follow: bool = True, attempt: int = 0, rank: int = 0) -> Iterator[bytes]:
        """A job's output, piece by piece. With `follow`, until the job has ended, through retries and restarts."""
        request = build_request(pb.LogsRequest, id=self._job_id(job), follow=follow, attempt=attempt, rank=rank)
        outage = Outage(self._connection)
        while True:
            try:
                for chunk in self._connection.stream("Logs", request, pb.LogChunk):
                    request.attempt, request.offset = chunk.attempt, chunk.offset + len(chunk.data)
                    yield chunk.data
                return
            except DuettoError as error:
                outage.wait_or_raise(error)

    def logs(self, job: JobId, *, attempt: int = 0, rank: int = 0) -> bytes:
        """The output so far of the latest attempt, or of the one named."""
        return b"".join(self.stream_logs(job, follow=False, attempt=attempt, rank=rank))

    def why(self, job: JobId) -> dict[str, Any]:
        """`state`, `code`, `message`, `expected_start`, `expected_end` and `progress`."""
        return as_dict(self._call("Why", pb.JobId(id=self._job_id(job)), pb.Explanation))

    def cancel(self, jobs: JobId | Iterable[JobId]) -> None:
        """Returns once the cancellation is durable; `wait` for the processes to be gone."""
        self._change("Cancel", jobs)

    def cancel_matching(
        self, *, user: str = "", name: str | bytes = "", states: Iterable[str] = (), tag: str = "", node: str = ""
    ) -> list[int]:
        """Cancel your jobs that match every filter, and return their ids. An administrator may give a user, or `*`."""
        filters = {"user": user, "name": os.fsencode(name), "states": _states(states), "tag": tag, "node": node}
        return [*self._call("CancelMatching", build_request(pb.ListRequest, **filters), pb.JobIds).ids]

    def update(self, jobs: JobId | Iterable[JobId], *, throttle: int | None = None, **options: Any) -> None:
        """Change options of waiting jobs, or a running job's time limit. `time_limit="+1h"` adds to the limit.

        An empty value clears an option. `env` and `metadata` add to what the job has, and the dependencies given
        replace all the earlier ones. `throttle` is the most tasks of an array that may run at once.
        """
        options = {ALIASES.get(option, option): value for option, value in self._resolved(options).items()}
        options["throttle"], limit = throttle, options.get("time_limit")
        requests = []
        if isinstance(limit, str) and limit.startswith("+"):
            for job in map(self.status, self.resolve(jobs)):
                if job.time_limit is None:
                    raise InputError(f"job {job.id} has no time limit to add to")
                longer = job.time_limit + parse_duration(limit[1:])
                requests.append(pb.UpdateRequest(ids=[job.id], changes=job_changes({**options, "time_limit": longer})))
        else:
            requests = [pb.UpdateRequest(ids=ids, changes=job_changes(options)) for ids in self._chunks(jobs)]
        for request in requests:
            self._call("Update", request, pb.Empty)

    def rerun(self, job: JobId, *, failed: bool = False, **options: Any) -> int:
        """Queue a new job that does what an ended one did, changed by options as in `update`. Returns its id.

        With `failed`, the new array has only the indices of the tasks that did not succeed.
        """
        changes, key = job_changes(self._resolved(options)), os.urandom(16).hex()
        request = pb.RerunRequest(id=self._job_id(job), failed=failed, changes=changes, idempotency_key=key)
        return self._call("Rerun", request, pb.SubmitReply).id

    def requeue(self, jobs: JobId | Iterable[JobId], *, hold: bool = False) -> None:
        """Put running or ended jobs back in the queue, under their ids. A running one gets SIGTERM first."""
        for ids in self._chunks(jobs):
            self._call("Requeue", pb.RequeueRequest(ids=ids, hold=hold), pb.Empty)

    def signal(self, jobs: JobId | Iterable[JobId], signal: int | str, *, to: SignalTarget = "main") -> None:
        """Send a signal, such as `USR1`, to running jobs on each of their nodes."""
        for ids in self._chunks(jobs):
            request = build_request(pb.SignalRequest, ids=ids, signal=signal_number(signal), to=signal_target(to))
            self._call("Signal", request, pb.Empty, repeatable=False)

    def hold(self, jobs: JobId | Iterable[JobId]) -> None:
        self._change("Hold", jobs)

    def release(self, jobs: JobId | Iterable[JobId]) -> None:
        self._change("Release", jobs)

    def delete(self, jobs: JobId | Iterable[JobId]) -> None:
        """Remove ended jobs and their output."""
        self._change("Delete", jobs)

    def set_priority(self, jobs: JobId | Iterable[JobId], priority: int) -> None:
        for ids in self._chunks(jobs):
            self._call("SetPriority", build_request(pb.SetPriorityRequest, ids=ids, priority=priority), pb.Empty)

    def resolve(self, jobs: JobId | Iterable[JobId]) -> list[int]:
        """The ids, as numbers. The service is asked only about tasks that are named by their index."""
        ids: list[int] = []
        for job in split_ids(jobs):
            if isinstance(job, str) and (tasks := task_indices(job)):
                ids.extend(self._call("FindTasks", tasks, pb.JobIds).ids)
            else:
                ids.append(job_id(job))
        return ids

    def _job_id(self, job: JobId) -> int:
        first, *others = self.resolve(job if isinstance(job, int | str) else str(job))
        if others:
            raise InputError(f"{job!r:.100} names several jobs; give one")
        return first

    def _chunks(self, jobs: JobId | Iterable[JobId]) -> Iterator[list[int]]:
        ids = self.resolve(jobs)
        return (ids[start : start + _BATCH_JOBS] for start in range(0, len(ids), _BATCH_JOBS))

    def _resolved(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """The options, with the jobs that they depend on as numbers."""
        named = [option for option in options if option in CONDITIONS and isinstance(options[option], Iterable)]
        if not named:
            return options
        return {**options, **{option: options[option] and self.resolve(options[option]) for option in named}}

    def _spec(self, command: Sequence[Word], options: Mapping[str, Any], snapshots: dict[Path, str]) -> pb.JobSpec:
        """`snapshots` has those that this submission has already taken, by directory."""
        if not isinstance(options.get("snapshot"), bool):
            return job_spec(command, self._resolved(options))
        spec = job_spec(command, {**self._resolved(options), "snapshot": None})
        if options["snapshot"]:
            from duetto.client.snapshots import upload_snapshot

            directory = Path(os.fsdecode(spec.directory))
            spec.snapshot = snapshots[directory] = snapshots.get(directory) or upload_snapshot(
                self._connection, directory
            )
        return spec

    def _change(self, method: str, jobs: JobId | Iterable[JobId]) -> None:
        for ids in self._chunks(jobs):
            self._call(method, pb.JobIds(ids=ids), pb.Empty)


def _batches(
    jobs: Iterable[Mapping[str, Any]], spec_of: Callable[[Sequence[Word], Mapping[str, Any]], pb.JobSpec]
) -> Iterator[list[pb.JobSpec]]:
    batch: list[pb.JobSpec] = []
    size = 0
    for job in jobs:
        if not isinstance(job, Mapping) or "command" not in job:
            raise InputError(f"each job is a dict with a `command`, unlike {job!r:.100}")
        batch.append(spec_of(job["command"], job))
        size += batch[-1].ByteSize()
        if len(batch) == _BATCH_JOBS or size > limits.MESSAGE_BYTES // 4:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _states(names: Iterable[str]) -> list[Any]:
    return [_state(name) for name in ([names] if isinstance(names, str) else names)]


def _state(name: str) -> Any:
    if name not in STATES.values():
        raise InputError(f"{name!r} is not a state; choose from {', '.join(STATES.values())}")
    return pb.State.Value(name.upper())
