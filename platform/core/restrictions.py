"""Where a job may not start although there is room: because of maintenance, or a quota that depends on the site."""

import math
from collections.abc import Callable

from duetto.platform.core.accounts import Account
from duetto.platform.core.jobs import Job
from duetto.platform.core.layout import Mask
from duetto.platform.core.machines import Pool
from duetto.platform.core.reasons import Reason
from duetto.platform.core.state import State


def longest_run(state: State, job: Job) -> float:
    """The most seconds for which the job's next attempt could hold its nodes."""
    if not job.limit:
        return math.inf
    seconds, entry = job.limit, state.entries.get(job.id)
    if job.resumable and entry and (entry.history or entry.attempt):
        seconds = max(seconds - (entry.history.used if entry.history else 0.0), 1e-3) + job.restart
    return seconds if job.request.bitstream is None else seconds + state.cluster.layout.longest_setup


def overlapped_window(state: State, job: Job) -> float | None:
    """The job's `Request.runs_past`, if it started now."""
    return state.maintenance.last_begun_before(state.now + longest_run(state, job))


def account_by_site(state: State, job: Job) -> Account | None:
    """The job's account, if what it allows depends on the site."""
    account = state.quotas.account(job.user) if state.quotas else None
    return account if account and account.depends_on_site(job.request) else None


def is_restricted(state: State, job: Job) -> bool:
    """Whether the job's amounts and its `View.speeds` alone cannot tell where it may start."""
    request = job.request
    return request.exclusive or bool(account_by_site(state, job)) or overlapped_window(state, job) != request.runs_past


def meets_maintenance(state: State, job: Job, pool: Pool, start: float) -> bool:
    return pool.machine.closes_at < math.inf and start + longest_run(state, job) > pool.machine.closes_at


def site_refusal(state: State, job: Job, pool: Pool, borrowing: bool) -> Reason | None:
    if meets_maintenance(state, job, pool, state.now):
        return Reason.MAINTENANCE
    account = account_by_site(state, job)
    if account and account.excess(account.amounts_like(job.request, pool), borrowing) is not None:
        return Reason.QUOTA
    return None


def permitted_later(state: State, job: Job, borrowing: bool) -> Callable[[Pool, float], bool] | None:
    """A test of whether the job may start on a site at a given time, for `find_opening`."""
    if not state.restricted:
        return None
    return lambda pool, start: (
        not (meets_maintenance(state, job, pool, start) or site_refusal(state, job, pool, borrowing))
    )


def within_quota(state: State, job: Job, among: Mask, borrowing: bool) -> Mask:
    """Those of these sites on which the job's quota allows it."""
    account = account_by_site(state, job)
    if account is None:
        return among
    request, layout, allowed = job.request, state.cluster.layout, among.copy()
    if request.exclusive:
        for site in among.nonzero()[0].tolist():
            allowed[site] = account.excess(account.amounts_like(request, layout.pools[site]), borrowing) is None
    else:
        for model in layout.models.keys() & account.models:
            example = layout.pools[layout.models[model][0]]
            if account.excess(account.amounts_like(request, example), borrowing) is not None:
                allowed &= ~layout.of_model[model]
    return allowed


def permitted_sites(state: State, job: Job, among: Mask, borrowing: bool) -> Mask:
    """`site_refusal` for many sites at once."""
    if state.maintenance.windows:
        among = among & (state.cluster.closing_times >= state.now + longest_run(state, job))
    return within_quota(state, job, among, borrowing)
