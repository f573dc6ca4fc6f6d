"""`duetto.Client`: the live queue, from Python."""

import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar, Unpack

from google.protobuf.message import Message

from duetto.client.job_options import JobId, JobOptions, Word, caller_context, job_id, job_ids, job_spec
from duetto.client.process_calls import ProcessCalls
from duetto.client.results import STATES, JobStatus, as_dict
from duetto.platform.api import limits
from duetto.platform.api.connection import Connection, Outage
from duetto.platform.api.errors import WaitTimeoutError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.home import Home

Request = TypeVar("Request", bound=Message)

_BATCH_JOBS = 2_000  # The service answers nobody else while it takes one batch.


class Client(ProcessCalls):
    """A connection to a service; threads may share it.

    With no arguments it uses `DUETTO_ADDRESS`, `DUETTO_TOKEN` and `DUETTO_TLS_CA`, or else the service that runs in
    `DUETTO_HOME`. If the service goes away, calls wait up to `patience` seconds for it to come back.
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
        self._connection = Connection(
            address or given.get("DUETTO_ADDRESS") or None,
            token or given.get("DUETTO_TOKEN"),
            Home(home),
            os.fspath(tls_ca) if tls_ca else given.get("DUETTO_TLS_CA"),
            patience,
        )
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
            job=self._spec(command, options),
            context=caller_context(inherit_env),
            idempotency_key=_text(idempotency_key or os.urandom(16).hex()),
        )
        return self._call("Submit", request, pb.SubmitReply).id

    def submit_many(
        self, jobs: Iterable[Mapping[str, Any]], *, idempotency_key: str | None = None, inherit_env: bool = True
    ) -> list[int]:
        """Queue any number of jobs, each a dict of `command` and the options of `submit`.

        They go in batches, each all or none. If a later batch is refused, the error's `submitted` has the ids so far.
        """
        context, key = caller_context(inherit_env), _text(idempotency_key or os.urandom(16).hex())
        ids: list[int] = []
        try:
            for batch in _batches(jobs, self._spec):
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
        return JobStatus(self._call("Status", pb.JobId(id=job_id(job)), pb.Job))

    def wait(self, jobs: JobId | Iterable[JobId], timeout: float | None = None) -> list[JobStatus]:
        """The jobs, in the order given, once all have ended. Raises `WaitTimeoutError`, a `TimeoutError`."""
        if timeout is not None and math.isnan(timeout):
            raise InputError("the timeout is not a number")
        deadline = None if timeout is None or timeout > limits.LONGEST else time.monotonic() + timeout
        ended: list[JobStatus] = []
        for ids in _chunks(jobs):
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
    ) -> Iterator[JobStatus]:
        """Jobs that match every filter given, in order of id, from the one that follows `after`."""
        request = _request(
            pb.ListRequest,
            states=[_state(state) for state in ([states] if isinstance(states, str) else states)],
            user=user,
            name=os.fsencode(name),
            tag=tag,
            array_id=job_id(array),
            node=node,
            newest_first=newest_first,
            cursor=job_id(after),
            with_commands=True,
            with_history=history,
        )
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
        request = _request(pb.LogsRequest, id=job_id(job), follow=follow, attempt=attempt, rank=rank)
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
        return as_dict(self._call("Why", pb.JobId(id=job_id(job)), pb.Explanation))

    def cancel(self, jobs: JobId | Iterable[JobId]) -> None:
        """Returns once the cancellation is durable; `wait` for the processes to be gone."""
        self._change("Cancel", jobs)

    def hold(self, jobs: JobId | Iterable[JobId]) -> None:
        self._change("Hold", jobs)

    def release(self, jobs: JobId | Iterable[JobId]) -> None:
        self._change("Release", jobs)

    def delete(self, jobs: JobId | Iterable[JobId]) -> None:
        """Remove ended jobs and their output."""
        self._change("Delete", jobs)

    def set_priority(self, jobs: JobId | Iterable[JobId], priority: int) -> None:
        for ids in _chunks(jobs):
            self._call("SetPriority", _request(pb.SetPriorityRequest, ids=ids, priority=priority), pb.Empty)

    def info(self) -> dict[str, Any]:
        """What `duetto info --json` prints. Fails at once if no service is ready."""
        info = as_dict(self._call("Info", pb.Empty(), pb.ServiceInfo, timeout=30, repeatable=False))
        policy = info.pop("policy")
        return {
            **info,
            "policy": policy["name"],
            "previous_policy": policy["previous"] or None,
            "fallbacks": policy["fallbacks"],
            "policy_config": json.loads(policy["config"] or "{}"),
            "rules": json.loads(info["rules"] or "{}"),
            "clients": json.loads(info["clients"] or "{}"),
            "nodes": self.nodes(),
        }

    def nodes(self) -> list[dict[str, Any]]:
        return [as_dict(node) for node in self._call("Nodes", pb.Empty(), pb.NodeList).nodes]

    def usage(self, *, since: float = 0, user: str = "") -> list[dict[str, Any]]:
        """Device-hours and fees by user and model, from the UTC day of the Unix time `since`."""
        reply = self._call("Usage", _request(pb.UsageRequest, since=since, user=user), pb.UsageReply)
        return [as_dict(row) for row in reply.rows]

    def speeds(self) -> list[dict[str, Any]]:
        """Each program's relative speed on each device model, as learnt from its jobs' progress."""
        return [as_dict(row) for row in self._call("Speeds", pb.Empty(), pb.SpeedList).speeds]

    def drain(self, node: str, reason: str = "") -> None:
        self._call("Drain", _request(pb.NodeRequest, name=node, reason=reason), pb.Empty)

    def resume(self, node: str) -> None:
        self._call("Resume", _request(pb.NodeRequest, name=node), pb.Empty)

    def create_token(self, user: str, *, admin: bool = False) -> dict[str, Any]:
        """The new token, with its `secret`, which can never be shown again."""
        request = _request(pb.CreateTokenRequest, user=user, admin=admin)
        return as_dict(self._call("CreateToken", request, pb.Token, repeatable=False))

    def tokens(self) -> list[dict[str, Any]]:
        listed = map(as_dict, self._call("ListTokens", pb.Empty(), pb.TokenList).tokens)
        return [{key: value for key, value in token.items() if key != "secret"} for token in listed]

    def revoke_token(self, token_id: int) -> None:
        self._call("RevokeToken", _request(pb.RevokeTokenRequest, id=token_id), pb.Empty, repeatable=False)

    def set_policy(self, policy: Word) -> str:
        """Switch to a named policy, or to a file on the service's machine. Returns the name now in force."""
        request = pb.SetPolicyRequest(policy=_text(os.fsdecode(policy)))
        return self._call("SetPolicy", request, pb.PolicyInfo, repeatable=False).name

    def roll_back_policy(self) -> str:
        """Undo the latest switch. Returns the name now in force."""
        return self._call("SetPolicy", pb.SetPolicyRequest(roll_back=True), pb.PolicyInfo, repeatable=False).name

    def shutdown(self, running: str = "leave") -> None:
        """Begin to stop the service. Its running jobs are left to go on, or it can `drain` or `cancel` them first."""
        if running.upper() not in pb.ShutdownRequest.Mode.DESCRIPTOR.values_by_name:
            raise InputError(f"{running!r} is not one of leave, drain and cancel")
        self._call("Shutdown", pb.ShutdownRequest(mode=running.upper()), pb.Empty, repeatable=False)  # type: ignore[arg-type]

    def _spec(self, command: Sequence[Word], options: Mapping[str, Any]) -> pb.JobSpec:
        return job_spec(command, options)

    def _change(self, method: str, jobs: JobId | Iterable[JobId]) -> None:
        for ids in _chunks(jobs):
            self._call(method, pb.JobIds(ids=ids), pb.Empty)


def _request(kind: type[Request], **fields: Any) -> Request:
    """The message. A value that its field cannot hold is an `InputError` that names the field."""
    request = kind()
    for name, value in fields.items():
        try:
            request.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{name} cannot be {value!r:.100}: {error}") from error
    return request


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


def _chunks(jobs: JobId | Iterable[JobId]) -> Iterator[list[int]]:
    ids = job_ids(jobs)
    return (ids[start : start + _BATCH_JOBS] for start in range(0, len(ids), _BATCH_JOBS))


def _state(name: str) -> Any:
    if name not in STATES.values():
        raise InputError(f"{name!r} is not a state; choose from {', '.join(STATES.values())}")
    return pb.State.Value(name.upper())


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{text!r:.100} is not valid UTF-8") from None
    return text
