"""Duetto's jobs in Slurm's terms, and the filters that squeue, sacct and scancel share."""

import pwd
import re
import signal
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import groupby
from typing import Any

from duetto.client import Client, JobStatus
from duetto.client.job_options import split_ids
from duetto.client.results import AttemptStatus
from duetto.platform.api.errors import NotFoundError
from duetto.slurm.cluster import WHOLE_CLUSTER, check_cluster_name
from duetto.slurm.messages import CommandError
from duetto.slurm.parsing import Options, listed
from duetto.slurm.ranges import expanded, hosts_text, ranges_text
from duetto.slurm.values import size_text

STATE_CODES = {
    **{"PENDING": "PD", "RUNNING": "R", "COMPLETING": "CG", "COMPLETED": "CD", "CANCELLED": "CA", "FAILED": "F"},
    **{"TIMEOUT": "TO", "NODE_FAIL": "NF", "OUT_OF_MEMORY": "OOM", "PREEMPTED": "PR", "REQUEUED": "RQ"},
    # No job is ever in the rest, but a filter may name them.
    **{"BOOT_FAIL": "BF", "CONFIGURING": "CF", "DEADLINE": "DL", "REQUEUE_FED": "RF", "REQUEUE_HOLD": "RH"},
    **{"RESIZING": "RS", "RESV_DEL_HOLD": "RD", "REVOKED": "RV", "SIGNALING": "SI", "SPECIAL_EXIT": "SE"},
    **{"STAGE_OUT": "SO", "STOPPED": "ST", "SUSPENDED": "S"},
}
ACTIVE = ("pending", "running")
RECENT_SECONDS = 300
"""How long a job that has ended is still listed. This is Slurm's MinJobAge."""

_STATES = {
    **{"pending": "PENDING", "running": "RUNNING", "succeeded": "COMPLETED", "failed": "FAILED"},
    **{"cancelled": "CANCELLED", "timed_out": "TIMEOUT", "out_of_memory": "OUT_OF_MEMORY", "lost": "NODE_FAIL"},
    **{"preempted": "PREEMPTED", "stopped": "PREEMPTED", "requeued": "REQUEUED"},
}
_REASONS = {
    **{"held": "JobHeldUser", "dependency": "Dependency", "singleton": "Dependency", "earliest_start": "BeginTime"},
    **{"backoff": "BeginTime", "throttle": "JobArrayTaskLimit", "quota": "AssocGrpGRES", "resources": "Resources"},
    **{"no_node": "ReqNodeNotAvail", "maintenance": "ReqNodeNotAvail", "preempting": "Resources"},
    **dict.fromkeys(("reservation", "priority", "fair_share", "policy"), "Priority"),
}
_END_REASONS = {"FAILED": "NonZeroExitCode", "TIMEOUT": "TimeLimit", "OUT_OF_MEMORY": "OutOfMemory"}
_CONDITIONS = {"success": "ok", "failure": "notok", "any": "any", "start": "", "corresponding": "corr"}
_ID = re.compile(r"\d{1,18}(_(\d{1,18}|\[[\d,:-]+\]|\*))?", re.ASCII)


class SlurmJob:
    """One line of a listing: a job, one of its earlier `attempt`s, or the waiting tasks of an array."""

    def __init__(self, job: JobStatus, attempt: AttemptStatus | None = None, indices: Sequence[int] = ()) -> None:
        self.job, self._attempt, self._indices = job, attempt, indices
        self.is_waiting = job.state == "pending" and not attempt
        self.run: JobStatus | AttemptStatus = attempt or job
        self.started = None if self.is_waiting else self.run.started
        self.ended = None if self.is_waiting else self.run.ended

    @cached_property
    def resources(self) -> dict[str, Any]:
        return self.job.resources

    @cached_property
    def _metadata(self) -> dict[str, str]:
        return self.job.metadata

    def recorded(self, option: str) -> str:
        """What was kept of the job's options. Only its owner and administrators can see it."""
        return self._metadata.get(f"slurm.{option}", "")

    @property
    def id(self) -> str:
        if self._indices:
            return f"{self.job.array_id}_[{self.index}]"
        return f"{self.job.array_id}_{self.index}" if self.index else self.raw_id

    @property
    def raw_id(self) -> str:
        return str(self.job.array_id if self._indices else self.job.id)

    @property
    def index(self) -> str:
        if self._indices:
            throttle = self.job.array_throttle
            return ranges_text([str(index) for index in self._indices]) + (f"%{throttle}" if throttle else "")
        return "" if self.job.array_index is None else str(self.job.array_index)

    @cached_property
    def state(self) -> str:
        last = self._attempt or (self.job.history[-1] if self.job.state == "failed" and self.job.history else None)
        is_telling = last and (self._attempt or last.outcome in ("out_of_memory", "lost"))
        return _STATES[last.outcome if last and is_telling else self.job.state]

    @property
    def reason(self) -> str:
        if self.is_waiting:
            return "JobHeldUser" if self.job.held else _REASONS.get(self.job.waiting_for, "None")
        return _END_REASONS.get(self.state, "None")

    @property
    def exit(self) -> tuple[int, int]:
        """The exit status, and the signal that ended it."""
        code = 0 if self.is_waiting or not (self._attempt or self.job.done) else self.run.exit_code or 0
        if code in (126, 127) and self.run.reason:  # It could not be started, as when its output's folder is missing.
            return 1, 0
        is_signalled = self.run.reason.startswith("killed by") or self.state not in ("FAILED", "COMPLETED")
        return (0, code - 128) if is_signalled and 128 < code < 128 + signal.NSIG else (code, 0)

    @property
    def exit_text(self) -> str:
        return ":".join(map(str, self.exit))

    @property
    def restarts(self) -> int:
        return max(self.job.attempts - (not self.is_waiting), 0)

    @property
    def elapsed(self) -> float:
        return (self.ended or time.time()) - self.started if self.started else 0

    @property
    def expected_end(self) -> float | None:
        limit = self.job.time_limit
        return self.ended or (self.started + limit if self.started and limit else None)

    @property
    def hosts(self) -> list[str]:
        return [] if self.is_waiting else [share.node for share in self.run.allocation]

    @property
    def nodelist(self) -> str:
        return hosts_text(self.hosts)

    @property
    def nodes(self) -> int:
        return int(self.resources["nodes"] or 1)

    @property
    def cpus(self) -> int:
        return self.nodes * max(1, int(self.resources["cpus"] or 1))

    @property
    def partition(self) -> str:
        return self.recorded("partition") or self.resources["labels"].get("partition", WHOLE_CLUSTER)

    @property
    def gres(self) -> str:
        model = "".join(f"{name}:" for name in self.resources["models"][:1])
        amounts = {kind: self.resources[f"{kind}s"] for kind in ("gpu", "fpga")}
        return ",".join(f"gres:{kind}:{model}{amount:g}" for kind, amount in amounts.items() if amount)

    def tres(self, unit: str = "") -> str:
        amounts = {"billing": self.cpus, "cpu": self.cpus}
        amounts |= {f"gres/{kind}": self.resources[f"{kind}s"] * self.nodes for kind in ("fpga", "gpu")}
        memory = [f"mem={size_text(self.resources['memory'] * self.nodes, unit)}"] * bool(self.resources["memory"])
        return ",".join([*(f"{name}={n:g}" for name, n in amounts.items() if n), *memory, f"node={self.nodes}"])

    @property
    def dependency(self) -> str:
        waits = [f"after{_CONDITIONS[one['on']]}:{one['job']}" for one in self.job.after]
        waits += ["singleton"] * self.job.singleton
        return ",".join(f"{wait}(unfulfilled)" for wait in waits) if self.reason == "Dependency" else ""


