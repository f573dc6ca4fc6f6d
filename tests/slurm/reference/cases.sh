# Each case runs in an empty directory, after helpers.sh, under both Slurm and Duetto. What it prints must be the same.

### times
format=%l
for time in 90 1:30 2:03:04 2-3 2-3:04 2-3:04:05 0 UNLIMITED 100:00:00 0:01 2h 1:2:3:4 1-2-3; do
  request --time $time --wrap true
done

### sizes
format=%m
for size in 100 2G 2gb 1536M 1500K 1.5G 2X 99T; do request --mem $size --wrap true; done
request --mem 1G --mem-per-cpu 1G --wrap true

### shapes
format='%D nodes, %C CPUs'
for options in -n4 '-n 8 -c 4' '-N2 --ntasks-per-node 3' '-n6 --ntasks-per-node 3' '-N2 -n1' \
  '-w node[1-2]' -N3 -c17 --gres=gpu:5 --gres=gpu:a100:1 -cx '-w node9' '-p none' \
  '-N2 -p small' '-N2 -C fast' '-N2 -C ib' '-C none' '-N2 -x node1' --gres=licence:1; do
  request $options --wrap true
done

### command_line
format='%j|%l|%k'
request -Jone -t5 --wrap true
request --job one --comm='two words' --wrap true
request -HJ one --wrap true
request --ti 5 --wrap true
request --no-such-option --wrap true
request --wrap true --time
request --requeue=yes --wrap true

### directives
format='%j|%l|%k'
script <<'END'
#SBATCH --job-name="two words" # a comment
#SBATCH -t 5   --comment 'it "is" # here'

# An ordinary comment does not end the directives.
##SBATCH --time 7
# SBATCH --time 8
true
#SBATCH --time 9
END
request job.sh
SBATCH_TIMELIMIT=6 request job.sh
SBATCH_TIMELIMIT=6 request -t 4 job.sh -t 3
for line in '-J a\ b' '-J a\#b' '-J a#b' '-J $HOME' '--job-name=a"b c"d' "-J 'a\\b'" '-J "a' '-J a b' '-J a -J b' \
  '--job-name = a' '--mail-user=' '--no-such-option' '' '# nothing'; do
  echo "#SBATCH $line" | script
  echo -n "$line: "
  request job.sh
done
printf ' #SBATCH -J indented\n#SBATCH\t-t\t3\n#SBATCH--comment=close' | script
request job.sh

### scripts_that_are_refused
format=%j
printf '' >empty.sh
printf 'echo hello\n' >bare.sh
printf '#!/bin/sh\necho \0\n' >binary.sh
for file in empty.sh bare.sh binary.sh missing.sh; do request $file; done
echo true | script
request --wrap true job.sh
request <job.sh

### batch_environment
echo variables | script
run -w node1 job.sh
run -N2 --ntasks-per-node 2 -c 3 --gres gpu:4 --mem 1G -J train -A lab -q normal job.sh
run -N2 -n2 --mem-per-cpu 100 job.sh
run -N2 -n3 --wrap 'echo $SLURM_TASKS_PER_NODE'
run -p small --gpus 4 --ntasks 2 job.sh
run -w node2 --gpus-per-node v100:4 --cpus-per-gpu 2 job.sh
run -w node2 --exclusive --gres gpu:4 job.sh

### step_environment
script <<'END'
srun bash -c 'variables >$SLURM_PROCID.task'
cat *.task
srun -N1 -n1 -w node2 bash -c variables
END
run -N2 --ntasks-per-node 2 -c 2 --gres gpu:4 job.sh

### script_is_stored_and_gets_arguments
echo 'printf "[%s]" "$@"; echo " in ${PWD##*/}"; exit 3' | script
mkdir below
id=$(sbatch --parsable --hold --chdir below job.sh 'a b' '$(c)' --time '')
echo 'echo edited' | script
scontrol release $id
ending $id
cat below/slurm-$id.out

### output_files
sbatch -W -J name -w node1 -o '%x-%j-%u-%%-%n-%t-{id}.out' -e '%5j.err' --wrap 'echo out; echo err >&2'
sbatch -W -a 3,10 -o '%A_%a_%3a.out' --wrap 'echo task'
sbatch -W -a 1 --wrap 'echo task'
echo before | tee kept >replaced
sbatch -QW -o kept --open-mode append --wrap 'echo after'
sbatch -QW -o replaced -i kept --wrap 'wc -l'
grep . * | sed -E 's/^00//' | sort

