"""Finds jobs that other users' sweeps keep out, though their own users have had little.

Going first in fair share's order does not help a wide job, because devices come free one at a time and each is taken
again at once. Only a reservation does.
"""

from collections.abc import Iterator
from itertools import islice

from duetto.platform.core.accounts import Usage
from duetto.platform.core.jobs import Job
from duetto.platform.core.state import Entry, State

_MANY_TIMES = 10  # the others must have used this many times as much as the waiting user
_MOST_PRIORITIES, _MOST_USERS, _MOST_SITES = 4, 16, 32  # looked at in one search


def kept_out(state: State, usage: Usage) -> Iterator[Entry]:
    """The oldest waiting job of each user who holds nothing, if it is kept out in this way."""
    for priority in sorted(state.ready.levels, reverse=True)[:_MOST_PRIORITIES]:
        level = state.ready.levels[priority]
        if len(level) > 1:
            usages = {user: usage.per_weight(user, state.now, state.typical_runtime) for user in level}
            idle = sorted((user for user in level if not usage.runs(user)), key=usages.__getitem__)
            for user in islice(idle, _MOST_USERS):
                least = usages[user] * _MANY_TIMES
                rivals = {other for other in level if usages[other] > least and usage.runs(other)}
                job = next(level[user].by_arrival())
                if rivals and _is_kept_out(state, job, rivals):
                    yield state.entries[job.id]


def _is_kept_out(state: State, job: Job, rivals: set[str]) -> bool:
    """Whether several jobs of these users hold most of the devices that the job could use."""
    cluster = state.cluster
    sites = cluster.job_sites(job).speeds.nonzero()[0]
    held = capacity = jobs = 0
    for site in sites[:: len(sites) // _MOST_SITES + 1].tolist():
        pool = cluster.pools[site]
        capacity += pool.site.size
        for other_id, (other_pool, _) in pool.machine.holdings.items():
            other = state.running[other_id].job
            if other.user in rivals and (other_pool is pool or not pool.numbers):
                held += other.request.amount if pool.numbers else other.request.millicpus
                jobs += 1
    return jobs > 1 and 2 * held > capacity
