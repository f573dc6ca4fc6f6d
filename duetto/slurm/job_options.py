"""Every option of sbatch, srun and salloc, and the order in which their sources override each other."""

import os
from collections.abc import Mapping

from duetto.slurm.messages import BAD_OPTION, CommandError
from duetto.slurm.parsing import Options, Parser

_USED = """
    A:account= b:begin= D:chdir|workdir= M:clusters|cluster= comment= C:constraint= cpus-per-gpu= c:cpus-per-task=
    d:dependency= m:distribution= x:exclude= exclusive=? gpu-bind= G:gpus= gpus-per-node= gpus-per-task= gres= H:hold
    J:job-name= mail-type= mail-user= mem= mem-per-cpu= mem-per-gpu= mincpus= nice=? F:nodefile= w:nodelist= N:nodes=
    n:ntasks= ntasks-per-gpu= ntasks-per-node|tasks-per-node= O:overcommit p:partition= priority= q:qos= Q:quiet signal=
    t:time=
"""
_OF_PROCESSES = "e:error= export= i:input= open-mode= o:output= propagate=? test-only"
# These only tune speed, placement or accounting, or allow something that Duetto never does.
_HARMLESS = """
    acctg-freq= cluster-constraint= contiguous cores-per-socket= cpu-freq= delay-boot= B:extra-node-info= gpu-freq=
    gres-flags= hint= mcs-label= mem-bind|mem_bind= network= ntasks-per-core= ntasks-per-socket= s:oversubscribe power=
    prefer= profile= segment= sockets-per-node= spread-job switches= threads-per-core= time-min= use-min-nodes v:verbose
    wckey=
"""
_REFUSED = {
    "bb= bbf=": "Duetto has no burst buffers",
    "container= container-id= container-image= container-mounts= container-name= container-workdir=": (
        "start the container in the command, or use `duetto submit --image`"
    ),
    "S:core-spec= thread-spec=": "Duetto sets no cores aside for a job's system work",
    "deadline=": "Duetto does not remove a job that would end late",
    "gid= uid=": "a job runs as the user whose token submitted it",
    "gpus-per-socket= tres-bind= tres-per-task=": "use --gpus-per-node, --gpus-per-task or --cpus-per-task",
    "L:licenses=": "Duetto does not count licences",
    "k:no-kill=?": "an attempt ends when one of its nodes is lost",
    "reboot": "Duetto does not restart nodes",
    "reservation=": "Duetto has no advance reservations",
    "tmp=": "Duetto does not measure disks; label the nodes that have enough, and use --constraint",
    "x11=?": "Duetto does not forward X11",
}

SBATCH = Parser(
    "[OPTIONS] [SCRIPT [ARGUMENTS...]]",
    f"{_USED} {_OF_PROCESSES} a:array= ignore-pbs no-requeue parsable requeue W:wait wrap=",
    f"{_HARMLESS} get-user-env=? kill-on-invalid-dep= wait-all-nodes=",
    {**_REFUSED, "batch=": "use --constraint", "export-file=": "use --export"},
    status=BAD_OPTION,
)
SALLOC = Parser(
    "[OPTIONS] [COMMAND [ARGUMENTS...]]",
    f"{_USED} I:immediate=? K:kill-command=? no-shell",
    f"{_HARMLESS} bell get-user-env=? no-bell wait-all-nodes=",
    _REFUSED,
    status=BAD_OPTION,
)
SRUN = Parser(
    "[OPTIONS] COMMAND [ARGUMENTS...]",
    f"""{_USED} {_OF_PROCESSES} cpu-bind|cpu_bind= exact external-launcher I:immediate=? jobid=
    K:kill-on-bad-exit=? l:label mpi= overlap E:preserve-env pty=? r:relative= u:unbuffered W:wait=""",
    f"""{_HARMLESS} accel-bind= bcast-exclude= compress=? X:disable-status msg-timeout= quit-on-interrupt send-libs=?
    slurmd-debug= T:threads= whole""",
    {
        **_REFUSED,
        "bcast=?": "the program must already be on every node",
        "epilog= prolog= task-epilog= task-prolog=": "put those commands in a script, and run that",
        "het-group=": "Duetto has no heterogeneous jobs",
        "multi-prog": "choose the program by $SLURM_PROCID in a script",
        "Z:no-allocate": "every task runs inside a job",
        "resv-ports=?": "Duetto reserves no ports",
    },
    status=BAD_OPTION,
)

