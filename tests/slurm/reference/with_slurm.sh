#!/usr/bin/env bash
# Runs a command beside a real Slurm cluster with two nodes, like the one in cluster.yaml.
#
#   with_slurm.sh FOLDER COMMAND [ARG...]
#
# Debian's packages are downloaded and unpacked into FOLDER, once; nothing is installed. The daemons run in private
# network, mount and process namespaces, so they reach nothing but loopback and end with the command. It needs root.
set -euo pipefail
packages=$(realpath "$1")
shift

if [ ! -d "$packages/root" ]; then
  mapfile -t missing < <(apt-get install --simulate --no-install-recommends slurmctld slurmd slurmdbd slurm-client \
    slurm-wlm-mysql-plugin munge mariadb-server | awk '/^Inst/ {print $2}')
  (cd "$packages" && apt-get download "${missing[@]}" && for file in *.deb; do dpkg --extract "$file" root; done)
fi
if [ $$ != 1 ]; then
  for daemon in slurmctld slurmd slurmstepd; do ln -sf $daemon-wlm "$packages/root/usr/sbin/$daemon"; done
  exec unshare --net --mount --uts --pid --fork --kill-child --mount-proc "$0" "$packages" "$@"
fi

ip link set lo up
ip address add 192.0.2.1/32 dev lo # Slurm resolves no name on a machine that has only 127.0.0.1.
hostname control
mount -t overlay overlay -o "lowerdir=$packages/root/usr:/usr" /usr
mount -t tmpfs tmpfs /run
state=/run/slurm
mkdir -p $state/{control,node1,node2,database} /run/{munge,mysqld}
echo "127.0.0.1 localhost control node1 node2" >$state/hosts
mount --bind $state/hosts /etc/hosts
for number in 0 1 2 3; do mknod $state/gpu$number c 1 3; done

export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=duetto
SlurmctldHost=control
SlurmUser=root
StateSaveLocation=$state/control
SlurmdSpoolDir=$state/%n
SlurmdPidFile=$state/%n.pid
SlurmdLogFile=$state/%n.log
SlurmctldLogFile=$state/control.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1
SchedulerParameters=batch_sched_delay=0,sched_interval=1
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageTRES=gres/gpu
AccountingStoreFlags=job_comment
EnforcePartLimits=ALL
FirstJobId=701
GresTypes=gpu
NodeName=DEFAULT CPUs=16 RealMemory=16384 Gres=gpu:v100:4
NodeName=node1 Port=7001 Features=fast,ib
NodeName=node2 Port=7002 Features=ib
PartitionName=all Nodes=node[1-2] Default=YES
PartitionName=small Nodes=node2
END
echo "Name=gpu Type=v100 File=$state/gpu[0-3]" >$state/gres.conf
printf '%s\n' DbdHost=localhost SlurmUser=root StorageType=accounting_storage/mysql StorageHost=127.0.0.1 \
  StorageUser=root LogFile=$state/accounting.log >$state/slurmdbd.conf
chmod 600 $state/slurmdbd.conf

wait_for() {
  for _ in $(seq 300); do "$@" >/dev/null 2>&1 && return || sleep 1; done
  tail $state/*.log >&2
  return 1
}
{
  mungekey --create --keyfile $state/munge.key
  munged --force --key-file $state/munge.key --log-file $state/munge.log --seed-file $state/munge.seed
  mariadb-install-db --no-defaults --datadir=$state/database --user=root
  mariadbd --no-defaults --datadir=$state/database --user=root --skip-grant-tables &
  wait_for mariadb-admin --no-defaults ping
  slurmdbd
  wait_for sacctmgr list cluster
  slurmctld
  slurmd -N node1
  slurmd -N node2
} >$state/start.log 2>&1
wait_for sh -c 'sinfo --noheader --partition all --format "%D %t" | grep "2 idle"'
"$@"