### exported_variables
export KEPT=1 OTHER=2
echo 'echo "$KEPT,$OTHER,$NEW,${HOME:+home}"; srun sh -c "echo \$KEPT,\$OTHER,\$NEW" 2>&1 | grep ,' | script
export PATH
run --export ALL,NEW=a=b job.sh
echo 'echo "$KEPT,$OTHER,$NEW,${HOME:+home}"' | script
run --export NONE job.sh
run --export KEPT,NEW=3 job.sh
run --export 'ALL,NEW="a,b"' job.sh

### endings
run --wrap 'exit 7'
ending $id
run --wrap 'kill -KILL $$'
ending $id
id=$(sbatch --parsable --wrap 'touch started; sleep 600')
until_true test -e started
scancel $id
ending $id State
id=$(sbatch --parsable --hold --wrap true)
scancel $id
ending $id State,ExitCode,NodeList,Elapsed

### arrays
id=$(sbatch --parsable --hold --array 1-3,7%2 -J tasks --wrap 'env | grep SLURM_ARRAY | sort; exit $((SLURM_ARRAY_TASK_ID == 2))')
squeue -h -j $id -o '%i %F %K %t %r'
squeue -hr -j $id -o '%i %K'
until_true is_in $id PENDING
sacct -nP -j $id -o JobID,State
scancel ${id}_3
scontrol release $id
for index in 1 2 7; do ending ${id}_$index JobID,State; done
sbatch -QW -a 1-3 --wrap 'exit $SLURM_ARRAY_TASK_ID'; echo "exited with $?"
cat slurm-${id}_7.out

### dependencies
first=$(sbatch --parsable --hold -J chain --wrap 'echo first >>order; exit 1')
good=$(sbatch --parsable -d afterok:$first --wrap 'echo never >>order')
bad=$(sbatch --parsable -d afternotok:$first -J chain --wrap 'echo second >>order')
last=$(sbatch --parsable -d singleton -J chain --wrap 'echo third >>order')
any=$(sbatch --parsable -d afterany:$last:$bad,after:$first --wrap 'echo fourth >>order')
until_true sh -c "squeue -h -j $any -o %r | grep Dependency"
squeue -h -j $first,$any -S i -o '%i %R'
scontrol release $first
ending $any State
scancel $good
cat order
format=%j request -d afterwards:1 --wrap true

### task_layout
script <<'END'
show() { echo "$*: $(srun "$@" sh -c 'echo $SLURM_PROCID@$SLURMD_NODENAME/$SLURM_LOCALID' 2>/dev/null | sort | paste -sd ' ')"; }
show
show -n 2
show -n 3
show -n 1
show --ntasks-per-node 1 -n 2
show -N 1 -n 2 -r 1
show -n 2 -w node2
show -N 1 -n 1 -x node1
show -m cyclic
show -N 3
show -n 5
show -n 6 --overcommit
END
run -N2 --ntasks-per-node 2 job.sh
echo 'srun -l printenv SLURMD_NODENAME | sort; srun --ntasks-per-node 2 -l printenv SLURM_LOCALID | sort' | script
run -N2 -c2 job.sh

### task_gpus
script <<'END'
srun -l printenv CUDA_VISIBLE_DEVICES | sort
END
run -w node1 -n2 --gpus-per-task 2 job.sh
script <<'END'
srun -l printenv CUDA_VISIBLE_DEVICES | sort
srun -n1 --gres gpu:1 printenv CUDA_VISIBLE_DEVICES
srun -n1 --gres none sh -c 'echo "[$CUDA_VISIBLE_DEVICES]"'
srun -l --gpus-per-task 1 printenv CUDA_VISIBLE_DEVICES | sort
END
run -w node1 -n2 --gres gpu:4 job.sh

### task_input_and_output
script <<'END'
echo hello | srun -l cat | sort
echo hello | srun -l -i 0 sh -c '[ $SLURM_PROCID = 1 ] || cat'
srun -o '%t-%n-%s.out' -e '%2t.err' sh -c 'echo out $SLURM_PROCID; echo err >&2'
srun -o shared.out echo line
srun -n1 -N1 -u printf 'no newline'
echo
grep . *.out *.err
END
run -N2 job.sh

