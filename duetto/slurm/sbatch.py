"""`sbatch`: queues a script, which runs once, on the job's first node."""

import os
from pathlib import Path
from typing import Any

from duetto.client import Client, JobStatus
from duetto.client.job_options import job_spec
from duetto.platform.errors import InputError
from duetto.slurm import CLUSTER, launch
from duetto.slurm.environment import prepare_for_new_job, propagated
from duetto.slurm.file_names import with_placeholders
from duetto.slurm.job_options import SBATCH, merged, refuse_heterogeneous, sbatch_variables
from duetto.slurm.jobs import SlurmJob
from duetto.slurm.messages import CommandError, warn
from duetto.slurm.parsing import Options
from duetto.slurm.script import directives, read_script
from duetto.slurm.submission import KILL_WAIT, SlurmSubmission
from duetto.slurm.values import is_appending

_MOST_REQUEUES = 5  # This is Slurm's MaxBatchRequeue.


def run(words: list[str]) -> int:
    given, arguments = SBATCH.parse(words)
    refuse_heterogeneous(arguments)
    if "wrap" in given:
        if arguments:
            raise CommandError("Script arguments not permitted with --wrap option")
        name, script, in_script = "wrap", os.fsencode(f"#!/bin/sh\n{given['wrap']}\n"), {}
    else:
        name = Path(arguments[0]).name if arguments else "sbatch"
        script = read_script(arguments[0] if arguments else None)
        in_script = directives(script, ignore_others="ignore-pbs" in given)
        if "wrap" in in_script:
            raise CommandError("--wrap cannot be given inside a script")
    options = SBATCH.checked(merged(in_script, sbatch_variables(), given))
    with Client() as client:
        job = SlurmSubmission(client, options, name)
        job.request |= {
            "files": {launch.SCRIPT: script},
            **_files(options),
            **_requeueing(client, options, job.request),
        }
        job.variables |= propagated(options)
        job.metadata["requeue"] = str(int("no-requeue" not in options))
        if arguments:
            job.metadata["command"] = " ".join([str(Path(arguments[0]).absolute()), *arguments[1:]])[:4096]
        if "array" in options:
            job.request["array"] = options["array"].strip("[]").removesuffix("%0")
            job.variables |= _array_variables(job.request["array"])
        if "test-only" in options:
            job.report_test()
            return 0
        prepare_for_new_job(options.get("export", ""))
        try:
            job_id = job.submit(launch.command("batch", [f"$DUETTO_JOB_DIR/{launch.SCRIPT}", *arguments[1:]]))
        except CommandError:
            raise
        except (InputError, LookupError) as error:
            raise CommandError(f"Batch job submission failed: {error}") from error
        _announce(job_id, options)
        return _exit_status(client, client.wait(job_id)[0]) if "wait" in options else 0


def _files(options: Options) -> dict[str, Any]:
    is_array = "array" in options
    patterns = {name: options[name] for name in ("output", "error", "input") if options.get(name)}
    patterns.setdefault("output", "slurm-%A_%a.out" if is_array else "slurm-%j.out")
    files: dict[str, Any] = {"append": is_appending(options)}
    for name, pattern in patterns.items():
        files[name] = with_placeholders(os.devnull if pattern.lower() == "none" else pattern, is_array=is_array)
        folder = Path(options.get("chdir", ""), pattern).parent
        if not set("%\\") & set(str(folder)) and not os.access(folder, os.F_OK):
            warn(f"the job will fail unless the folder {folder} of --{name} exists when it starts")
    return files


def _requeueing(client: Client, options: Options, request: dict[str, Any]) -> dict[str, Any]:
    if "no-requeue" in options:
        return {}
    requeueing = {"retries": _MOST_REQUEUES, "retry_lost_only": True}
    if "requeue" in options and "signal" in options and client.info()["clients"].get("slurm", {}).get("resumable"):
        stopping = {"stop_signal": request["warn_signal"], "stop_to": request["warn_to"]}
        return {**requeueing, **stopping, "resumable": True, "grace": max(request["warn_before"], KILL_WAIT)}
    return requeueing


def _array_variables(array: str) -> dict[str, str]:
    ranges = [range(part.first, part.last + 1, part.step) for part in job_spec([], {"array": array}).array.ranges]
    if not all(ranges):
        raise CommandError(f"Invalid job array specification {array!r:.100}: a range ends before it begins")
    return {
        "SLURM_ARRAY_TASK_COUNT": str(sum(map(len, ranges))),
        "SLURM_ARRAY_TASK_MIN": str(min(indices[0] for indices in ranges)),
        "SLURM_ARRAY_TASK_MAX": str(max(indices[-1] for indices in ranges)),
        "SLURM_ARRAY_TASK_STEP": str(ranges[0].step if len(ranges) == 1 else 1),
    }


def _announce(job_id: int, options: Options) -> None:
    if "quiet" in options:
        return
    if "parsable" in options:
        print(f"{job_id};{CLUSTER}" if options.get("clusters") else job_id, flush=True)
    else:
        print(f"Submitted batch job {job_id}" + f" on cluster {CLUSTER}" * bool(options.get("clusters")), flush=True)


def _exit_status(client: Client, job: JobStatus) -> int:
    """The script's own, or the highest of an array's. It is 1 after a signal, or if the script never ran."""
    if job.state == "succeeded":
        return 0
    return max([1, *(SlurmJob(task).exit[0] for task in client.jobs(ids=job.id))])
