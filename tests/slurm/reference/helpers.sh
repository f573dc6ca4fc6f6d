# Functions for cases.sh.

# Writes job.sh: a line for the interpreter, and then standard input.
script() { { echo '#!/bin/bash'; cat; } >job.sh; }

# Runs a job to its end, and shows its output and sbatch's exit status. Its id is left in $id.
run() {
  id=$(sbatch --parsable --wait --output out "$@")
  local status=$?
  grep -v '^slurmstepd' out
  echo "sbatch exited with $status"
}

# Shows the named fields of a job from `scontrol show job`.
fields() { scontrol show job "$1" | tr -s ' \n' '\n' | grep -E "^($2)=" | sed "s|$PWD|.|" | paste -sd ' '; }

# Shows how the options are understood, in the format of squeue that $format holds, without running the job.
request() {
  local id
  if id=$(sbatch --parsable --begin now+1day "$@" 2>/dev/null); then
    echo "$* -> $(squeue -h -j "$id" -o "$format")"
  else
    echo "$* -> refused with $?"
  fi
}

until_true() { for _ in $(seq 600); do "$@" >/dev/null 2>&1 && return || sleep 0.2; done; echo "never true: $*"; }
is_in() { sacct -nX -j "$1" -o state%20 | grep -q "$2"; }
has_ended() { [ -z "$(squeue -h -j "$1")" ] && ! is_in "$1" 'PENDING\|RUNNING' && is_in "$1" .; }

# Shows how a job ended, once it has.
ending() { until_true has_ended "$1"; sacct -nXP -j "$1" -o "${2:-JobID,State,ExitCode}"; }

# Shows a job's variables on one line, except those that depend on the machine, or on Slurm's own set-up.
variables() {
  env | grep -E '^(SLURM|SBATCH|SRUN|SALLOC|CUDA_VISIBLE|RANK|WORLD_SIZE|MASTER_|PET_)' |
    grep -vE '^SLURM_(CONF|WORKING_CLUSTER|TOPOLOGY|NODE_ALIASES|SRUN_COMM|STEP_LAUNCHER|LAUNCH_NODE|TASK_PID|UMASK)' |
    grep -vE '^SLURM_(SUBMIT_HOST|PRIO_PROCESS|JOB_(START|END)_TIME|TRES_BIND|CPU_BIND|GPU_BIND)|^CUDA_VISIBLE_DEVICES=$' |
    grep -vE '^SLURM_(JOB_(ACCOUNT|QOS|UID|GID|CPUS_PER_NODE_PACK)|MEM_PER_CPU=1$|DISTRIBUTION)|^SRUN_DEBUG' |
    sed "s|$PWD|.|" | sort | paste -sd ' '
}
export -f variables until_true
