"""Ray's state API (`ray.util.state`, `ray list`), which a stock cluster serves from its dashboard.

The answers come from Ray's own code. They can hold any job's `runtime_env`, so they need the cluster's token.
"""

import asyncio
import importlib
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from aiohttp import web
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray._private.gcs_utils import create_gcs_channel

from duetto.platform.api.errors import NotFoundError, PermissionDeniedError
from duetto.platform.errors import DuettoError

PREFIX = "/api/v0/"
_LISTS = ("actors", "jobs", "nodes", "objects", "placement_groups", "runtime_envs", "tasks", "workers")
_SUMMARIES = ("actors", "objects", "tasks")


def is_state_call_with_ray_token(request: web.Request) -> bool:
    if not request.path.startswith(PREFIX):
        return False
    given = request.headers.get("Authorization", "").encode(errors="replace")
    return any(secrets.compare_digest(given, ours.encode()) for ours in get_auth_headers_if_auth_enabled({}).values())


class RayState:
    def __init__(self, gcs: Any = None) -> None:
        """`gcs` is a client of the cluster's head. By default it is that of the cluster that this process is in."""
        self._gcs = gcs
        self._manager: Any = None

    def routes(self) -> list[web.RouteDef]:
        return [web.get(PREFIX + "{what:.*}", self.answer)]

    async def answer(self, request: web.Request) -> web.StreamResponse:
        if not is_state_call_with_ray_token(request):
            raise PermissionDeniedError(
                "Ray's state API needs the token of that Ray cluster, which Duetto's tokens are not"
            )
        what = request.match_info["what"]
        kind, _, action = what.partition("/")
        if what not in _LISTS and not (kind in _SUMMARIES and action == "summarize"):
            raise NotFoundError("Duetto serves only the state API's lists and summaries; for output, use `duetto logs`")
        await self._load()
        from ray.dashboard.state_api_utils import handle_list_api, handle_summary_api

        handle: Any = handle_summary_api if action else handle_list_api
        reply: web.StreamResponse = await handle(getattr(self._manager, f"{action or 'list'}_{kind}"), request)
        return reply

    async def _load(self) -> None:
        """Ray's modules are large, so a service loads them only when they are first needed."""
        if self._manager:
            return
        try:
            aggregator = await asyncio.to_thread(importlib.import_module, "ray.dashboard.state_aggregator")
        except ImportError as error:
            raise DuettoError('Ray\'s state API needs `pip install "ray[default]"` where the service runs') from error
        if not self._manager:
            gcs = self._gcs or ray._private.worker.global_worker.gcs_client  # type: ignore[attr-defined]
            source = aggregator.StateDataSourceClient(create_gcs_channel(gcs.address, aio=True), gcs)
            self._manager = aggregator.StateAPIManager(source, ThreadPoolExecutor(1))
