"""`scancel`: cancels jobs, or sends them a signal."""

import signal
import sys

from duetto.client import Client
from duetto.client.job_options import SignalTarget, signal_number
from duetto.client.own_signals import ignore_inside_job
from duetto.slurm.jobs import ACTIVE, SlurmJob, existing_ids, job_words, matching, named_states
from duetto.slurm.messages import CommandError, tell
from duetto.slurm.parsing import Options, Parser

PARSER = Parser(
    "[OPTIONS] [JOB[_INDEX]...]",
    """A:account= b:batch M:clusters|cluster= f:full i:interactive me n:name|jobname= w:nodelist= p:partition= q:qos=
    s:signal= t:state= u:user= v:verbose wckey=""",
    "ctld H:hurry Q:quiet",
    {"R:reservation= sibling=": "Duetto has neither advance reservations nor federations"},
)
_FILTERS = ("account", "name", "nodelist", "partition", "qos", "state", "user", "wckey")


def run(words: list[str]) -> None:
    options, others = PARSER.parse(words, mixed=True)
    PARSER.checked(options)
    if steps := [word for word in others if "." in word]:
        raise CommandError(f"{steps[0]:.100} is a step, and one cannot be named; signal its srun, or the whole job")
    if empty := [name for name in _FILTERS if name in options and not options[name].strip(", ")]:
        raise CommandError(f"--{empty[0]} is empty")  # It would otherwise match every job.
    asked = job_words(others)
    if not (asked or "me" in options or options.keys() & _FILTERS):
        raise CommandError("No job identification provided")
    number = signal_number(options["signal"]) if "signal" in options else None
    states = named_states(options, "state")
    with Client() as client:
        if not (asked or "user" in options or client.info()["admin"]):
            options["me"] = ""
        ids = existing_ids(client, asked) if asked else None
        found = matching(client, options, ids=ids, states=ACTIVE)
        jobs = [job for job in found if (not states or job.state in states) and _confirmed(job, options)]
        if number is None or (number == signal.SIGKILL and "batch" not in options):
            ignore_inside_job()
            client.cancel([job.job.id for job in jobs])
        else:
            running = [job.job.id for job in jobs if not job.is_waiting]
            if asked and not running:
                raise CommandError(f"Kill job error on job id {asked[0]}: it is not running")
            target: SignalTarget = "all" if "full" in options else "main" if "batch" in options else "commands"
            ignore_inside_job(number)
            client.signal(running, number, to=target)


def _confirmed(job: SlurmJob, options: Options) -> bool:
    action = "Signal" if "signal" in options else "Cancel"
    if "interactive" in options:
        print(f"{action} job_id={job.id} name={job.job.name!r} partition={job.partition!r} [y/n]? ", end="", flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")
    if "verbose" in options:
        tell(f"{action} job {job.id}")
    return True
