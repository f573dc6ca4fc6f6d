"""The page, and the JSON that it polls. The size of each reply is bounded, however many jobs there are."""

import base64
import hashlib
import json
import os
from importlib.resources import files
from typing import Any

from aiohttp import web

from duetto.actors.http.calls import caller_of, whole_number
from duetto.actors.http.idle_gpus import idle_gpus
from duetto.actors.scheduler.queue import Queue
from duetto.actors.scheduler.views import job_view
from duetto.client.results import STATES, JobStatus, as_dict
from duetto.platform.api.access import Caller
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.errors import InputError
from duetto.platform.store.search import JobFilter, JobSearch
from duetto.platform.store.writer import storable

JOBS_PER_PAGE = 50
TIMELINE_BARS = 2000
OUTPUT_BYTES = 256 * 1024  # the page shows this much of the end
_SCRIPTS = (
    "elements.js",
    "jobs.js",
    "output.js",
    "job.js",
    "nodes.js",
    "idle.js",
    "timeline.js",
    "workflows.js",
    "main.js",
)
_SHARES_LISTED = 64
_LISTED_FIELDS = (
    *("id", "name", "tag", "array_index", "user", "priority", "resources", "state", "held", "exit_code"),
    *("submitted", "started", "ended", "progress", "expected_end", "stops"),
    *("cpu_seconds", "peak_memory", "gpu_utilization", "gpu_idle_since"),
)
_STATE_NUMBERS = {name: pb.State.ValueType(number) for number, name in STATES.items()}