### task_exit_statuses
script <<'END'
srun sh -c 'exit $((SLURM_PROCID + 2))' 2>errors; echo "worst: $?"
sort errors
srun -n1 -N1 sh -c 'kill -USR1 $$'; echo "signal: $?"
srun -n1 -N1 no-such-program 2>/dev/null; echo "missing: $?"
srun -K sh -c '[ $SLURM_PROCID = 1 ] && exit 5; exec sleep 600' 2>/dev/null; echo "kill on bad exit: $?"
srun -W 1 sh -c '[ $SLURM_PROCID = 1 ] || exec sleep 600' 2>/dev/null; echo "wait: $?"
END
run -N2 job.sh

### steps_at_once
script <<'END'
for step in 0 1; do
  srun -n1 --exact --mem 100 --gres gpu:2 bash -c "echo \$CUDA_VISIBLE_DEVICES >$step.gpus; until_true test -e go" &
done
until_true test -s 0.gpus -a -s 1.gpus
sort *.gpus
srun -n1 --exact --mem 100 --gres none sh -c 'test -e go && echo waited' 2>/dev/null &
srun -n1 --mem 100 --overlap echo overlapped
sleep 1
touch go
wait
END
run -w node1 -n2 --mem 1G --gres gpu:4 job.sh

### signals
script <<'END'
trap 'echo script got USR2' USR2
srun bash -c 'trap "echo task got USR1; exit" USR1; touch $SLURM_PROCID.ready; while true; do sleep 0.1; done 2>/dev/null' &
wait
wait
END
id=$(sbatch --parsable -N2 -o out job.sh)
until_true test -e 0.ready -a -e 1.ready
scancel --batch --signal USR2 $id
until_true grep script out
scancel -s SIGUSR1 $id
ending $id
grep got out

### warning_and_requeueing
script <<'END'
#SBATCH --time 1 --signal B:USR1@55 --requeue --open-mode append --output out
trap 'echo warned; scontrol requeue $SLURM_JOB_ID; sleep 600' USR1
echo "restarts: $SLURM_RESTART_COUNT"
[ "$SLURM_RESTART_COUNT" ] || { sleep 600 & wait; }
END
id=$(sbatch --parsable job.sh)
until_true grep warned out
until_true sh -c "scontrol update JobId=$id StartTime=now; grep 'restarts: 1' out" # Slurm would wait two minutes.
ending $id
sacct -nXPD -j $id -o State
grep -v '^slurmstepd\|Terminated' out
fields $id Restarts

### srun_outside_a_job
srun -N2 -l sh -c 'echo $SLURM_JOB_NAME $SLURM_NTASKS $SLURM_STEP_ID' 2>/dev/null | sort
echo input | srun -Q -J outside sh -c 'cat; echo $SLURM_JOB_ID >id; exit 4' 2>/dev/null
echo "srun exited with $?"
ending $(cat id) State,ExitCode

### salloc
salloc -N2 -J shell bash -c 'variables; echo $SLURM_JOB_ID >id; srun printenv SLURMD_NODENAME | sort; exit 2' 2>errors
echo "salloc exited with $?"
grep -E 'Granted|Relinq' errors
ending $(cat id) State,ExitCode

### squeue
one=$(sbatch --parsable -J a-rather-long-name -N2 -t 90 --mem 1G --gres gpu:1 --wrap 'touch started; sleep 600')
two=$(sbatch --parsable -J listed -p small --hold -c 2 -A root --comment note --wrap true)
until_true test -e started
squeue -j $one,$two | sed -E 's/ 0:[0-9]{2}/ 0:00/'
squeue -l -j $two | tail -n +2
squeue -j $one,$two -S -i -o '%.8i|%10j|%.3t|%T|%D|%C|%N|%b|%l|%P|%u|%A'
squeue -j $two -o '%a %k %e %L %M %S %E %B %Z' | sed "s|$PWD|.|"
squeue -j $one -O 'JobID,Name:8,State:.10|,NumNodes:,tres-per-node'
squeue -h --me -n listed -t pd -p small -o %i
squeue -h -j $one,$two -t R -w node2 -o %i
squeue -j 99999; echo "exited with $?"
squeue -h -j 99999,99998; echo "exited with $?"
scancel -n listed -u root
scancel --state PENDING $one
squeue -h -j $one,$two -t all -S i -o '%i %t'
scancel $one

