"""The routes that `ray job` and `JobSubmissionClient` call."""

import asyncio
import codecs
import json
import re
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing

import ray
from aiohttp import web

from duetto.actors.http.calls import caller_of, whole_number
from duetto.actors.http.submissions import TAG, Submission, job_details, matching_jobs, submit_request
from duetto.actors.http.uploads import Uploads
from duetto.actors.scheduler.queue import Queue
from duetto.platform.api.access import Caller
from duetto.platform.api.errors import NotFoundError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import validate
from duetto.platform.launch.messages import RunAs

API_VERSION = "4"
MOST_LISTED = 10_000  # the newest; Ray's client cannot ask for pages
_SUBMISSION_ID = re.compile(
    r"(?!\.+$)[^\x00-\x1f\x7f/?#%{}\ud800-\udfff]{1,255}"
)  # the client puts it in URLs as it is


class RayJobs:
    def __init__(self, queue: Queue, uploads: Uploads, run_as: RunAs) -> None:
        self._run_as = run_as
        self._queue = queue
        self._uploads = uploads
        self._submitting = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/version", self.version),
            web.get("/api/packages/gcs/{name}", self.has_package),
            web.put("/api/packages/gcs/{name}", self.add_package),
            web.post("/api/jobs/", self.submit),
            web.get("/api/jobs/", self.list_jobs),
            web.get("/api/jobs/{id}", self.status),
            web.delete("/api/jobs/{id}", self.delete),
            web.post("/api/jobs/{id}/stop", self.stop),
            web.get("/api/jobs/{id}/logs", self.logs),
            web.get("/api/jobs/{id}/logs/tail", self.tail),
        ]

    async def version(self, request: web.Request) -> web.Response:
        versions = {"version": API_VERSION, "ray_version": ray.__version__, "ray_commit": ray.__commit__}
        return web.json_response(versions | {"session_name": "duetto"})

    async def has_package(self, request: web.Request) -> web.Response:
        if not self._uploads.use(caller_of(request).user, request.match_info["name"]):
            raise NotFoundError("the package has not been uploaded")
        return web.Response()

    async def add_package(self, request: web.Request) -> web.Response:
        if request.content_length is None or "Content-Encoding" in request.headers:
            raise InputError("an upload needs a Content-Length, and no Content-Encoding")
        chunks = request.content.iter_chunked(1024**2)
        await self._uploads.add(caller_of(request).user, request.match_info["name"], request.content_length, chunks)
        return web.Response()

    async def submit(self, request: web.Request) -> web.Response:
        try:
            body = json.loads(await request.read())  # unlike msgspec, it keeps the escapes of bytes that are not text
        except (ValueError, RecursionError) as error:
            raise InputError(f"the request is not JSON: {error}") from error
        submission, caller = validate(body, Submission, "the request"), caller_of(request)
        name = submission.submission_id or submission.job_id or f"raysubmit_{secrets.token_hex(8)}"
        if not _SUBMISSION_ID.fullmatch(name):
            raise InputError("a submission id has at most 255 characters, and no control character or any of /?#%{}")
        async with self._submitting:
            if earlier := await self._tagged(caller, name, caller.user):
                raise InputError(f"a job with submission_id {name} already exists (Duetto job {earlier.id})")
            wanted = submit_request(submission, name, caller.user, self._uploads, self._run_as)
            await self._queue.submit(caller, wanted)
        return web.json_response({"job_id": name, "submission_id": name})

    async def list_jobs(self, request: web.Request) -> web.Response:
        listed = []
        wanted = pb.ListRequest(tag_prefix=TAG, newest_first=True, with_commands=True)
        async for job in matching_jobs(self._queue, caller_of(request), wanted):
            listed.append(json.dumps(job_details(job)))
            if len(listed) == MOST_LISTED:
                break
        return web.json_response(text=f"[{','.join(listed)}]")

    async def status(self, request: web.Request) -> web.Response:
        job = await self._job(request)
        why = await self._queue.why(caller_of(request), pb.JobId(id=job.id)) if job.state == pb.PENDING else None
        return web.json_response(job_details(job, why.message if why else "", self._gpu_hint(job)))

    async def stop(self, request: web.Request) -> web.Response:
        job = await self._job(request)
        await self._queue.cancel(caller_of(request), pb.JobIds(ids=[job.id]))
        return web.json_response({"stopped": job.state <= pb.RUNNING})

    async def delete(self, request: web.Request) -> web.Response:
        await self._queue.delete(caller_of(request), pb.JobIds(ids=[(await self._job(request)).id]))
        return web.json_response({"deleted": True})

    async def logs(self, request: web.Request) -> web.StreamResponse:
        """One JSON string, sent piece by piece: the output may be far larger than the service should hold."""
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        async with aclosing(self._output(request, await self._job(request), follow=False)) as output:
            first = await anext(output)  # a refusal comes here, while a status can still be sent
            await response.prepare(request)
            await response.write(b'{"logs": ' + json.dumps(first)[:-1].encode())
            async for text in output:
                await response.write(json.dumps(text)[1:-1].encode())
        await response.write_eof(b'"}')
        return response

    async def tail(self, request: web.Request) -> web.StreamResponse:
        """Closed only once the job's final state is stored, which the client then reads for its exit status."""
        job = await self._job(request)
        caller_of(request).require_owner(job.id, job.user)
        socket = web.WebSocketResponse(compress=False, timeout=1)
        await socket.prepare(request)
        if hint := self._gpu_hint(job):
            await socket.send_str(f"duetto: {hint}\n")
        async with aclosing(self._output(request, job, follow=True)) as output:
            async for text in output:
                if text:
                    await socket.send_str(text)
        await socket.close()
        return socket

    def _gpu_hint(self, job: pb.Job) -> str:
        """Under Ray's own server, an entrypoint that asks for no GPU sees every GPU of its node."""
        if not job.tag.startswith(TAG) or job.resources.gpus or job.resources.fpgas:
            return ""
        if not any(group.kind == "gpu" for node in self._queue.scheduler.nodes.values() for group in node.devices):
            return ""
        return "this job's entrypoint asked for no GPU, so it sees none; if it needs one, add --entrypoint-num-gpus 1"

    async def _output(self, request: web.Request, job: pb.Job, *, follow: bool) -> AsyncGenerator[str]:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        async for chunk in self._queue.logs(caller_of(request), pb.LogsRequest(id=job.id, follow=follow)):
            caller_of(request)
            yield decoder.decode(chunk.data)
        yield decoder.decode(b"", final=True)

    async def _job(self, request: web.Request) -> pb.Job:
        """Finds a job by its submission id, preferring the caller's own, or else by Duetto's id."""
        caller, name = caller_of(request), request.match_info["id"]
        if _SUBMISSION_ID.fullmatch(name):
            if job := await self._tagged(caller, name, caller.user) or await self._tagged(caller, name, ""):
                return job
            if name.isdigit():
                return await self._queue.status(caller, pb.JobId(id=whole_number(name, "a job's id")))
        raise NotFoundError(f"Job {name} does not exist")

    async def _tagged(self, caller: Caller, name: str, user: str) -> pb.Job | None:
        wanted = pb.ListRequest(tag=TAG + name, user=user, newest_first=True, with_commands=True, page_size=1)
        return next(iter((await self._queue.list_jobs(caller, wanted)).jobs), None)