class Page:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._search = JobSearch(queue.scheduler.store.path)
        folder = files(__package__)
        style = folder.joinpath("page.css").read_text("utf-8")
        script = "".join(folder.joinpath(name).read_text("utf-8") for name in _SCRIPTS)
        html = folder.joinpath("page.html").read_text("utf-8")
        self._html = html.replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
        self._security_policy = (
            f"default-src 'none'; connect-src 'self'; img-src data:; style-src {_hashed(style)}; "
            f"script-src {_hashed(script)}; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        )

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self.index),
            web.get("/page/info", self.info),
            web.get("/page/nodes", self.nodes),
            web.get("/page/idle", self.idle),
            web.get("/page/timeline", self.timeline),
            web.get("/page/jobs", self.jobs),
            web.get("/page/jobs/{id}", self.job),
            web.get("/page/jobs/{id}/output", self.output),
            web.post("/page/jobs/{id}/cancel", self.cancel),
        ]

    async def index(self, request: web.Request) -> web.Response:
        """The page holds no data, so it also serves as the sign-in form."""
        headers = {"Content-Security-Policy": self._security_policy}
        return web.Response(text=self._html, content_type="text/html", headers=headers)

    async def info(self, request: web.Request) -> web.Response:
        info = await self._queue.info(caller_of(request), pb.Empty())
        now = self._queue.scheduler.clock()
        windows = [
            {
                "name": name,
                "start": window.begins,
                "end": window.ends,
                "nodes": window.nodes if isinstance(window.nodes, str) else ",".join(window.nodes),
                "reason": window.reason,
            }
            for name, window in sorted(
                self._queue.scheduler.core.rules.maintenance.items(), key=lambda it: it[1].begins
            )
            if window.ends > now
        ]
        return web.json_response(as_dict(info) | {"now": now, "maintenance": windows})

    async def idle(self, request: web.Request) -> web.Response:
        """The jobs whose GPUs have been idle for `least` seconds."""
        least = whole_number(request.query.get("least") or "0", "the time idle", digits=9)
        caller, scheduler = caller_of(request), self._queue.scheduler
        idle = [one for one in idle_gpus(scheduler) if one.seconds >= least]
        shown = [one.job for one in idle[:JOBS_PER_PAGE]]
        rows = scheduler.queries.jobs(shown)
        jobs = [_listed(job_view(rows[job], caller, scheduler, with_command=False)) for job in shown]
        totals = {"all": len(idle), "gpus": sum(one.gpus for one in idle), "measured": len(scheduler.gpu_idleness)}
        return web.json_response({"jobs": jobs, **totals})

    async def nodes(self, request: web.Request) -> web.Response:
        nodes = await self._queue.nodes(caller_of(request), pb.Empty())
        for node in nodes.nodes:
            node.ClearField("description")
        return web.json_response(as_dict(nodes))

    async def jobs(self, request: web.Request) -> web.Response:
        """One page of the jobs that match, and how many match in each state."""
        query, scheduler = request.query, self._queue.scheduler
        if (state := query.get("state", "")) and state not in _STATE_NUMBERS:
            raise InputError(f"there is no state {state!r}")
        wanted = JobFilter(
            **{field: storable(query.get(field, "")) for field in ("name", "tag", "user", "node")},
            array=whole_number(query.get("array") or "0", "an array's id"),
        )
        cursor = whole_number(query.get("cursor") or "0", "the cursor")
        counts = await self._search.counts(wanted)
        ids = await self._search.newest(wanted, _STATE_NUMBERS.get(state), cursor, JOBS_PER_PAGE + 1)
        caller, rows = caller_of(request), scheduler.queries.jobs(ids[:JOBS_PER_PAGE])
        jobs = [job_view(rows[job], caller, scheduler, with_command=False) for job in ids if job in rows]
        return web.json_response(
            {
                "jobs": [_listed(job) for job in jobs],
                "counts": {STATES[state]: number for state, number in counts.items()},
                "next_cursor": ids[-2] if len(ids) > JOBS_PER_PAGE else 0,
            }
        )

    async def timeline(self, request: web.Request) -> web.Response:
        """A bar for each node of each attempt. If some are left out, `complete_from` says from when none is."""
        span = whole_number(request.query.get("span") or "0", "the span", digits=9)
        node, now = storable(request.query.get("node", "")), self._queue.scheduler.clock()
        attempts = await self._search.attempts(now - span if span else 0, node, TIMELINE_BARS + 1)
        bars: list[dict[str, Any]] = []
        complete_from = None
        for attempt in attempts:
            if len(bars) >= TIMELINE_BARS:
                complete_from = attempt.ended or now
                break
            facts = attempt._asdict() | {"name": os.fsdecode(attempt.name)}
            shares = json.loads(facts.pop("allocation"))
            bars += [facts | as_dict(pb.Share(**share)) for share in shares if node in ("", share["node"])]
        nodes = list(self._queue.scheduler.nodes)
        return web.json_response({"bars": bars, "complete_from": complete_from, "nodes": nodes, "now": now})

    async def job(self, request: web.Request) -> web.Response:
        caller, wanted = caller_of(request), pb.JobId(id=_job_id(request))
        job, why = await self._queue.status(caller, wanted), await self._queue.why(caller, wanted)
        return web.json_response(JobStatus(job).as_dict() | {"why": as_dict(why), "own": caller.owns(job.user)})

    async def output(self, request: web.Request) -> web.Response:
        """The output after `offset`, or only its last part if that is long. A header says where the bytes end."""
        digits = {"attempt": 9, "rank": 9, "offset": 15}
        attempt, rank, offset = (whole_number(request.query.get(name, "0"), name, digits[name]) for name in digits)
        wanted = pb.LogsRequest(id=_job_id(request), attempt=attempt, rank=rank, offset=offset)
        end, data = await self._read_end(caller_of(request), wanted)
        return web.Response(body=data[-OUTPUT_BYTES:], headers={"Duetto-End": str(end)})

    async def cancel(self, request: web.Request) -> web.Response:
        await self._queue.cancel(caller_of(request), pb.JobIds(ids=[_job_id(request)]))
        return web.json_response({})

    async def _read_end(self, caller: Caller, wanted: pb.LogsRequest) -> tuple[int, bytes]:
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


def _listed(job: pb.Job) -> dict[str, Any]:
    status = JobStatus(job)
    allocation = [as_dict(share) for share in job.allocation[:_SHARES_LISTED]]
    return {field: getattr(status, field) for field in _LISTED_FIELDS} | {"allocation": allocation}


def _hashed(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
