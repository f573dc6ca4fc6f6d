"""`sacct`: lists jobs, including those that have ended."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from duetto.client import Client
from duetto.slurm import CLUSTER
from duetto.slurm.columns import shown
from duetto.slurm.jobs import (
    SlurmJob,
    account_of,
    existing_ids,
    job_words,
    matching,
    named_states,
    uid_of,
    with_arrays_folded,
)
from duetto.slurm.messages import CommandError
from duetto.slurm.parsing import Options, Parser, listed
from duetto.slurm.values import duration_text, moment_text, parse_moment, size_text

PARSER = Parser(
    "[OPTIONS]",
    """A:account|accounts= X:allocations a:allusers array b:brief M:clusters|cluster= delimiter= D:duplicates E:endtime=
    o:format|fields= e:helpformat|help-fields j:jobs= l:long name= noconvert N:nodelist= n:noheader p:parsable
    P:parsable2 r:partition= q:qos= S:starttime= s:state= u:user|uid= units= W:wckey|wckeys=""",
    "L:allclusters c:completion expand-patterns federation local use-local-uid v:verbose whole-hetjob=?",
    {
        "json=? yaml=?": "use `duetto list --all --json`",
        "B:batch-script env-vars": "Duetto does not give a job's script or environment back",
        """x:associations= C:constraints= f:file= F:flags= g:gid|group= I:ncpus= i:nnodes= R:reason= K:timelimit-max=
        k:timelimit-min= T:truncate""": "filter the output of --parsable2 instead",
    },
    lists=("jobs", "format", "name", "state", "user", "account", "partition"),
)
_USUAL = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_BRIEF = "JobID,State,ExitCode"
_LONG = "JobID,JobIDRaw,JobName,Partition,MaxRSS,NTasks,AllocCPUS,Elapsed,State,ExitCode,ReqMem,ReqTRES,AllocTRES"
# Duetto measures none of these. They are empty, as they are in a Slurm that gathers no such data.
_UNMEASURED = """AdminComment AssocID AveCPU AveCPUFreq AveDiskRead AveDiskWrite AvePages AveRSS AveVMSize BlockID
    ConsumedEnergy ConsumedEnergyRaw Container DBIndex Flags Group Layout MaxDiskRead MaxDiskReadNode MaxDiskReadTask
    MaxDiskWrite MaxDiskWriteNode MaxDiskWriteTask MaxPages MaxPagesNode MaxPagesTask MaxRSSNode MaxRSSTask MaxVMSize
    MaxVMSizeNode MaxVMSizeTask McsLabel MinCPU MinCPUNode MinCPUTask QOSRAW ReqCPUFreq ReqCPUFreqGov ReqCPUFreqMax
    ReqCPUFreqMin Reservation ReservationId ResvCPU ResvCPURAW SubmitLine SystemComment SystemCPU TRESUsageInAve
    TRESUsageInMax TRESUsageInMaxNode TRESUsageInMaxTask TRESUsageInMin TRESUsageInMinNode TRESUsageInMinTask
    TRESUsageInTot TRESUsageOutAve TRESUsageOutMax TRESUsageOutMaxNode TRESUsageOutMaxTask TRESUsageOutMin
    TRESUsageOutMinNode TRESUsageOutMinTask TRESUsageOutTot UserCPU WCKeyID"""

Value = Callable[[SlurmJob], object]


class _Field(NamedTuple):
    """A negative width aligns to the left. `of_batch` gives the value on the line of the batch step, if it differs."""

    title: str
    width: int
    value: Value
    of_batch: Value | None = None


def _nothing(_: SlurmJob) -> str:
    return ""


def _state(job: SlurmJob) -> str:
    """Slurm says who cancelled a job. Duetto does not record that, so it names the owner."""
    return f"CANCELLED by {uid_of(job.job.user)}" if job.state == "CANCELLED" else job.state


def _cpu_time(job: SlurmJob) -> str:
    seconds = job.run.cpu_seconds or 0
    return f"{int(seconds // 60):02}:{seconds % 60:06.3f}" if 0 < seconds < 3600 else duration_text(seconds)


def _waited(job: SlurmJob) -> str:
    return duration_text(job.started - job.job.submitted) if job.started else ""


def _fields(options: Options) -> list[_Field]:
    unit = options.get("units", "M" * ("noconvert" in options)).upper()
    if unit not in ("", *"KMGTP"):
        raise CommandError(f"Invalid unit type {unit:.100}; choose from K, M, G, T and P")
    return [
        _Field("Account", 10, lambda j: j.recorded("account")),
        *(_Field(title, 10, lambda j: j.cpus) for title in ("AllocCPUS", "NCPUS")),
        _Field("AllocNodes", 10, lambda j: len(j.hosts)),
        _Field("AllocTRES", 10, lambda j: j.tres(unit) if j.hosts else ""),
        _Field("Cluster", 10, lambda _: CLUSTER),
        _Field("Comment", 14, lambda j: j.recorded("comment"), _nothing),
        _Field("Constraints", 19, lambda j: j.recorded("constraint"), _nothing),
        _Field("CPUTime", 10, lambda j: duration_text(int(j.elapsed) * j.cpus)),
        _Field("CPUTimeRAW", 10, lambda j: int(j.elapsed) * j.cpus),
        _Field("DerivedExitCode", 15, lambda j: j.exit_text, _nothing),
        _Field("Elapsed", 10, lambda j: duration_text(j.elapsed)),
        _Field("ElapsedRaw", 10, lambda j: int(j.elapsed)),
        _Field("Eligible", 19, lambda j: moment_text(j.job.eligible)),
        _Field("End", 19, lambda j: moment_text(j.ended)),
        _Field("ExitCode", 8, lambda j: j.exit_text),
        _Field("GID", 6, lambda j: account.pw_gid if (account := account_of(j.job.user)) else "", _nothing),
        _Field("JobID", -12, lambda j: j.id, lambda j: f"{j.id}.batch"),
        _Field("JobIDRaw", -12, lambda j: j.raw_id, lambda j: f"{j.raw_id}.batch"),
        _Field("JobName", 10, lambda j: j.job.name, lambda _: "batch"),
        _Field(
            "MaxRSS", 10, _nothing, lambda j: size_text(j.run.peak_memory, unit or "K") if j.run.peak_memory else ""
        ),
        _Field("NNodes", 8, lambda j: j.nodes),
        _Field("NodeList", 15, lambda j: j.nodelist or "None assigned"),
        _Field("NTasks", 8, _nothing, lambda _: 1),
        _Field("Partition", 10, lambda j: j.partition, _nothing),
        *(_Field(title, 10, _waited, _nothing) for title in ("Planned", "Reserved")),
        _Field("Priority", 10, lambda j: j.job.priority, _nothing),
        _Field("QOS", 10, lambda j: j.recorded("qos"), _nothing),
        _Field("Reason", 22, lambda j: j.reason, _nothing),
        _Field("ReqCPUS", 8, lambda j: j.cpus),
        _Field("ReqMem", 10, lambda j: size_text(j.resources["memory"] * j.nodes, unit), _nothing),
        _Field("ReqNodes", 8, lambda j: j.nodes),
        _Field("ReqTRES", 10, lambda j: j.tres(unit), _nothing),
        _Field("Restarts", 8, lambda j: j.restarts, _nothing),
        _Field("Start", 19, lambda j: moment_text(j.started, "None" if j.ended else "Unknown")),
        _Field("State", 10, _state, lambda j: "CANCELLED" if j.state == "TIMEOUT" else j.state),
        _Field("StdErr", 20, lambda j: j.job.error, _nothing),
        _Field("StdOut", 20, lambda j: j.job.output, _nothing),
        _Field("Submit", 19, lambda j: moment_text(j.job.submitted)),
        _Field("Suspended", 10, lambda _: duration_text(0)),
        _Field("Timelimit", 10, lambda j: duration_text(j.job.time_limit), _nothing),
        _Field("TimelimitRaw", 10, lambda j: math.ceil((j.job.time_limit or 0) / 60) or "UNLIMITED", _nothing),
        _Field("TotalCPU", 10, _cpu_time),
        _Field("UID", 6, lambda j: uid_of(j.job.user), _nothing),
        _Field("User", 9, lambda j: j.job.user, _nothing),
        _Field("WCKey", 10, lambda j: j.recorded("wckey"), _nothing),
        _Field("WorkDir", 20, lambda j: j.job.directory, _nothing),
        *(_Field(title, 10, _nothing) for title in _UNMEASURED.split()),
    ]


def run(words: list[str]) -> None:
    options = PARSER.parse_only_options(words)
    if "helpformat" in options:
        print("\n".join(sorted(field.title for field in _fields(options))))
        return
    columns = _columns(options)
    is_parsable = "parsable" in options or "parsable2" in options
    separator = options.get("delimiter", "|") if is_parsable else " "
    end = "\n" if "parsable2" in options else f"{separator}\n"

    def write(cells: list[object]) -> None:
        texts = [shown(cell) for cell in cells]
        fitted = texts if is_parsable else map(_fitted, texts, (column.width for column in columns))
        sys.stdout.write(separator.join(fitted) + end)

    with Client() as client:
        lines = list(_lines(client, options))
    if "noheader" not in options:
        write([column.title if is_parsable else column.title[: abs(column.width)] for column in columns])
        if not is_parsable:
            write(["-" * abs(column.width) for column in columns])
    for job, is_batch in lines:
        write([((is_batch and column.of_batch) or column.value)(job) for column in columns])


def _columns(options: Options) -> list[_Field]:
    fields, columns = _fields(options), []
    preset = _BRIEF if "brief" in options else _LONG if "long" in options else ""
    wanted = f"{preset},{options.get('format', '')}".strip(",") or os.environ.get("SACCT_FORMAT") or _USUAL
    for item in wanted.replace(",", " ").split():
        name, _, width = item.lower().partition("%")
        begins = [field for field in fields if field.title.lower().startswith(name)]
        found = fields if name == "all" else [f for f in begins if f.title.lower() == name] or begins[:1]
        if not found or not re.fullmatch(r"(-?[0-9]{1,4})?", width):
            raise CommandError(f'Invalid field requested: "{item:.100}"')
        columns += [field._replace(width=int(width or 0) or field.width) for field in found]
    return columns


def _fitted(text: str, width: int) -> str:
    text = text if len(text) <= abs(width) else text[: abs(width) - 1] + "+"
    return text.rjust(width) if width > 0 else text.ljust(-width)


def _lines(client: Client, options: Options) -> Iterator[tuple[SlurmJob, bool]]:
    """Each job, and then whether the line is that of its batch step. That is the only step that is recorded."""
    asked = [part.partition(".") for part in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", options.get("jobs", ""))]
    whole = set(existing_ids(client, job_words(word for word, _, step in asked if not step)))
    only_batch = set(existing_ids(client, job_words(word for word, _, step in asked if step == "batch"))) - whole
    start = options.get("starttime") or ("" if asked else "today")
    since = parse_moment(start, "starttime", past=True) if start else 0
    until = parse_moment(options["endtime"], "endtime", past=True) if "endtime" in options else math.inf
    states = named_states(options, "state")
    if not (asked or listed(options, "user") or "allusers" in options or (info := client.info())["admin"]):
        options = {**options, "user": info["user"]}
    found = matching(client, options, ids=sorted(whole | only_batch) if asked else None, since=since, reasons=True)
    jobs = (job for job in found if job.job.submitted <= until)
    for latest in jobs if "array" in options else with_arrays_folded(jobs):
        status = latest.job
        earlier = status.history[: None if latest.is_waiting else -1] if "duplicates" in options else ()
        for job in (*(SlurmJob(status, attempt) for attempt in earlier), latest):
            if states and job.state not in states:
                continue
            if not {status.id, status.array_id} & only_batch:
                yield job, False
            if job.started and "allocations" not in options and not status.interactive:
                yield job, True