@cache
def account_of(user: str) -> pwd.struct_passwd | None:
    with suppress(KeyError, ValueError):
        return pwd.getpwnam(user)
    return None


def uid_of(user: str) -> str:
    """A token's user need not have an account on this machine."""
    account = account_of(user)
    return str(account.pw_uid) if account else user


def own_user(client: Client) -> str:
    return str(client.info()["user"])


def named_states(options: Options, name: str) -> set[str]:
    known = {**{state: state for state in STATE_CODES}, **{code: state for state, code in STATE_CODES.items()}}
    words = [word.upper() for word in listed(options, name)]
    if unknown := [word for word in words if word not in known and word != "ALL"]:
        raise CommandError(f"Invalid job state specified: {unknown[0]:.100}")
    return set(STATE_CODES) if "ALL" in words else {known[word] for word in words}


def job_words(texts: Iterable[str]) -> list[str]:
    """Ids such as `20`, `20_3` and `20_[1-3]`, in the form that the client takes."""
    words = [
        str(word).strip() for word in split_ids([re.sub(r"%\d+]", "]", text.strip(",")) for text in texts if text])
    ]
    if bad := [word for word in words if not _ID.fullmatch(word)]:
        raise CommandError(f"Invalid job id: {bad[0]:.100}")
    return [word.removesuffix("_*") for word in words]


def existing_ids(client: Client, words: Iterable[str]) -> list[int]:
    """Tasks that do not exist are left out, as `Client.jobs` leaves out jobs."""
    ids = []
    for word in words:
        with suppress(NotFoundError):
            ids += client.resolve(word)
    return ids


def matching(client: Client, options: Options, **query: Any) -> Iterator[SlurmJob]:
    """The jobs that the `query` for `Client.jobs` gives, and that pass the usual filters in the options."""
    check_cluster_name(options)
    users, names = _users(client, options), set(listed(options, "name"))
    hosts = set(expanded(options["nodelist"])) if options.get("nodelist") else set()
    wanted = {name: set(listed(options, name)) for name in ("account", "qos", "wckey") if options.get(name)}
    partitions = set(listed(options, "partition"))
    query |= {key: next(iter(values)) for key, values in (("user", users), ("name", names)) if len(values) == 1}
    for status in client.jobs(**query, history=True):
        job = SlurmJob(status)
        if (
            (not users or status.user in users)
            and (not names or status.name in names)
            and (not hosts or hosts & set(job.hosts))
            and (not partitions or partitions & set(job.partition.split(",")))
            and all(job.recorded(name) in values for name, values in wanted.items())
        ):
            yield job


def with_arrays_folded(jobs: Iterable[SlurmJob]) -> Iterator[SlurmJob]:
    """The tasks of an array that have never started become one line, after its other tasks."""
    for array, group in groupby(jobs, key=lambda job: job.job.array_id):
        first, indices = None, []
        for job in group:
            if array and job.is_waiting and not job.job.attempts:
                first = first or job
                indices.append(job.job.array_index or 0)
            else:
                yield job
        if first:
            yield SlurmJob(first.job, indices=indices) if indices[1:] else first


def _users(client: Client, options: Options) -> set[str]:
    users = set()
    for word in listed(options, "user"):
        with suppress(KeyError, OverflowError):
            word = pwd.getpwuid(int(word)).pw_name if word.isdecimal() else word
        users.add(word)
    return {own_user(client)} if "me" in options else users
