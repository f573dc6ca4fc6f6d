"""`squeue`: lists the jobs that wait or run."""

import math
import os
import time
from collections.abc import Callable

from duetto.client import Client
from duetto.slurm import CLUSTER
from duetto.slurm.columns import Field, Table
from duetto.slurm.jobs import (
    ACTIVE,
    RECENT_SECONDS,
    STATE_CODES,
    SlurmJob,
    existing_ids,
    job_words,
    matching,
    named_states,
    uid_of,
    with_arrays_folded,
)
from duetto.slurm.messages import CommandError
from duetto.slurm.parsing import Options, Parser
from duetto.slurm.ranges import hosts_text
from duetto.slurm.values import duration_text, moment_text, size_text

PARSER = Parser(
    "[OPTIONS]",
    """A:account|accounts= r:array M:clusters|cluster= o:format= O:Format= i:iterate= j:jobs|job=? l:long me n:name=
    noconvert h:noheader w:nodelist|nodes|node= p:partition|partitions= q:qos= S:sort= start t:states= u:user|users=""",
    "a:all array-unique federation hide local only-job-state P:priority sibling v:verbose",
    {
        "json=? yaml=?": "use `duetto list --json`",
        "s:steps|step=?": "Duetto does not record steps",
        "L:licenses= R:reservation=": "Duetto has neither licences nor advance reservations",
    },
)
_USUAL = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_WITH_START = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
_NULL = "(null)"


def _recorded(option: str) -> Callable[[SlurmJob], str]:
    return lambda job: job.recorded(option) or _NULL


def _time_left(job: SlurmJob) -> float | None:
    return job.job.time_limit and job.job.time_limit - job.elapsed


