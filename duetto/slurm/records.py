"""What `scontrol show` prints for jobs, nodes, partitions and the configuration."""

import time
from collections.abc import Iterator, Mapping

from duetto.client import Client
from duetto.platform.api.limits import ARRAY_TASKS
from duetto.slurm import CLUSTER, VERSION
from duetto.slurm.cluster import WHOLE_CLUSTER, SlurmNode, cluster_nodes, partitions, time_limits
from duetto.slurm.columns import shown
from duetto.slurm.jobs import RECENT_SECONDS, SlurmJob, existing_ids, job_words, matching, uid_of, with_arrays_folded
from duetto.slurm.messages import CommandError
from duetto.slurm.ranges import expanded, hosts_text
from duetto.slurm.submission import KILL_WAIT
from duetto.slurm.values import MEGABYTE, duration_text, moment_text, size_text

Record = list[Mapping[str, object]]
"""The fields of each line."""

_NODE_STATES = {"drained": "IDLE+DRAIN", "draining": "MIXED+DRAIN", "maint": "IDLE+MAINTENANCE"}


def show(client: Client, entity: str, names: str, *, one_line: bool) -> None:
    if entity == "config":
        return _show_configuration(client)
    kind = _jobs if entity.startswith("job") else _nodes if entity.startswith("node") else _partitions
    for record in kind(client, names):
        lines = [" ".join(f"{key}={shown('(null)' if v == '' else v)}" for key, v in line.items()) for line in record]
        print(" ".join(lines) if one_line else "\n   ".join(lines) + "\n")
    return None


def _jobs(client: Client, names: str) -> Iterator[Record]:
    query = {"ids": existing_ids(client, job_words([names]))} if names else {"since": time.time() - RECENT_SECONDS}
    jobs = list(with_arrays_folded(matching(client, {}, reasons=True, **query)))
    if names and not jobs:
        raise CommandError("Invalid job id specified", prefix="slurm_load_jobs error: ")
    if not jobs:
        print("No jobs in the system")
    return map(_job, jobs)


def _job(job: SlurmJob) -> Record:
    status, resources = job.job, job.resources
    array = {"ArrayJobId": status.array_id, "ArrayTaskId": job.index} if status.array_id else {}
    optional = {"Comment": job.recorded("comment"), "TresPerNode": job.gres}
    return [
        {"JobId": job.raw_id, **array, "JobName": status.name},
        {"UserId": f"{status.user}({uid_of(status.user)})"},
        {
            "Priority": status.priority,
            "Nice": -status.priority,
            "Account": job.recorded("account"),
            "QOS": job.recorded("qos"),
        },
        {"JobState": job.state, "Reason": job.reason, "Dependency": job.dependency},
        {
            "Requeue": job.recorded("requeue") or int(not status.interactive),
            "Restarts": job.restarts,
            "BatchFlag": int(not status.interactive),
            "ExitCode": job.exit_text,
        },
        {"RunTime": duration_text(job.elapsed), "TimeLimit": duration_text(status.time_limit), "TimeMin": "N/A"},
        {"SubmitTime": moment_text(status.submitted), "EligibleTime": moment_text(status.eligible)},
        {"StartTime": moment_text(job.started or status.not_before), "EndTime": moment_text(job.expected_end)},
        {"Partition": job.partition},
        {"ReqNodeList": hosts_text(resources["hosts"]), "ExcNodeList": hosts_text(resources["excluded_hosts"])},
        {"NodeList": job.nodelist},
        *({"BatchHost": host} for host in job.hosts[:1]),
        {
            "NumNodes": job.nodes,
            "NumCPUs": job.cpus,
            "NumTasks": job.recorded("ntasks") or job.nodes,
            "CPUs/Task": job.recorded("cpus-per-task") or 1,
        },
        {"TRES": job.tres()},
        {"MinCPUsNode": job.cpus // job.nodes, "MinMemoryNode": size_text(resources["memory"])},
        {"Features": job.recorded("constraint")},
        {"OverSubscribe": "NO" if resources["exclusive"] else "OK"},
        {"Command": job.recorded("command")},
        {"WorkDir": status.directory},
        {"StdErr": status.error or status.output},
        {"StdIn": job.recorded("input") or "/dev/null"},
        {"StdOut": status.output},
        *({key: value} for key, value in optional.items() if value),
    ]


def _nodes(client: Client, names: str) -> Iterator[Record]:
    nodes = {node.name: node for node in cluster_nodes(client)}
    for name in expanded(names) or nodes:
        if name not in nodes:
            raise CommandError(f"Node {name} not found", prefix="")
        node = nodes[name]
        yield [
            {"NodeName": name},
            {"CPUAlloc": node.cpus - node.free_cpus, "CPUEfctv": node.cpus, "CPUTot": node.cpus, "CPULoad": "N/A"},
            *({key: ",".join(node.features)} for key in ("AvailableFeatures", "ActiveFeatures")),
            {"Gres": node.gres()},
            {"NodeAddr": node.address, "NodeHostName": name},
            {"RealMemory": node.megabytes or 0, "AllocMem": node.used_megabytes, "FreeMem": node.free_megabytes},
            {"State": _NODE_STATES.get(node.state, node.state.upper()), "ThreadsPerCore": 1},
            {"Partitions": ",".join(node.partitions)},
            {"CfgTRES": _tres([node])},
            {"AllocTRES": _tres([node], used=True)},
            *([{"Reason": node.reason}] if node.reason else []),
        ]


def _partitions(client: Client, wanted: str) -> Iterator[Record]:
    members, (usual, longest) = partitions(cluster_nodes(client)), time_limits(client)
    if wanted and wanted not in members:
        raise CommandError(f"Partition {wanted} not found", prefix="")
    for name in [wanted] if wanted else members:
        nodes = members[name]
        yield [
            {"PartitionName": name},
            {"AllowGroups": "ALL", "AllowAccounts": "ALL", "AllowQos": "ALL"},
            {"Default": "YES" if name == WHOLE_CLUSTER else "NO"},
            {"DefaultTime": duration_text(usual) if usual else "NONE"},
            {"MaxNodes": "UNLIMITED", "MaxTime": duration_text(longest), "MinNodes": 0},
            {"Nodes": hosts_text(node.name for node in nodes)},
            {"State": "UP", "TotalCPUs": sum(node.cpus for node in nodes), "TotalNodes": len(nodes)},
            {"TRES": _tres(nodes)},
        ]


def _tres(nodes: list[SlurmNode], *, used: bool = False) -> str:
    cpus = sum(node.cpus - node.free_cpus * used for node in nodes)
    megabytes = sum(node.used_megabytes if used else node.megabytes or 0 for node in nodes)
    gpus = sum(g["count"] - int(g["free"]) * used for node in nodes for g in node.devices if g["kind"] == "gpu")
    return f"cpu={cpus},mem={size_text(megabytes * MEGABYTE)}" + f",gres/gpu={gpus}" * bool(gpus)


def _show_configuration(client: Client) -> None:
    """These are the settings that tools look for."""
    settings = {
        "ClusterName": CLUSTER,
        "GresTypes": "gpu,fpga",
        "KillWait": f"{KILL_WAIT} sec",
        "MaxArraySize": ARRAY_TASKS + 1,
        "MinJobAge": f"{RECENT_SECONDS} sec",
        "MpiDefault": "none",
        "SchedulerType": f"duetto/{client.info()['policy']}",
        "SelectType": "select/cons_tres",
        "SLURM_VERSION": VERSION.split()[1],
    }
    print(f"Configuration data as of {moment_text(time.time())}")
    for key, value in settings.items():
        print(f"{key:23} = {value}")
