"""Whether a policy may stop the jobs that it proposes to, and whether that would make the room that it needs."""

from collections.abc import Container, Sequence

import numpy as np

from duetto.platform.core.jobs import Job, Outcome
from duetto.platform.core.machines import Pool
from duetto.platform.core.policy import StopProposal
from duetto.platform.core.reasons import Reason
from duetto.platform.core.reservations import Reservations
from duetto.platform.core.restrictions import meets_maintenance
from duetto.platform.core.state import Entry, State

INTEGERS = (int, np.integer)


def is_being_stopped(entry: Entry) -> bool:
    return entry.attempt is not None and entry.attempt.stopping is Outcome.STOPPED


def stops_refusal(state: State, proposal: StopProposal, job: Job, served_users: Container[str]) -> Reason | None:
    """`served_users` have had their turn already, so fair share puts their jobs before this one."""
    for job_id in proposal.stops:
        entry = state.entries.get(job_id) if isinstance(job_id, INTEGERS) else None
        if entry is None or not (job_id in state.stoppable or is_being_stopped(entry)):
            return Reason.NOT_STOPPABLE
        if entry.job.priority > job.priority:
            return Reason.PRIORITY
        if entry.job.priority == job.priority and entry.job.user in served_users:
            return Reason.FAIR_SHARE
    return None


def room_refusal(
    state: State, reservations: Reservations, job: Job, pools: Sequence[Pool], stops: Sequence[int]
) -> Reason | None:
    """Whether the job fits once these jobs, and those that are being stopped already, have gone."""
    if state.restricted:
        if any(meets_maintenance(state, job, pool, state.now) for pool in pools):
            return Reason.MAINTENANCE
        if not reservations.quota_allows(job, pools):
            return Reason.QUOTA
    in_the_way = {job.id}
    for pool in pools:
        machine = pool.machine
        in_the_way.update(machine.holdings)
        others = [
            reservation for reservation in reservations.by_machine.get(machine, ()) if reservation.job.id != job.id
        ]
        leaving = {each for each in machine.holdings if each in stops or each in state.stopping}
        room = reservations.room_after(
            machine, [reservation for reservation in others if reservation.preempting], leaving
        )
        if room is None or not room.holds(job.request, pool):
            return Reason.RESOURCES
        reserved = [
            reservation for reservation in others if not reservation.preempting and reservation.urgency >= job.priority
        ]
        if reserved and not all(reservations.ends_in_time(job, pool, reservation) for reservation in reserved):
            room = reservations.room_after(machine, others, leaving)
            if room is None or not room.holds(job.request, pool):
                return Reason.RESERVATION
    return None if in_the_way.issuperset(stops) else Reason.NOT_STOPPABLE
