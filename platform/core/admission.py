"""Refuses, by name, a job that could never run, or a change that cannot be made."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import structs

from duetto.platform.core.accounts import Quotas, format_amount
from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.layout import SiteLayout
from duetto.platform.core.rules import Rules
from duetto.platform.core.state import Entry, State
from duetto.platform.errors import InputError
from duetto.platform.units import MILLI, format_duration, format_size

LONGEST_TIME = 300 * 365 * 86400.0
SLOWEST, FASTEST = 1e-6, 1e6  # beyond these, the arithmetic of policies would overflow

_FIXED_FIELDS = {
    "request": "the resources or nodes",
    "speeds": "the speeds",
    "after": "the dependencies",
    "singleton": "the dependencies",
    "resumable": "the way of stopping",
    "preemptible": "the way of stopping",
}
FIXED_WHILE_RUNNING = frozenset(_FIXED_FIELDS)
_IDENTITY = ("id", "user", "submitted", "tasks", "array")

_MOST_NAMED = 12
_KIND_NAMES = {"gpu": "GPU", "fpga": "FPGA", "npu": "NPU", "cpu": "CPU"}


def _listed(names: Iterable[str]) -> str:
    names = sorted(set(names))
    return (", ".join(names[:_MOST_NAMED]) or "none") + (", ..." if len(names) > _MOST_NAMED else "")


def check_numbers(job: Job) -> None:
    times = {"time limit": job.limit, "estimate": job.estimate, "retry delay": job.retry_delay, "restart": job.restart}
    for name, seconds in times.items():
        if seconds and not 0 <= seconds <= LONGEST_TIME:
            raise InputError(f"the {name} must be a finite time of 0 or more, and under 300 years, not {seconds:g} s")
    if job.retries < 0 or job.tasks < 0 or job.throttle < 0:
        raise InputError("retries, tasks and an array's throttle cannot be negative")
    if job.earliest_start is not None and not abs(job.earliest_start) <= 2 * LONGEST_TIME:
        raise InputError("the earliest start must be a time within the next 500 years")
    if job.renewable and not job.resumable:
        raise InputError("only a resumable job can go back in the queue at its time limit")


def check_corresponding(job: Job, other: Job | None, offset: int) -> None:
    """For a dependency on the corresponding tasks of another job, which is None if it has ended."""
    if not job.tasks or (other and not other.tasks):
        raise InputError("a dependency on corresponding tasks is possible only between two arrays")
    if offset < 0 or (other and job.tasks + offset > other.tasks):
        raise InputError("some of the array's tasks have no corresponding task in the array that it depends on")


def changes_between(former: Job, job: Job) -> dict[str, Any]:
    """The fields that a change gives new values."""
    before, after = structs.asdict(former.running_past(None)), structs.asdict(job.running_past(None))
    return {name: value for name, value in after.items() if value != before[name] and name not in _IDENTITY}


def check_change(entry: Entry, has_run: bool, changes: Mapping[str, Any]) -> None:
    """For one job, task or array, without the array's tasks."""
    job = entry.job
    if entry.attempt and (fixed := next((name for name in _FIXED_FIELDS if name in changes), None)):
        raise InputError(f"cannot change {_FIXED_FIELDS[fixed]} of job {job.id} while it runs")
    if job.array is not None and not changes.keys().isdisjoint(("after", "singleton", "throttle")):
        raise InputError(f"dependencies and the throttle belong to the whole array, job {job.array}")
    if "after" in changes:
        if has_run:
            raise InputError(f"cannot change the dependencies of job {job.id}, which has already run")
        if any(each.on == "task" for each in set(changes["after"]).symmetric_difference(job.after)):
            raise InputError("a dependency on corresponding tasks cannot be added or removed after submission")
        if later := next((each for each in changes["after"] if each.job >= job.id), None):
            raise InputError(f"job {job.id} can depend only on earlier jobs, not on job {later.job}")


def check_new_limit(state: State, entry: Entry, limit: float | None) -> None:
    """A running job may not be given more time if it could then run into maintenance."""
    if entry.attempt is None or (limit or math.inf) <= (entry.job.limit or math.inf):
        return
    run = entry.attempt.run
    longest = structs.replace(run, job=structs.replace(run.job, limit=limit)).limit or math.inf
    for pool in state.pools_of(run):
        window = state.maintenance.next_on(pool.machine)
        if window and run.started + run.setup + longest > window.begins:
            when = (
                f"begins in {format_duration(window.begins - state.now)}" if window.begins > state.now else "has begun"
            )
            raise InputError(
                f"with that limit, job {run.job.id} could run into {window.description} on {pool.machine.name}, "
                f"which {when}"
            )


