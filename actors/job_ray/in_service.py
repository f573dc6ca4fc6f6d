"""The service's part in jobs' Ray clusters: it checks requests for one, and cancels the nodes that outlive one."""

import asyncio
import re
from contextlib import suppress

from duetto.actors.job_ray.commands import MOST_JOBS, TAG
from duetto.actors.scheduler.queue import Queue
from duetto.platform.api.access import Caller
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.errors import DuettoError, InputError

_ROUND_SECONDS = 5
_CLUSTER = re.compile(rf"{TAG}([0-9]{{1,18}})\.([0-9]{{1,9}})")
_SERVICE = Caller("the service", admin=True)


def check_ray_cluster(user: str, spec: pb.JobSpec) -> None:
    if not spec.HasField("ray"):
        return
    if not 0 <= spec.ray.max_jobs <= MOST_JOBS:
        raise InputError(f"a Ray cluster may add from 0 to {MOST_JOBS:,} further jobs, not {spec.ray.max_jobs:,}")
    if spec.image:
        raise InputError("a job cannot have both a Ray cluster and an image: Ray's tasks would run outside the image")
    if spec.first_node_only or spec.interactive:
        raise InputError("a job with a Ray cluster cannot be interactive or use only its first node; see `duetto exec`")


async def cancel_orphaned_nodes(queue: Queue) -> None:
    """A running node leaves when its head goes, but a waiting one would keep its place in the queue."""
    wanted = pb.ListRequest(tag_prefix=TAG, states=[pb.PENDING, pb.RUNNING], page_size=MOST_JOBS)
    while True:
        await asyncio.sleep(_ROUND_SECONDS)
        with suppress(DuettoError):  # The store cannot be written now, or a job has just been deleted.
            page = await queue.list_jobs(_SERVICE, wanted)
            wanted.cursor = page.next_cursor
            nodes = {job.id: tuple(map(int, tag.groups())) for job in page.jobs if (tag := _CLUSTER.fullmatch(job.tag))}
            heads = queue.scheduler.queries.jobs(list({head for head, _ in nodes.values()}))
            running = {(row.id, row.attempts) for row in heads.values() if row.state == pb.RUNNING}
            if orphans := [job for job, cluster in nodes.items() if cluster not in running]:
                await queue.cancel(_SERVICE, pb.JobIds(ids=orphans))
