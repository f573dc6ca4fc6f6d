"""What this machine has, and how that compares with what a topology declares."""

import itertools
import logging
import os
import socket
from collections import Counter

from msgspec import Struct, structs

from duetto.platform.devices.cpus import group_cpus
from duetto.platform.devices.fpgas import Fpga, find_fpgas
from duetto.platform.devices.gpus import Gpu, find_gpus, mask_warning, visible
from duetto.platform.devices.sysfs import Processors, find_processors
from duetto.platform.topology import DeviceGroup, Node
from duetto.platform.units import Bytes, Seconds

log = logging.getLogger(__name__)

_TYPICAL_RECONFIGURATION = Seconds(5)  # assumed; a declared topology can give the measured time


class Inventory(Struct, frozen=True):
    """The devices of one machine that Duetto may use."""

    processors: Processors
    gpus: tuple[Gpu, ...] = ()
    fpgas: tuple[Fpga, ...] = ()
    gpus_installed: int = 0  # including those that CUDA_VISIBLE_DEVICES hides
    device_files: tuple[tuple[int, int], ...] = ()  # of every GPU and FPGA, by major and minor number

    def describe(self, name: str) -> Node:
        """The machine as a node of a topology."""
        devices = [
            DeviceGroup("cpu", cluster.model, speed=cluster.speed, cores=len(cluster.cpus), cpu_ids=cluster.cpus)
            for cluster in self.processors.clusters
        ]
        for (model, memory), run in itertools.groupby(self.gpus, lambda gpu: (gpu.model, gpu.memory)):
            alike = list(run)
            devices.append(DeviceGroup("gpu", model, len(alike), memory=_size(memory), watts=alike[0].watts))
        for model, cards in itertools.groupby(self.fpgas, lambda fpga: fpga.model):
            devices.append(DeviceGroup("fpga", model, len(list(cards)), reconfiguration=_TYPICAL_RECONFIGURATION))
        return Node(name, cpus=self.processors.quota, memory=_size(self.processors.memory), devices=tuple(devices))

    def confirm(self, declared: Node) -> Node:
        """The declared node, with whatever this machine lacks marked as emulated."""
        found = {"gpu": len(self.gpus), "fpga": len(self.fpgas)}
        needed: Counter[str] = Counter()
        devices = []
        for group in declared.devices:
            needed[group.kind] += group.count
            if group.kind == "cpu":
                real = all(group_cpus(group, self.processors))
            elif group.kind == "npu":
                real = group.names_backend
            else:
                real = needed[group.kind] <= found[group.kind]
            devices.append(structs.replace(group, emulated=declared.emulated or not real))
        return structs.replace(declared, devices=tuple(devices))


def take_inventory() -> Inventory:
    gpus = find_gpus()
    usable = visible(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))
    if warning := mask_warning(gpus, os.environ):
        log.warning(warning)
    installed = max([len(gpus), *(gpu.card.number + 1 for gpu in gpus)])
    fpgas = find_fpgas()
    files = {file for gpu in gpus for file in gpu.card.device_files}
    files.update(file for fpga in fpgas for file in fpga.device_files)
    return Inventory(find_processors(), tuple(usable), tuple(fpgas), installed, tuple(sorted(files)))


def discover_node() -> Node:
    """This machine, under its host name."""
    return take_inventory().describe(socket.gethostname())


def _size(amount: int | None) -> Bytes | None:
    return None if amount is None else Bytes(amount)
