"""The page, and the JSON that it polls. Each reply is of bounded size, however many jobs there are."""

import base64
import hashlib
import os
from importlib.resources import files
from typing import Any

from aiohttp import web

from duetto.actors.http.calls import caller_of, whole_number
from duetto.actors.scheduler.queue import Queue
from duetto.client.results import STATES, JobStatus, as_dict
from duetto.platform.api.access import Caller
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.errors import InputError

JOBS_PER_PAGE = 50
TIMELINE_JOBS = 500  # running, and as many again that have ended
OUTPUT_BYTES = 256 * 1024  # the page shows this much of the end
_SCRIPTS = ("elements.js", "jobs.js", "job.js", "nodes.js", "timeline.js", "workflows.js", "main.js")
_STATE_NUMBERS = {name: pb.State.ValueType(number) for number, name in STATES.items()}


class Page:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        folder = files(__package__)
        style = folder.joinpath("page.css").read_text("utf-8")
        script = "".join(folder.joinpath(name).read_text("utf-8") for name in _SCRIPTS)
        html = folder.joinpath("page.html").read_text("utf-8")
        self._html = html.replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
        self._policy = (
            f"default-src 'none'; connect-src 'self'; img-src data:; style-src {_hashed(style)}; "
            f"script-src {_hashed(script)}; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        )

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self.index),
            web.get("/page/info", self.info),
            web.get("/page/nodes", self.nodes),
            web.get("/page/timeline", self.timeline),
            web.get("/page/jobs", self.jobs),
            web.get("/page/jobs/{id}", self.job),
            web.get("/page/jobs/{id}/output", self.output),
            web.post("/page/jobs/{id}/cancel", self.cancel),
        ]

    async def index(self, request: web.Request) -> web.Response:
        """It holds no data, so it also serves as the sign-in form."""
        headers = {"Content-Security-Policy": self._policy}
        return web.Response(text=self._html, content_type="text/html", headers=headers)

    async def info(self, request: web.Request) -> web.Response:
        info = await self._queue.info(caller_of(request), pb.Empty())
        return web.json_response(as_dict(info) | {"now": self._queue.scheduler.clock()})

    async def nodes(self, request: web.Request) -> web.Response:
        nodes = await self._queue.nodes(caller_of(request), pb.Empty())
        for node in nodes.nodes:
            node.ClearField("description")
        return web.json_response(as_dict(nodes))

    async def jobs(self, request: web.Request) -> web.Response:
        query = request.query
        if (state := query.get("state")) and state not in _STATE_NUMBERS:
            raise InputError(f"there is no state {state!r}")
        wanted = pb.ListRequest(
            states=[_STATE_NUMBERS[state]] if state else [],
            user=query.get("user", ""),
            name=os.fsencode(query.get("name", "")),
            node=query.get("node", ""),
            array_id=whole_number(query.get("array") or "0", "an array's id"),
            cursor=whole_number(query.get("cursor") or "0", "the cursor"),
            newest_first=True,
            page_size=JOBS_PER_PAGE,
        )
        page = await self._queue.list_jobs(caller_of(request), wanted)
        return web.json_response({"jobs": [_brief(job) for job in page.jobs], "next_cursor": page.next_cursor})

    async def timeline(self, request: web.Request) -> web.Response:
        ended = [state for state in _STATE_NUMBERS.values() if state > pb.RUNNING]
        jobs, cut = [], False
        for states in ([pb.RUNNING], ended):
            wanted = pb.ListRequest(states=states, newest_first=True, page_size=TIMELINE_JOBS)
            page = await self._queue.list_jobs(caller_of(request), wanted)
            jobs += [_brief(job) for job in page.jobs if job.allocation]
            cut = cut or bool(page.next_cursor)
        return web.json_response({"jobs": jobs, "cut": cut})

    async def job(self, request: web.Request) -> web.Response:
        caller, wanted = caller_of(request), pb.JobId(id=_job_id(request))
        job, why = await self._queue.status(caller, wanted), await self._queue.why(caller, wanted)
        return web.json_response(JobStatus(job).as_dict() | {"why": as_dict(why), "own": caller.owns(job.user)})

    async def output(self, request: web.Request) -> web.Response:
        """What follows `offset`, or its last part if that is long. A header says where the bytes end."""
        digits = {"attempt": 9, "rank": 9, "offset": 15}
        attempt, rank, offset = (whole_number(request.query.get(name, "0"), name, digits[name]) for name in digits)
        wanted = pb.LogsRequest(id=_job_id(request), attempt=attempt, rank=rank, offset=offset)
        end, data = await self._ending(caller_of(request), wanted)
        return web.Response(body=data[-OUTPUT_BYTES:], headers={"Duetto-End": str(end)})

    async def cancel(self, request: web.Request) -> web.Response:
        await self._queue.cancel(caller_of(request), pb.JobIds(ids=[_job_id(request)]))
        return web.json_response({})

    async def _ending(self, caller: Caller, wanted: pb.LogsRequest) -> tuple[int, bytes]:
        """Finds the end by doubling and halving, so that a gigabyte of output takes some twenty reads."""

        async def read(offset: int) -> bytes:
            wanted.offset = offset
            async for chunk in self._queue.logs(caller, wanted):
                return chunk.data
            return b""

        start, step = wanted.offset, OUTPUT_BYTES
        data = await read(start)
        if len(data) > OUTPUT_BYTES:
            while await read(start + 2 * step):
                step *= 2
            while step >= OUTPUT_BYTES:
                start += step if await read(start + step + OUTPUT_BYTES) else 0
                step //= 2
            data = await read(start)
        return start + len(data), data


def _job_id(request: web.Request) -> int:
    return whole_number(request.match_info["id"], "a job's id")


def _brief(job: pb.Job) -> dict[str, Any]:
    status = JobStatus(job)
    fields = (
        "id",
        "name",
        "user",
        "state",
        "held",
        "priority",
        "exit_code",
        "submitted",
        "started",
        "ended",
        "resources",
    )
    return {field: getattr(status, field) for field in fields} | {"allocation": list(map(as_dict, job.allocation[:64]))}


def _hashed(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