### sacct
run -J accounted -w node1 -c 2 -t 10 --mem 1G --gres gpu:1 -A root --wrap 'exit 1'
ending $id
until_true sh -c "sacct -nXP -j $id | grep accounted" # Slurm records the name a little later.
sacct -j $id
sacct -b -j $id
sacct -X -j $id --format 'jobid%8,JobName%-4,State%12,nnodes,ncpus,Timelimit,ReqMem,User,NodeList'
sacct -Xp --delimiter , -j $id -o JobIDRaw,AllocTRES,TimelimitRaw,Partition,Cluster
sacct -nP -j $id.batch -o JobID,JobName,State
sacct -nXP --name accounted -s F -S now-1hour -E now -o JobID
sacct -nXP --name accounted -s CD -S now-1hour -E now -o JobID
sacct -nP -j 99999; echo "exited with $?"
sacct -o nonsense 2>/dev/null; echo "exited with $?"

### scontrol
scontrol show hostnames 'gpu-[08-10,12],login,a[1-2]b[3-4]' | paste -sd ' '
scontrol show hostlist n3,n1,n2,m
scontrol show hostlistsorted n3,n1,n2,m
SLURM_JOB_NODELIST='n[1-2]' SLURM_NODELIST='n[1-2]' scontrol show hostname
id=$(sbatch --parsable -b now+1hour -J shown -t 5 -N2 -c2 -o %j.log --no-requeue --wrap true)
fields $id 'JobId|JobName|UserId|JobState|Requeue|Restarts|ExitCode|RunTime|TimeLimit|Partition|NumCPUs|NumTasks|CPUs/Task|WorkDir|StdOut|StdErr|StdIn'
scontrol hold $id
scontrol update JobId=$id TimeLimit=1-0 JobName=renamed Comment=note
fields $id 'JobName|TimeLimit|Comment'
scontrol update job $id timelimit=-60
fields $id TimeLimit
scancel $id
scontrol show job 99999; echo "exited with $?"

### sinfo
until_true sh -c '[ -z "$(squeue -h -t R,CG)" ]'
sinfo
sinfo -N
sinfo -s
sinfo -h -p small -o '%P %R %a %D %T %c %m %G %f %C %n'
sinfo -N -n node1 -O NodeList,Gres:14,StateLong:.8
scontrol show node node1 | tr -s ' \n' '\n' | grep -E '^(NodeName|CPUAlloc|CPUTot|AvailableFeatures|Gres|RealMemory|State|Partitions)='
scontrol show partition small | tr -s ' \n' '\n' | grep -E '^(PartitionName|Default|MaxTime|Nodes|State|TotalCPUs|TotalNodes)='

### process_settings
script <<'END'
ulimit -Sn 321; ulimit -Ss 4000; umask 027
srun -n1 -N1 -w node2 bash -c 'echo $(ulimit -Sn) $(ulimit -Ss) $(umask) $TMPDIR'
srun -n1 -N1 --propagate=NOFILE bash -c 'echo $(ulimit -Sn) $(($(ulimit -Ss) == 4000))'
srun -n1 -N1 --propagate=NONE bash -c 'echo $(($(ulimit -Sn) == 321))'
END
run -N2 job.sh
(ulimit -Sn 456; umask 077; run --wrap 'echo $(ulimit -Sn) $(umask) $TMPDIR')
(ulimit -Sn 456; TMPDIR=$PWD run --propagate=STACK --wrap 'echo $(($(ulimit -Sn) == 456)); [ $TMPDIR = $PWD ] && echo kept')
HOSTNAME=elsewhere run --wrap 'srun printenv HOSTNAME | grep -vc elsewhere; printenv HOSTNAME | grep -vc elsewhere'
TMPDIR=$PWD/made run --wrap 'ls -d made'