def check_rules(rules: Rules, former: Rules, layout: SiteLayout) -> None:
    """Only what has changed is checked, since a node that an old rule names may have left."""
    for name, window in rules.maintenance.items():
        if window != former.maintenance.get(name) and (unknown := window.hosts - layout.hosts.keys()):
            known = _listed(layout.hosts)
            raise InputError(f"maintenance {name!r} names the unknown node {min(unknown)!r}; the cluster has: {known}")
    models = {pool.site.model for pool in layout.pools if pool.kind == "gpu"}
    for name, quota in rules.quotas.items():
        if quota != former.quotas.get(name) and (missing := quota.gpu_models.keys() - models):
            known = _listed(models)
            raise InputError(
                f"the quota {name!r} names the unknown GPU model {min(missing)!r}; the cluster has: {known}"
            )


def check_quota(job: Job, quotas: Quotas, layout: SiteLayout) -> None:
    account, request = quotas.account(job.user), job.request
    if account is None:
        return

    def complaint(amounts: Iterable[int]) -> str | None:
        for resource, amount, most in zip(account.resources, amounts, account.ceiling, strict=False):
            if amount > most:
                asked, allowed = format_amount(resource, amount), format_amount(resource, most)
                return f"{asked}, but the quota {account.name!r} allows at most {allowed}"
        return None

    if cause := complaint(request.totals):
        raise InputError(f"the job asks for {cause}")
    if account.depends_on_site(request):
        allowed = set()
        for site in layout.speeds(job, layout.suited(request)).nonzero()[0].tolist():
            if refusal := complaint(account.amounts_like(request, layout.pools[site])):
                cause = refusal
            else:
                allowed.add(layout.pools[site].machine)
            if len(allowed) >= request.nodes:
                return
        raise InputError(f"the job would hold {cause}")


def check_shape(job: Job, layout: SiteLayout) -> None:
    """Nodes that are away or drained count, since they may come back."""
    request = job.request
    _check_request(request)
    for model, speed in job.speeds:
        if speed and not SLOWEST <= speed <= FASTEST:
            raise InputError(f"the speed on {model} must be 0, or between {SLOWEST:g} and {FASTEST:g}, not {speed:g}")
    if not layout.pools:
        raise InputError("the cluster has no nodes yet")
    _check_names(request, layout)
    suited = layout.suited(request)
    if not suited.any():
        raise InputError(_shortage(request, layout))
    usable = layout.speeds(job, suited) > 0
    if not usable.any():
        models = _listed(layout.pools[site].site.model for site in suited.nonzero()[0])
        raise InputError(f"the job's speed is 0 on every model that could hold it ({models})")
    if request.nodes > 1 and (count := layout.count_machines(usable)) < request.nodes:
        raise InputError(f"the job asks for {request.nodes:,} nodes, but only {count:,} could hold it")


def _check_request(request: Request) -> None:
    amounts = (request.memory, request.milligpus, request.gpu_memory, request.fpgas, request.cpu_units, request.npus)
    if request.nodes < 1:
        raise InputError("a job needs at least one node")
    if request.millicpus < 0 or min(amounts) < 0:
        raise InputError("a job cannot ask for a negative amount")
    if not request.amount:
        raise InputError("a job must ask for some CPU, GPU or FPGA")
    if request.milligpus > MILLI and request.milligpus % MILLI:
        raise InputError(f"ask for whole GPUs or a part of one, not {request.milligpus / MILLI:g} GPUs")
    if request.npus and (request.milligpus or request.fpgas or request.cpu_units):
        raise InputError("a job that asks for NPUs cannot also ask for GPUs, FPGAs or CPU units")
    if request.gpu_memory and not request.milligpus:
        raise InputError("the job asks for GPU memory, but for no GPU")
    if request.bitstream is not None and not request.fpgas:
        raise InputError("the job names a bitstream, but asks for no FPGA")