def _fields(client: Client, options: Options) -> list[Field[SlurmJob]]:
    def start(job: SlurmJob) -> float | None:
        """Forecasts take a call for each job, so they are made only for --start."""
        if job.is_waiting and "start" in options:
            return client.why(job.job.id)["expected_start"] or job.job.not_before
        return job.job.not_before if job.is_waiting else job.started

    unit = "M" * ("noconvert" in options)
    return [
        Field("a", "Account", "ACCOUNT", _recorded("account")),
        Field("A", "JobID", "JOBID", lambda j: int(j.raw_id)),
        Field("b", "tres-per-node Gres", "TRES_PER_NODE", lambda j: j.gres or "N/A"),
        Field("B", "BatchHost", "EXEC_HOST", lambda j: j.hosts[0] if j.hosts else "n/a"),
        Field("c", "MinCpus", "MIN_CPUS", lambda j: j.cpus // j.nodes),
        Field("C", "NumCPUs", "CPUS", lambda j: j.cpus),
        Field("d", "MinTmpDisk", "MIN_TMP_DISK", lambda _: 0),
        Field("D", "NumNodes", "NODES", lambda j: j.nodes),
        Field("e", "EndTime", "END_TIME", lambda j: moment_text(j.expected_end, "N/A"), lambda j: j.expected_end),
        Field("E", "Dependency", "DEPENDENCY", lambda j: j.dependency or _NULL),
        Field("f", "Feature", "FEATURES", _recorded("constraint")),
        Field("F", "ArrayJobID", "ARRAY_JOB_ID", lambda j: j.job.array_id or j.job.id),
        Field("h", "OverSubscribe", "OVER_SUBSCRIBE", lambda j: "NO" if j.resources["exclusive"] else "OK"),
        Field("i", "JobArrayID", "JOBID", lambda j: j.id, lambda j: j.job.id),
        Field("j", "Name", "NAME", lambda j: j.job.name),
        Field("k", "Comment", "COMMENT", _recorded("comment")),
        Field("K", "ArrayTaskID", "ARRAY_TASK_ID", lambda j: j.index or "N/A"),
        Field(
            "l",
            "TimeLimit",
            "TIME_LIMIT",
            lambda j: duration_text(j.job.time_limit, short=True),
            lambda j: j.job.time_limit or math.inf,
        ),
        Field("L", "TimeLeft", "TIME_LEFT", lambda j: duration_text(_time_left(j), short=True), _time_left),
        Field(
            "m",
            "MinMemory",
            "MIN_MEMORY",
            lambda j: size_text(j.resources["memory"], unit),
            lambda j: j.resources["memory"],
        ),
        Field("M", "TimeUsed", "TIME", lambda j: duration_text(j.elapsed, short=True), lambda j: j.elapsed),
        Field("n", "ReqNodes", "REQ_NODES", lambda j: hosts_text(j.resources["hosts"])),
        Field("N", "NodeList", "NODELIST", lambda j: j.nodelist),
        Field("o", "Command", "COMMAND", _recorded("command")),
        Field("p", "Priority", "PRIORITY", lambda j: j.job.priority),
        Field("P", "Partition", "PARTITION", lambda j: j.partition),
        Field("q", "QOS", "QOS", _recorded("qos")),
        Field("Q", "PriorityLong", "PRIORITY", lambda j: j.job.priority),
        Field("r", "Reason", "REASON", lambda j: j.reason),
        Field(
            "R",
            "ReasonList",
            "NODELIST(REASON)",
            lambda j: j.nodelist if j.reason == "None" and j.hosts else f"({j.reason})",
        ),
        Field("S", "StartTime", "START_TIME", lambda j: moment_text(start(j), "N/A"), lambda j: start(j) or math.inf),
        Field("t", "StateCompact", "ST", lambda j: STATE_CODES[j.state]),
        Field("T", "State", "STATE", lambda j: j.state),
        Field("u", "UserName", "USER", lambda j: j.job.user),
        Field("U", "UserID", "UID", lambda j: uid_of(j.job.user)),
        Field("v", "Reservation", "RESERVATION", lambda _: _NULL),
        Field("V", "SubmitTime", "SUBMIT_TIME", lambda j: moment_text(j.job.submitted), lambda j: j.job.submitted),
        Field("w", "WCKey", "WCKEY", _recorded("wckey")),
        Field("W", "Licenses", "LICENSES", lambda _: _NULL),
        Field("x", "ExcNodes", "EXC_NODES", lambda j: hosts_text(j.resources["excluded_hosts"])),
        Field("y", "Nice", "NICE", lambda j: -j.job.priority),
        Field("Y", "SchedNodes", "SCHEDNODES", lambda _: _NULL),
        Field("Z", "WorkDir", "WORK_DIR", lambda j: j.job.directory),
        Field("", "Cluster", "CLUSTER", lambda _: CLUSTER),
        Field("", "cpus-per-task", "CPUS_PER_TASK", lambda j: j.recorded("cpus-per-task") or 1),
        Field("", "exit_code", "EXIT_CODE", lambda j: j.exit[0] << 8 | j.exit[1]),
        Field("", "NumTasks", "TASKS", lambda j: j.recorded("ntasks") or j.nodes),
        Field("", "RestartCnt", "RESTART_COUNT", lambda j: j.restarts),
        Field("", "StdErr", "STDERR", lambda j: j.job.error or j.job.output),
        Field("", "StdOut", "STDOUT", lambda j: j.job.output),
        Field("", "tres-alloc tres", "TRES_ALLOC", lambda j: j.tres(unit)),
    ]


def run(words: list[str]) -> None:
    options, others = PARSER.parse(words, mixed=True)
    if "jobs" in options and not options["jobs"] and others:  # Slurm takes `-j 20` as well as `-j20`.
        options["jobs"] = others.pop(0)
    if others:
        raise CommandError(f"Unrecognized option: {others[0]:.100}")
    PARSER.checked(options)
    for name in ("account", "partition", "qos", "sort", "states"):
        options.setdefault(name, os.environ.get(f"SQUEUE_{name.upper()}", ""))
    options.setdefault("user", os.environ.get("SQUEUE_USERS", ""))
    order = options["sort"] or ("S" if "start" in options else "P,t,-p,i")
    with Client() as client:
        table = Table(_fields(client, options), *_formats(options))
        table.show(lambda: table.sorted(_jobs(client, options), order), options)


def _formats(options: Options) -> tuple[str, str | None]:
    if "format" in options or "Format" in options:
        return options.get("format", ""), options.get("Format")
    if "start" in options or "long" in options:
        return _WITH_START if "start" in options else _LONG, None
    return os.environ.get("SQUEUE_FORMAT", _USUAL), os.environ.get("SQUEUE_FORMAT2")


def _jobs(client: Client, options: Options) -> list[SlurmJob]:
    states = named_states(options, "states") or {"PENDING", *["RUNNING"] * ("start" not in options)}
    words = job_words([options.get("jobs", "")])
    ids = existing_ids(client, words) if words else None
    since = time.time() - RECENT_SECONDS
    if len(words) == 1 and not any(client.jobs(ids=ids, since=since, limit=1)):  # Tools wait for this to fail.
        raise CommandError("Invalid job id specified", prefix="slurm_load_jobs error: ")
    query = {"since": since} if states - {"PENDING", "RUNNING"} else {"states": ACTIVE}
    jobs = (job for job in matching(client, options, ids=ids, reasons=True, **query) if job.state in states)
    return list(jobs if "array" in options else with_arrays_folded(jobs))