### training_scripts
script <<'END'
#SBATCH --job-name trainer
#SBATCH --nodes 2                       # the nodes
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=4
#SBATCH --time 11:59:59
#SBATCH --exclusive
#SBATCH --mem=0			# all the memory
#SBATCH --dependency=singleton
#SBATCH --wait-all-nodes=1
#SBATCH --exclude=
#SBATCH --signal=SIGUSR1@90
#SBATCH --mail-type=NONE
set -eu -o pipefail
nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
echo "$SLURM_CPUS_ON_NODE $SLURM_JOB_CPUS_PER_NODE $SLURM_GPUS_PER_NODE $SLURM_GPUS_ON_NODE $SLURM_TASKS_PER_NODE"
show() { srun "$@" bash -c 'echo $SLURM_PROCID/$SLURM_NTASKS $SLURM_NODEID/$SLURM_NNODES $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES' | sort; }
show --nodes=1 --ntasks=1 -w "${nodes[1]}"
show --wait=60 --kill-on-bad-exit=1 --jobid $SLURM_JOB_ID
show -ul --cpu_bind=none --accel-bind=gn --comment=lab 2>/dev/null
show --nodes=$SLURM_NNODES --ntasks=$SLURM_NNODES --export=ALL,A=b --cpus-per-task=$SLURM_CPUS_PER_TASK
show --ntasks-per-node=2 --ntasks=4 -c2
CUDA_VISIBLE_DEVICES=3 show --mpi=none
scontrol show job $SLURM_JOB_ID | awk -F= '/Command=/ {print $2}' | sed "s|$PWD|.|"
scontrol write batch_script $SLURM_JOB_ID - | cmp - "$0"
scontrol write batch_script $SLURM_JOB_ID && cmp slurm-$SLURM_JOB_ID.sh "$0"
squeue -h -j $SLURM_JOB_ID -o '%l %D %T %B'
END
run job.sh
script <<'END'
#SBATCH -t 0:30:00 --exclusive --overcommit --ntasks-per-node=4 -N2
echo $SLURM_NTASKS $SLURM_CPUS_ON_NODE
srun -l --output=%x_%j.log sh -c 'echo $SLURM_LOCALID'
sort *.log
END
run job.sh
script <<'END'
#SBATCH --nodes=2 --ntasks=2 --gpus-per-task=2 --cpus-per-task=4
echo $SLURM_GPUS_ON_NODE
srun --nodes=1 --ntasks=1 -w node2 printenv CUDA_VISIBLE_DEVICES
srun --ntasks-per-node=1 -l printenv SLURM_GPUS_PER_TASK | sort
END
run job.sh
script <<'END'
#SBATCH --nodes=2 --ntasks-per-node=4 --gres=gpu:4 --cpus-per-task=2
srun --ntasks=$SLURM_NNODES --ntasks-per-node=1 -l printenv SLURM_NTASKS | sort
END
run job.sh

### what_tools_ask
id=$(sbatch -J 'nf-step_(1)' -D . -o log -e errors -t 00:10:00 -p small -n 1 -c 2 --mem-per-cpu=100M --no-requeue \
  --signal B:USR2@30 --wrap 'touch started; sleep 600' | grep -oE '[0-9]+')
array=$(sbatch --parsable --hold --array=0-8:4 -J tool --wrap true)
until_true test -e started
until_true is_in $id RUNNING
until_true is_in $array PENDING
squeue --noheader -o '%i %t' -t all -p small -u root -j $id
squeue --noheader --format='%i %t' --job $id,$array -S i
squeue -h -j ${array}_4 -o '%i %T'
squeue --user root --name tool --states=PENDING,RUNNING --array --noheader --Format=JobArrayID,State
squeue -h -j $id -o '"%i","%j","%.5P"'
sacct -X --noheader --format=jobid,state%20 --job $id,$array
sacct --parsable2 -j $id -o JobID,State,NodeList
sacct -X --parsable2 --clusters all --noheader --format=JobIdRaw,State --starttime "$(date +%FT00:00)" --endtime now -j $id
sinfo --format %P,%m --noconvert
sinfo -h -o '%n %G' -p small
scontrol -o show job $id | grep -oE 'JobState=\w+'
scancel --quiet $id $array
ending $id State
scancel $id; echo "again: $?"
scancel 99999; echo "unknown: $?"
scontrol requeue 99999; echo "unknown: $?"
squeue -h -j $id; echo "just ended: $?"

### a_missing_folder
sbatch -QW -J missing -o no/such/file --wrap 'touch ran' 2>/dev/null; echo "exited with $?"
id=$(squeue -h -t all -n missing -o %i)
ending $id State
ls