def _check_names(request: Request, layout: SiteLayout) -> None:
    if request.models:
        models = {layout.pools[site].site.model for site in layout.of_kind(request).nonzero()[0]}
        for model in request.models:
            if model not in models:
                kind = _KIND_NAMES[request.kind]
                raise InputError(f"unknown {kind} model {model!r}; the cluster has: {_listed(models)}")
    for host in request.hosts + request.excluded_hosts:
        if host not in layout.hosts:
            raise InputError(f"unknown node {host!r}; the cluster has: {_listed(layout.hosts)}")
    for label in request.labels:
        if label not in layout.labels:
            known = _listed(map("=".join, layout.labels))
            raise InputError(f"no node has the label {'='.join(label)}; the cluster has: {known}")


def _shortage(request: Request, layout: SiteLayout) -> str:
    """Names the resource that no node has enough of, among those that the job's constraints leave."""
    bare = Request(millicpus=0, labels=request.labels, hosts=request.hosts, excluded_hosts=request.excluded_hosts)
    allowed = {layout.pools[site].machine for site in layout.suited(bare).nonzero()[0]}
    if not allowed:
        if request.excluded_hosts:
            return "the job excludes every node that it could use"
        return "no node has all the labels and names that the job asks for"
    which = "node" if len(allowed) == layout.count_machines(layout.known) else "node that it may use"
    main = [
        pool
        for pool in map(layout.pools.__getitem__, layout.of_kind(request).nonzero()[0])
        if pool.machine in allowed and (not request.models or pool.site.model in request.models)
    ]
    if request.milligpus > MILLI and main and all(layout.is_mig[pool.index] for pool in main):
        return "a job can use only one MIG instance on each node, because CUDA shows a process only one"
    if request.milligpus > MILLI:
        main = [pool for pool in main if not layout.is_mig[pool.index]]
    if request.kind != "cpu" or request.cpu_units:
        devices = f"{_KIND_NAMES[request.kind]}{' unit' if request.kind == 'cpu' else ''}s"
        most = max((pool.site.size for pool in main), default=0)
        if request.amount > most:
            model = f" of model {' or '.join(request.models)}" if request.models else " of one model"
            have = f"more than {most // MILLI}{model}" if most else f"any{model if request.models else ''}"
            return f"the job asks for {format_amount(devices, request.amount)}, but no {which} has {have}"
        main = [pool for pool in main if pool.site.size >= request.amount]
        which = f"{which} with such {devices}"
    if request.gpu_memory > (most := max((pool.memory for pool in main), default=0)):
        asked = format_size(request.gpu_memory)
        return f"the job asks for {asked} of GPU memory, but no GPU that it may use has more than {format_size(most)}"
    rooms = [pool.machine.capacity for pool in main]
    for resource, amount, have_each in (
        ("CPUs", request.millicpus, [room.cpus for room in rooms]),
        ("memory", request.memory, [room.memory for room in rooms]),
        ("FPGAs", request.fpgas * MILLI, [room.whole("fpga") * MILLI for room in rooms]),
        ("CPU units", request.cpu_units * MILLI, [room.whole("cpu") * MILLI for room in rooms]),
    ):
        if amount > (most := max(have_each, default=0)):
            asked, have = format_amount(resource, amount), format_amount(resource, most)
            return f"the job asks for {asked}, but no {which} has more than {have}"
    return f"no single node has {describe(structs.replace(request, nodes=1))} together"


def describe(request: Request) -> str:
    """The request in words, such as `2 GPUs (v100), 4 CPUs`."""
    parts = [
        format_amount(resource, amount)
        for resource, amount in (
            ("GPUs", request.milligpus),
            ("FPGAs", request.fpgas * MILLI),
            ("NPUs", request.npus * MILLI),
            ("CPU units", request.cpu_units * MILLI),
            ("CPUs", request.millicpus),
            ("memory", request.memory),
        )
        if amount
    ]
    if request.models:
        parts[0] += f" ({' or '.join(request.models)})"
    if request.gpu_memory:
        parts.insert(1, f"{format_size(request.gpu_memory)} of GPU memory")
    if request.nodes > 1:
        where = f" on each of {request.nodes:,} nodes" + (" of its own" if request.exclusive else "")
    else:
        where = " on a node of its own" if request.exclusive else ""
    return ", ".join(parts) + where
