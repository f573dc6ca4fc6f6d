"""The changes that `scontrol` makes: hold, release, requeue and update."""

from typing import Any

from duetto.client import Client, JobStatus
from duetto.client.own_signals import ignore_inside_job
from duetto.slurm.cluster import cluster_nodes
from duetto.slurm.jobs import ACTIVE, SlurmJob, existing_ids, job_words, matching
from duetto.slurm.messages import CommandError
from duetto.slurm.parsing import Options
from duetto.slurm.submission import CONDITIONS, dependencies, placement, priority, stored
from duetto.slurm.values import parse_moment, parse_time_limit, whole_number

# Each of these fields means what an option of sbatch does.
_OPTIONS = {
    **{"account": "account", "comment": "comment", "qos": "qos", "wckey": "wckey", "requeue": "requeue"},
    **{"jobname": "job-name", "name": "job-name", "timelimit": "time", "nice": "nice", "priority": "priority"},
    **{"starttime": "begin", "eligibletime": "begin", "dependency": "dependency", "arraytaskthrottle": "throttle"},
    **{"partition": "partition", "features": "constraint", "reqnodelist": "nodelist", "excnodelist": "exclude"},
}
_RECORDED = ("account", "comment", "constraint", "partition", "qos", "requeue", "wckey")
_PLACING = ("partition", "constraint", "nodelist", "exclude")


def change_state(client: Client, command: str, words: list[str]) -> None:
    ids, jobs = _named_jobs(client, words)
    if command == "release":
        client.release([job.id for job in jobs if job.state == "pending"] if len(jobs) == 1 else ids)
    elif command in ("hold", "uhold"):
        client.hold(ids)
    else:
        if refusing := [job for job in jobs if SlurmJob(job).recorded("requeue") == "0"]:
            raise CommandError(f"job {refusing[0].id} cannot be requeued, since it has --no-requeue")
        ignore_inside_job()
        # A job that has had its stop signal asks for this once it has saved its work, and then expects SIGTERM.
        # It will run again anyway, and requeueing it would give up the room that it is being moved to.
        saved = [job.id for job in jobs if job.resumable and job.state == "running" and job.history[-1].reason]
        if len(saved) < len(jobs) or command == "requeuehold":
            client.requeue(ids, hold=command == "requeuehold")
        if saved:
            client.signal(saved, "TERM", to="all")


def update(client: Client, words: list[str]) -> None:
    if words[1:] and "=" not in words[0]:  # as in `update job 20`
        words = [f"{words[0]}={words[1]}", *words[2:]]
    fields = {key.lower(): value for key, _, value in (word.partition("=") for word in words)}
    for key in ("timelimit+", "timelimit-"):
        if key in fields:
            fields["timelimit"] = key[-1] + fields.pop(key)
    if nodes := fields.pop("nodename", "") or fields.pop("node", ""):
        return _update_nodes(client, nodes, fields)
    if not (named := fields.pop("jobid", "") or fields.pop("job", "")):
        raise CommandError("update needs JobId=ID or NodeName=NODES")
    if unknown := fields.keys() - _OPTIONS.keys():
        raise CommandError(f"a job's {min(unknown):.100} cannot be updated; choose from {', '.join(_OPTIONS)}")
    options = {_OPTIONS[key]: value for key, value in fields.items()}
    for word in job_words([named]):
        ids, jobs = _named_jobs(client, [word])
        client.update(ids, **_changes(client, options, SlurmJob(next((j for j in jobs if not j.done), jobs[0]))))
    return None


def _named_jobs(client: Client, words: list[str]) -> tuple[list[int], list[JobStatus]]:
    """The ids as they were given, and the jobs or tasks that they stand for."""
    key, _, name = words[0].partition("=") if words else ("", "", "")
    if key.lower() in ("name", "jobname") and name:
        jobs = [job.job for job in matching(client, {"name": name, "me": ""}, states=ACTIVE)]
        ids = [job.id for job in jobs]
    else:
        ids = existing_ids(client, job_words(word.rpartition("=")[2] for word in words if word.lower() != "job"))
        jobs = list(client.jobs(ids=ids, history=True))
    if not jobs:
        raise CommandError(f"Invalid job id specified for job {' '.join(words):.100}", prefix="")
    return ids, jobs


def _changes(client: Client, options: Options, job: SlurmJob) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    variables = {}
    if "time" in options:
        changes["time_limit"] = limit = _new_limit(options["time"], job.job.time_limit)
        variables["DUETTO_SLURM_LIMIT"] = str(int(limit or 0) or "")
    if "job-name" in options:
        changes["name"] = variables["SLURM_JOB_NAME"] = options["job-name"]
    if "nice" in options or "priority" in options:
        changes["priority"] = priority(options)
    if "begin" in options:
        changes["not_before"] = parse_moment(options["begin"], "begin")
    if "throttle" in options:
        changes["throttle"] = whole_number(options["throttle"], "array", 0)
    if "dependency" in options:
        none = {**{option: [] for option in CONDITIONS.values()}, "singleton": False}
        changes |= none | dependencies("" if options["dependency"] == "0" else options["dependency"])
    if options.keys() & _PLACING:
        earlier = {name: job.recorded(name) for name in _PLACING}
        _, variables["SLURM_JOB_PARTITION"], where = placement(earlier | options, cluster_nodes(client))
        changes |= where
    if recorded := {name: options[name] for name in (*_RECORDED, *_PLACING) if name in options}:
        changes["metadata"] = stored(recorded)
    if variables and job.is_waiting and job.recorded("partition"):
        changes["env"] = variables
    return changes


def _new_limit(text: str, present: float | None) -> float:
    """0 removes the limit."""
    if text[:1] not in ("+", "-") or text == "-1":
        return parse_time_limit(text) or 0
    change = (parse_time_limit(text[1:]) or 0) * (1 if text[0] == "+" else -1)
    if present is None or present + change <= 0:
        raise CommandError(f"TimeLimit={text} needs a job whose present limit is finite, and leaves some time")
    return present + change


def _update_nodes(client: Client, nodes: str, fields: Options) -> None:
    state, reason = fields.pop("state", "").lower(), fields.pop("reason", "")
    if fields or state not in ("drain", "resume", "undrain", "idle"):
        raise CommandError("a node can only be given State=DRAIN, with a Reason, or State=RESUME")
    if state == "drain":
        client.drain(nodes, reason)
    else:
        client.resume(nodes)
