"""Turns a launch into the process that a supervisor runs, with the CPUs and variables that its devices need."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from duetto.platform.devices.cpus import CpuDriver
from duetto.platform.devices.discovery import Inventory
from duetto.platform.devices.fpgas import FpgaDriver
from duetto.platform.devices.gpus import GpuDriver
from duetto.platform.devices.sysfs import delegated_cgroup
from duetto.platform.launch.cgroups import Confinement
from duetto.platform.launch.messages import CERTIFICATES_VARIABLE, JOB_FOLDER, Launch, Member, NodeSettings
from duetto.platform.launch.pool import SupervisorConnection
from duetto.platform.launch.protocol import (
    PROGRESS_FILE,
    MemberKey,
    ProcessSpec,
    Redirection,
    StartRecord,
    WarningSpec,
)
from duetto.platform.launch.spool import Spool
from duetto.platform.topology import Node
from duetto.platform.units import MILLI

MARKER = "DUETTO_MARKER"
"""The variable by which an attempt's processes can be found if its supervisor and its guard are both killed."""

_GANG_PORTS = range(20000, 29000)  # These are below Linux's ephemeral ports and torchrun's default.
_GANG_VARIABLES = {  # for `torchrun`, which reads its options from PET_*, and for one process on each node
    "nodes": ["DUETTO_NODES"],
    "rank": ["DUETTO_RANK", "RANK", "NODE_RANK", "PET_NODE_RANK"],
    "size": ["WORLD_SIZE", "NNODES", "PET_NNODES"],
    "address": ["MASTER_ADDR", "PET_MASTER_ADDR"],
    "port": ["MASTER_PORT", "PET_MASTER_PORT"],
    "local_rank": ["LOCAL_RANK"],
    "processes": ["PET_NPROC_PER_NODE"],
}
_TORCHRUN_DEFAULTS = ("PET_NPROC_PER_NODE", "PET_MASTER_PORT")  # A job on one node gets these too.
_GANG_NAMES = {name.encode() for names in _GANG_VARIABLES.values() for name in names}
_NEVER_INHERITED = {b"DUETTO_ARRAY_ID", b"DUETTO_ARRAY_INDEX", *map(str.encode, _TORCHRUN_DEFAULTS)}
_SERVICE_SECRETS = ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH")  # Whoever has Ray's token can run code as the service.


class _Drivers(NamedTuple):
    cpus: CpuDriver
    gpus: GpuDriver
    fpgas: FpgaDriver