# Most variables are a prefix and an option's name. These are the other spellings.
_SPELLINGS = {"mem": "MEM_PER_NODE", "time": "TIMELIMIT", "array": "ARRAY_INX"}
_SRUN_SPELLINGS = {
    **{"kill-on-bad-exit": "KILL_BAD_EXIT", "label": "LABELIO", "mpi": "MPI_TYPE", "unbuffered": "UNBUFFEREDIO"},
    **{"error": "STDERRMODE", "input": "STDINMODE", "output": "STDOUTMODE", "export": "EXPORT_ENV"},
    **{"chdir": "WORKING_DIR", "gres": "STEP_GRES"},
}
_FROM_VARIABLES = """account clusters constraint container core-spec cpus-per-gpu distribution exclusive gpu-bind gpus
    gpus-per-node gpus-per-task gres mem mem-per-cpu mem-per-gpu no-kill overcommit partition qos reservation signal
    thread-spec time"""
_SBATCH_FROM_VARIABLES = "array batch error export ignore-pbs input job-name no-requeue open-mode output requeue wait"
_STEP_FROM_VARIABLES = """chdir cpu-bind distribution error exact export gpu-bind gres input kill-on-bad-exit label mpi
    open-mode output overcommit overlap task-epilog task-prolog epilog prolog unbuffered wait"""
_NEW_JOB_FROM_VARIABLES = "dependency immediate job-name ntasks ntasks-per-gpu ntasks-per-node"
_ALTERNATIVES = (
    ("mem", "mem-per-cpu", "mem-per-gpu"),
    ("requeue", "no-requeue"),
    ("nodelist", "nodefile"),
    ("cpus-per-task", "cpus-per-gpu"),
)


def sbatch_variables() -> Options:
    return _from_variables(SBATCH, "SBATCH", f"{_FROM_VARIABLES} {_SBATCH_FROM_VARIABLES}", _SPELLINGS)


def salloc_variables() -> Options:
    return _from_variables(SALLOC, "SALLOC", f"{_FROM_VARIABLES} immediate", _SPELLINGS)


def srun_variables(*, in_job: bool) -> Options:
    """Inside a job, the variables that describe the job are read by the step's layout, and not as options."""
    options = _from_variables(SRUN, "SLURM", _STEP_FROM_VARIABLES, _SRUN_SPELLINGS)
    if not in_job:
        options |= _from_variables(SRUN, "SLURM", f"{_FROM_VARIABLES} {_NEW_JOB_FROM_VARIABLES}", _SPELLINGS)
    return options | _from_variables(SRUN, "SRUN", "cpus-per-task export", _SRUN_SPELLINGS)


def merged(*sources: Options) -> Options:
    """Later sources win. One of a set of alternatives, such as --mem-per-cpu, also replaces the others."""
    options: Options = {}
    for source in sources:
        if sum(name in source for name in _ALTERNATIVES[0]) > 1:
            raise CommandError("--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive")
        for name, value in source.items():
            for other in next((names for names in _ALTERNATIVES if name in names), ()):
                options.pop(other, None)
            options[name] = value
    return options


def refuse_heterogeneous(words: list[str]) -> None:
    if words[:1] in ([":"], ["hetjob"], ["packjob"]):
        raise CommandError("heterogeneous jobs are not supported; submit a job for each part")


def _from_variables(parser: Parser, prefix: str, names: str, spellings: Mapping[str, str]) -> Options:
    options = {}
    for name in names.split():
        value = os.environ.get(f"{prefix}_{spellings.get(name) or name.upper().replace('-', '_')}")
        is_switch = parser.takes_value(name) is None or name in ("exclusive", "no-kill")
        if value is not None and not (is_switch and value.lower() in ("0", "no", "off")):
            options[name] = "" if is_switch else value
    return options
