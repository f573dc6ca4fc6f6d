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
from duetto.platform.launch.messages import Member, NodeSettings
from duetto.platform.launch.protocol import MemberKey, ProcessSpec, StartRecord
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
        self._environment = _encoded(environment)
        self._python_path = self._environment.pop(b"PYTHONPATH", b"")
        self._cgroup = delegated_cgroup()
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

    def build(self, member: Member, supervisor: str) -> ProcessSpec:
        launch, key = member.launch, member.key
        request, share = launch.request, launch.shares[member.rank]
        drivers, directory = self._drivers[share.node], launch.directory or bytes(Path.home())
        near = drivers.gpus.numa(share.gpus) + drivers.fpgas.numa(share.fpgas)
        cpus = drivers.cpus.choose(request.millicpus, share.cpu_units, near)
        own = {
            "DUETTO_JOB_ID": str(launch.job),
            "DUETTO_ATTEMPT": str(launch.attempt),
            "DUETTO_NODE": share.node,
            "DUETTO_CPUS": str(len(cpus) or max(1, math.ceil(request.millicpus / MILLI))),
            "DUETTO_GPU_SHARE": f"{min(request.milligpus, MILLI) / MILLI:g}",
            "DUETTO_FPGAS": ",".join(map(str, share.fpgas)),
            "DUETTO_PROGRESS": self._spool.progress_path(key),
            "DUETTO_STOP_SIGNAL": str(launch.stop_signal),
            MARKER: marker(self._spool, key),
            **drivers.gpus.variables(share.gpus),
            **drivers.fpgas.variables(share.fpgas),
        }
        torchrun = _gang_variables(member)
        environment = {
            **_encoded({name: torchrun[name] for name in _TORCHRUN_DEFAULTS}),
            **_without_inherited_position(launch.environment),
            b"PWD": directory,
            **self._environment,
            **dict(launch.variables),
            **_encoded(own | torchrun if len(launch.shares) > 1 else own),
        }
        if self._python_path:  # Duetto's entry goes in front of the job's own.
            entries = b":".join(filter(None, [self._python_path, environment.get(b"PYTHONPATH")])).split(b":")
            environment[b"PYTHONPATH"] = b":".join(dict.fromkeys(entries))
        return ProcessSpec(
            claim=StartRecord(key=key, supervisor=supervisor, lane=member.prefetch_queue, cpus=cpus),
            record=self._spool.record_path(key),
            log=self._spool.log_path(key),
            max_log_bytes=int(self._settings.max_log_bytes),
            setup=drivers.fpgas.setup(share.fpgas, request.bitstream, directory),
            command=tuple(launch.command),
            directory=directory,
            environment=environment,
            umask=launch.umask,
            memory=int(request.memory),
            cgroup=f"{self._cgroup}/job-{own[MARKER]}" if self._cgroup else None,
            limit=None if launch.limit is None else float(launch.limit),
            grace=float(launch.grace),
        )


def marker(spool: Spool, key: MemberKey) -> str:
    return f"{spool.folder.name}.{key[0]}.{key[1]}.{key[2]}"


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
    return {name: str(facts[fact]) for fact, names in _GANG_VARIABLES.items() for name in names}


def _without_inherited_position(environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """A job that is submitted from a gang's member or an array's task must not inherit that rank or index."""
    if b"DUETTO_JOB_ID" not in environment:
        return environment
    stale = _NEVER_INHERITED | (_GANG_NAMES if b"DUETTO_RANK" in environment else set())
    return {name: value for name, value in environment.items() if name not in stale}


def _encoded(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    return {name.encode(): value.encode(errors="surrogateescape") for name, value in variables.items()}
