"""The core's view of a `JobSpec`."""

import os
import zlib
from functools import lru_cache
from itertools import chain

from msgspec import structs

from duetto.platform.api import limits
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.specs import check_count, check_names, check_range, check_words, node_names
from duetto.platform.core.jobs import Job, Request, Share
from duetto.platform.errors import InputError
from duetto.platform.units import MILLI

DEFAULT_RETRY_DELAY = 5.0
_ORDERING = {"priority", "held", "singleton"}


def core_job(spec: pb.JobSpec, job_id: int, user: str, submitted: float, tasks: int) -> Job:
    """Its dependencies are left out, since they take a look at the store."""
    program = program_of(spec)
    return Job(
        id=job_id,
        request=_with_alternatives(spec) if spec.alternatives else _request_of(spec.resources),
        submitted=submitted,
        user=user,
        name=os.fsdecode(spec.name) or program,
        program=program,
        priority=spec.priority,
        limit=spec.time_limit or None,
        estimate=spec.estimate or None,
        speeds=tuple(sorted(spec.speeds.items())) if spec.speeds else (),
        retries=spec.retries,
        retry_delay=spec.retry_delay if spec.HasField("retry_delay") else DEFAULT_RETRY_DELAY,
        preemptible=spec.preemptible,
        resumable=spec.resumable,
        held=spec.held,
        tasks=tasks,
        throttle=spec.array.throttle if tasks else 0,
        earliest_start=spec.not_before or None,
        singleton=spec.singleton,
        renewable=spec.requeue_at_limit,
        retry_lost_only=spec.retry_lost_only,
    )


def with_changes(job: Job, old: pb.JobSpec, new: pb.JobSpec) -> Job:
    """A copy of a job or a task, with what differs between two of its specs. What orders jobs is left as it is."""
    before, after = (structs.asdict(core_job(spec, 0, "", 0, 0)) for spec in (old, new))
    differing = {field: value for field, value in after.items() if value != before[field]}
    return structs.replace(job, **{field: differing[field] for field in differing.keys() - _ORDERING})


def program_of(spec: pb.JobSpec) -> str:
    """Commands that differ only in their numbers, such as seeds, count as one program."""
    text = b" ".join(spec.command) + spec.script
    return f"{zlib.crc32(text.translate(None, b'0123456789')):08x}"


def as_run(spec: pb.JobSpec, share: Share) -> pb.JobSpec | pb.Alternative:
    """The command and resources of the attempt that was given this share."""
    return next((each for each in spec.alternatives if _request_of(each.resources).is_met_by(share)), spec)


def _with_alternatives(spec: pb.JobSpec) -> Request:
    alternatives = tuple(_request_of(each.resources) for each in spec.alternatives)
    return structs.replace(alternatives[0], alternatives=alternatives)


def _request_of(resources: pb.Resources) -> Request:
    return _request(resources.SerializeToString(deterministic=True))


@lru_cache(maxsize=1024)  # A million waiting jobs share a few requests.
def _request(serialised: bytes) -> Request:
    wanted = pb.Resources.FromString(serialised)
    nodes = wanted.nodes if wanted.HasField("nodes") else 1
    cpus = wanted.cpus if wanted.HasField("cpus") else 1
    check_range("nodes", nodes, 1, 1e9)
    check_range("cpus", cpus, 1 / MILLI, 1e9)
    for field in ("memory", "gpu_memory", "fpgas", "cpu_units", "npus"):
        check_range(field.replace("_", " "), getattr(wanted, field), 0, 2**62)
    if wanted.gpus:
        check_range("gpus", wanted.gpus, 1 / MILLI, 1e9)
    if wanted.gpus > 1 and not wanted.gpus.is_integer():
        raise InputError(f"gpus is {wanted.gpus:g}; ask for a part of one GPU, or for whole GPUs")
    if wanted.gpu_memory and not wanted.gpus:
        raise InputError("GPU memory is asked for, but no GPU")
    if wanted.bitstream and not wanted.fpgas:
        raise InputError("a bitstream is given, but no FPGA is asked for")
    check_words("the bitstream's path", [wanted.bitstream.encode()], 4096)
    for field in ("models", "labels", "hosts", "excluded_hosts"):
        check_count(field, getattr(wanted, field), limits.CHOICES)
    check_names("a model or label", chain(wanted.models, *wanted.labels.items()))
    return Request(
        nodes=nodes,
        millicpus=round(cpus * MILLI),
        memory=wanted.memory,
        milligpus=round(wanted.gpus * MILLI),
        gpu_memory=wanted.gpu_memory,
        fpgas=wanted.fpgas,
        cpu_units=wanted.cpu_units,
        npus=wanted.npus,
        bitstream=wanted.bitstream or None,
        models=tuple(sorted(set(wanted.models))),
        labels=tuple(sorted(wanted.labels.items())),
        hosts=tuple(sorted(node_names(wanted.hosts))),
        excluded_hosts=tuple(sorted(node_names(wanted.excluded_hosts))),
        exclusive=wanted.exclusive,
        device=wanted.device if wanted.HasField("device") else None,
    )