class ProcessSpecBuilder:
    """Serves every node on one machine. An emulated node never gets the machine's real devices."""

    def __init__(
        self,
        spool: Spool,
        found: Inventory,
        nodes: Iterable[Node],
        settings: NodeSettings,
        environment: Mapping[str, str],
        cpu_load: Counter[int],
    ) -> None:
        self._spool = spool
        self._settings = settings
        hidden = _SERVICE_SECRETS if settings.run_as == "submitter" else ()
        self._environment = _encoded({name: value for name, value in environment.items() if name not in hidden})
        self._python_path = self._environment.pop(b"PYTHONPATH", b"")
        self._certificates = self._environment.pop(CERTIFICATES_VARIABLE.encode(), b"")
        self._cgroup = delegated_cgroup()
        self._device_files = found.device_files
        self._drivers = {
            node.name: _Drivers(
                CpuDriver(node, found.processors, cpu_load, pin=settings.pin_cpus and not node.emulated),
                GpuDriver(() if node.emulated else found.gpus, found.gpus_installed),
                FpgaDriver(
                    () if node.emulated else found.fpgas,
                    settings.bitstream_command,
                    spool.marks / os.fsencode(node.name).hex()[-200:],
                ),
            )
            for node in nodes
        }

    def build(self, member: Member, supervisor: SupervisorConnection) -> ProcessSpec:
        launch, key = member.launch, member.key
        request, share = launch.request, launch.shares[member.rank]
        drivers = self._drivers[share.node]
        directory = launch.directory or os.fsencode(supervisor.home or Path.home())
        near = drivers.gpus.numa(share.gpus) + drivers.fpgas.numa(share.fpgas)
        cpus = drivers.cpus.choose(request.millicpus, share.cpu_units, near)
        described = self.describe(member)
        own = {
            **described,
            "DUETTO_CPUS": str(len(cpus) or max(1, math.ceil(request.millicpus / MILLI))),
            "DUETTO_CPU_SHARE": f"{len(cpus) if share.cpu_units and cpus else request.millicpus / MILLI:g}",
            "DUETTO_GPU_SHARE": f"{min(request.milligpus, MILLI) / MILLI:g}",
            "DUETTO_MEMORY": str(int(request.memory)),
            "DUETTO_JOB_DIR": supervisor.folder,
            "DUETTO_PROGRESS": f"{supervisor.folder}/{PROGRESS_FILE}",
            "DUETTO_STOP_SIGNAL": str(launch.stop_signal),
            MARKER: marker(self._spool, key),
        }
        files = launch.files
        if self._certificates:
            files += ((b".ca.pem", self._certificates),)
            own["DUETTO_TLS_CA"] = f"{supervisor.folder}/.ca.pem"
        gang = _gang_variables(member)
        defaults = {name: gang[name] for name in _TORCHRUN_DEFAULTS if name in gang}
        account = {"HOME": supervisor.home, "USER": supervisor.user, "LOGNAME": supervisor.user}
        folder = os.fsencode(supervisor.folder)
        paths = {JOB_FOLDER + name: folder + b"/" + name for name, _ in (*launch.files, *member.copies)}
        environment = {
            **_encoded(defaults | account if supervisor.user else defaults),
            **_without_inherited_position(launch.environment),
            b"PWD": directory,
            **self._environment,
            **{name: paths.get(value, value) for name, value in launch.variables},
            **_encoded(own | gang if len(launch.shares) > 1 else own),
        }
        if self._python_path:  # Duetto's entry goes in front of the job's own.
            entries = b":".join(filter(None, [self._python_path, environment.get(b"PYTHONPATH")])).split(b":")
            environment[b"PYTHONPATH"] = b":".join(dict.fromkeys(entries))
        runs_command = not (launch.first_node_only and member.rank)
        gpus, warning = [gpu.uuid for gpu in drivers.gpus.real(share.gpus)], launch.warning
        return ProcessSpec(
            claim=StartRecord(
                key=key,
                supervisor=supervisor.name,
                lane=member.prefetch_queue,
                cpus=cpus,
                millicpus=request.millicpus if self._settings.pin_cpus and not share.cpu_units else 0,
                gpus=gpus,
                variables=described,
            ),
            record=self._spool.record_path(key),
            log=self._spool.log_path(key),
            max_log_bytes=int(self._settings.max_log_bytes),
            setup=drivers.fpgas.setup(share.fpgas, request.bitstream, directory, supervisor.user),
            command=tuple(paths.get(word, word) for word in launch.command) if runs_command else (),
            redirections=_redirections(launch, member.rank) if runs_command else [],
            files=files,
            copies=member.copies,
            directory=directory,
            environment=environment,
            umask=launch.umask,
            memory=int(request.memory),
            cgroup=self.cgroup(key),
            limit=None if launch.limit is None else float(launch.limit),
            limit_signal=int(launch.limit_signal),
            warning=WarningSpec(signal=int(warning.signal), seconds=float(warning.seconds), target=warning.target)
            if warning
            else None,
            grace=float(launch.grace),
        )

    def describe(self, member: Member) -> dict[str, str]:
        """The variables that a job and the node's checks both get. The submitter chooses none of them."""
        launch = member.launch
        share = launch.shares[member.rank]
        drivers = self._drivers[share.node]
        return {
            "DUETTO_JOB_ID": str(launch.job),
            "DUETTO_ATTEMPT": str(launch.attempt),
            "DUETTO_NODE": share.node,
            "DUETTO_GPUS": ",".join(map(str, share.gpus)),
            "DUETTO_FPGAS": ",".join(map(str, share.fpgas)),
            "DUETTO_NPUS": ",".join(map(str, share.npus)),
            **({"DUETTO_USER": launch.user} if launch.user else {}),
            **drivers.gpus.variables(share.gpus),
            **drivers.fpgas.variables(share.fpgas),
        }

    def cgroup(self, key: MemberKey) -> str | None:
        return f"{self._cgroup}/job-{marker(self._spool, key)}" if self._cgroup else None

    def confinement(self, member: Member, spec: ProcessSpec) -> Confinement:
        share = member.launch.shares[member.rank]
        drivers = self._drivers[share.node]
        own = {file for gpu in drivers.gpus.real(share.gpus) for file in gpu.card.device_files}
        own.update(drivers.fpgas.device_files(share.fpgas))
        denied = [file for file in self._device_files if file not in own]
        return Confinement(spec["memory"], spec["claim"]["millicpus"], spec["claim"]["cpus"], denied)


def marker(spool: Spool, key: MemberKey) -> str:
    return f"{spool.folder.name}.{key[0]}.{key[1]}.{key[2]}"


def _redirections(launch: Launch, rank: int) -> list[Redirection]:
    """Every write goes to the end of its file, so members can share one. The lowest rank that names it truncates it."""
    found = [Redirection(path=launch.input, flags=os.O_RDONLY, descriptors=(0,))] if launch.input else []
    output = launch.outputs[rank] if launch.outputs else b""
    error = launch.errors[rank] if launch.errors else output
    for path, descriptors in [(output, (1, 2))] if output == error else [(output, (1,)), (error, (2,))]:
        if path:
            keep = launch.append or path in (*launch.outputs[:rank], *launch.errors[:rank])
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if keep else os.O_TRUNC)
            found.append(Redirection(path=path, flags=flags, descriptors=descriptors))
    return found


def _gang_variables(member: Member) -> dict[str, str]:
    launch = member.launch
    facts = {
        "nodes": ",".join(share.node for share in launch.shares),
        "rank": member.rank,
        "size": len(launch.shares),
        "address": member.leader,
        "port": _GANG_PORTS[(launch.job * 7 + launch.attempt) % len(_GANG_PORTS)],
        "local_rank": 0,
        "processes": len(launch.shares[member.rank].gpus) or 1,
    }
    variables = {name: str(facts[fact]) for fact, names in _GANG_VARIABLES.items() for name in names}
    if launch.first_node_only or launch.interactive:  # Such a job starts its own processes, and gives them their ranks.
        return {name: value for name, value in variables.items() if name.startswith("DUETTO_")}
    return variables


def _without_inherited_position(environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """A job that is submitted from a gang's member or an array's task must not inherit that rank or index."""
    if b"DUETTO_JOB_ID" not in environment:
        return environment
    stale = _NEVER_INHERITED | (_GANG_NAMES if b"DUETTO_RANK" in environment else set())
    return {name: value for name, value in environment.items() if name not in stale}


def _encoded(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    return {name.encode(): value.encode(errors="surrogateescape") for name, value in variables.items()}
