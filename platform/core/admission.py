"""Refuses, by name, a job that could never run."""

from collections.abc import Iterable

from msgspec import structs

from duetto.platform.core.accounts import RESOURCES, Quotas, format_amount
from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.layout import SiteLayout
from duetto.platform.errors import InputError
from duetto.platform.units import MILLI, format_size

LONGEST_TIME = 300 * 365 * 86400.0
SLOWEST, FASTEST = 1e-6, 1e6  # beyond these, products of speeds and times would overflow what policies learn

_MOST_NAMED = 12
_KIND_NAMES = {"gpu": "GPU", "fpga": "FPGA", "cpu": "CPU"}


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


def check_quota(job: Job, quotas: Quotas) -> None:
    if account := quotas.account(job.user):
        for resource, amount, most in zip(RESOURCES, job.request.totals, account.ceiling, strict=True):
            if amount > most:
                asked, allowed = format_amount(resource, amount), format_amount(resource, most)
                raise InputError(f"the job asks for {asked}, but the quota {account.name!r} allows at most {allowed}")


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
    amounts = (request.memory, request.milligpus, request.gpu_memory, request.fpgas, request.cpu_units)
    if request.nodes < 1:
        raise InputError("a job needs at least one node")
    if request.millicpus < 0 or min(amounts) < 0:
        raise InputError("a job cannot ask for a negative amount")
    if not request.amount:
        raise InputError("a job must ask for some CPU, GPU or FPGA")
    if request.milligpus > MILLI and request.milligpus % MILLI:
        raise InputError(f"ask for whole GPUs or a part of one, not {request.milligpus / MILLI:g} GPUs")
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
    for host in request.hosts:
        if host not in layout.hosts:
            raise InputError(f"unknown node {host!r}; the cluster has: {_listed(layout.hosts)}")
    for label in request.labels:
        if label not in layout.labels:
            known = _listed(map("=".join, layout.labels))
            raise InputError(f"no node has the label {'='.join(label)}; the cluster has: {known}")


def _shortage(request: Request, layout: SiteLayout) -> str:
    """Names the resource that no node has enough of, among those that the job's constraints leave."""
    bare = Request(millicpus=0, labels=request.labels, hosts=request.hosts)
    allowed = {layout.pools[site].machine for site in layout.suited(bare).nonzero()[0]}
    if not allowed:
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
    if request.milligpus or request.fpgas or request.cpu_units:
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
    return ", ".join(parts) + (f" on each of {request.nodes:,} nodes" if request.nodes > 1 else "")
