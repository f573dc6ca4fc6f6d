"""The JSON behind the page's views of workflows."""

import asyncio
from collections import deque

from aiohttp import web

from duetto.actors.http.calls import caller_of, whole_number
from duetto.actors.workflows.calls import WorkflowCalls
from duetto.client.results import as_dict
from duetto.platform.api.generated import workflows_pb2 as wpb

WORKFLOWS_LISTED = 200
TASKS_PER_PAGE = 100


class WorkflowPages:
    def __init__(self, workflows: WorkflowCalls) -> None:
        self._workflows = workflows
        self._listed_after = 0  # ids only rise, so the next listing need not read the older ones again

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/page/workflows", self.newest),
            web.get("/page/workflows/{id}", self.workflow),
            web.post("/page/workflows/{id}/cancel", self.cancel),
        ]

    async def newest(self, request: web.Request) -> web.Response:
        newest: deque[wpb.Workflow] = deque(maxlen=WORKFLOWS_LISTED)
        wanted = wpb.ListWorkflowsRequest(after=self._listed_after)
        while page := (await self._workflows.list_workflows(caller_of(request), wanted)).workflows:
            newest.extend(page)
            wanted.after = page[-1].id
            await asyncio.sleep(0)
        cut = len(newest) == WORKFLOWS_LISTED
        self._listed_after = newest[0].id - 1 if cut else 0
        return web.json_response({"workflows": [as_dict(workflow) for workflow in reversed(newest)], "cut": cut})

    async def workflow(self, request: web.Request) -> web.Response:
        caller, first = caller_of(request), whole_number(request.query.get("first", "0"), "first", digits=9)
        records, state = self._workflows.records, request.query.get("state", "")
        workflow = records.get(_workflow_id(request))
        workflow.tasks.extend(records.tasks(workflow.id, first, TASKS_PER_PAGE, state))
        more = {"own": caller.owns(workflow.user), "page": TASKS_PER_PAGE, "counts": records.count_tasks(workflow.id)}
        return web.json_response(as_dict(workflow) | more)

    async def cancel(self, request: web.Request) -> web.Response:
        await self._workflows.cancel_workflow(caller_of(request), wpb.WorkflowId(id=_workflow_id(request)))
        return web.json_response({})


def _workflow_id(request: web.Request) -> int:
    return whole_number(request.match_info["id"], "a workflow's id")
