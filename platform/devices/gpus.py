"""The driver for NVIDIA GPUs: finds them through NVML, and tells a job which ones it has."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from duetto.platform.devices.models import model_name
from duetto.platform.devices.sysfs import drm_devices, numa_node

log = logging.getLogger(__name__)

_NVIDIA_MAJOR = 195


class Card(Struct, frozen=True):
    """A physical GPU, which may be divided into MIG instances."""

    number: int  # its position on the PCI bus; NVML's own index need not follow that order
    uuid: str
    model: str
    numa: int | None = None
    device_files: tuple[tuple[int, int], ...] = ()  # by major and minor number


class Gpu(Struct, frozen=True):
    """A whole card, or one MIG instance."""

    card: Card
    uuid: str
    model: str
    memory: int | None = None
    watts: float = 0.0


def find_gpus() -> list[Gpu]:
    """Every GPU of this machine, in the order of `nvidia-smi`; none if it has no NVIDIA driver."""
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return []
    gpus = []
    try:
        addresses = [_pci_address(nvml, index) for index in range(nvml.nvmlDeviceGetCount())]
        bus_order = sorted(range(len(addresses)), key=addresses.__getitem__ if all(addresses) else None)
        for index, address in enumerate(addresses):
            try:
                gpus += _gpus_of_card(nvml, index, bus_order.index(index), address)
            except nvml.NVMLError as error:
                log.warning("GPU %d is left out: %s", index, error)
    finally:
        nvml.nvmlShutdown()
    return gpus


def visible(gpus: Sequence[Gpu], mask: str | None) -> list[Gpu]:
    """The GPUs that this value of CUDA_VISIBLE_DEVICES names. As in CUDA, the list ends at the first invalid entry.

    An entry that names a card stands for all of its MIG instances.
    """
    if mask is None:
        return list(gpus)
    shown: list[Gpu] = []
    for entry in map(str.strip, mask.split(",")):
        if entry.startswith("MIG-"):
            matches = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
            is_unique = len(matches) == 1
        else:
            by_uuid = entry.startswith("GPU-")
            matches = [
                gpu for gpu in gpus if (gpu.card.uuid.startswith(entry) if by_uuid else entry == str(gpu.card.number))
            ]
            is_unique = len({gpu.card for gpu in matches}) == 1
        if not is_unique or any(gpu in shown for gpu in matches):
            break
        shown += matches
    return shown


def mask_warning(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> str | None:
    """By default CUDA numbers the fastest card first, and NVML cannot tell which card that is."""
    mask = environment.get("CUDA_VISIBLE_DEVICES", "")
    if (
        any(entry.strip().isdigit() for entry in mask.split(","))
        and len({gpu.card.model for gpu in gpus}) > 1
        and environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    ):
        return (
            f"CUDA_VISIBLE_DEVICES={mask} is read in PCI order, which may differ from CUDA's on a machine with several "
            "models; give UUIDs from `nvidia-smi -L`, or set CUDA_DEVICE_ORDER=PCI_BUS_ID"
        )
    return None


def utilization(uuids: Iterable[str]) -> dict[str, float]:
    """The part of the last moment in which each GPU ran a kernel. MIG instances do not report it."""
    import pynvml as nvml

    busy = {}
    with suppress(nvml.NVMLError):
        nvml.nvmlInit()
        for uuid in uuids:
            with suppress(nvml.NVMLError):
                busy[uuid] = nvml.nvmlDeviceGetUtilizationRates(nvml.nvmlDeviceGetHandleByUUID(uuid)).gpu / 100
        nvml.nvmlShutdown()
    return busy


class GpuDriver:
    def __init__(self, usable: Sequence[Gpu], installed: int) -> None:
        self._usable = usable
        self._installed = installed

    def variables(self, numbers: Sequence[int]) -> dict[str, str]:
        """A job without GPUs sees none."""
        return {"CUDA_VISIBLE_DEVICES": ",".join(map(self._cuda_name, numbers)), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def numa(self, numbers: Sequence[int]) -> list[int | None]:
        return [self._usable[number].card.numa if number < len(self._usable) else None for number in numbers]

    def real(self, numbers: Sequence[int]) -> list[Gpu]:
        return [self._usable[number] for number in numbers if number < len(self._usable)]

    def _cuda_name(self, number: int) -> str:
        """A real GPU is named by its UUID. An emulated one gets a number that no real GPU has."""
        emulated = number - len(self._usable)
        return self._usable[number].uuid if emulated < 0 else str(self._installed + emulated)


def _if_supported(nvml: Any, query: Any, *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except nvml.NVMLError:  # such as the memory of a GPU that shares the host's, or an empty MIG slot
        return None


def _pci_address(nvml: Any, index: int) -> str:
    handle = _if_supported(nvml, nvml.nvmlDeviceGetHandleByIndex, index)
    pci = None if handle is None else _if_supported(nvml, nvml.nvmlDeviceGetPciInfo, handle)
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else ""


def _gpus_of_card(nvml: Any, index: int, number: int, address: str) -> list[Gpu]:
    def identify(handle: Any) -> tuple[str, str]:
        return nvml.nvmlDeviceGetUUID(handle), model_name(nvml.nvmlDeviceGetName(handle))

    def describe(handle: Any) -> Gpu:
        memory = _if_supported(nvml, nvml.nvmlDeviceGetMemoryInfo, handle)
        milliwatts = _if_supported(nvml, nvml.nvmlDeviceGetPowerManagementLimit, handle) or 0
        return Gpu(card, *identify(handle), memory.total if memory else None, milliwatts / 1000)

    whole = nvml.nvmlDeviceGetHandleByIndex(index)
    minor = _if_supported(nvml, nvml.nvmlDeviceGetMinorNumber, whole)
    files = (() if minor is None else ((_NVIDIA_MAJOR, minor),)) + (drm_devices(address) if address else ())
    card = Card(number, *identify(whole), numa_node(address) if address else None, files)
    mig_mode = _if_supported(nvml, nvml.nvmlDeviceGetMigMode, whole)
    if not mig_mode or mig_mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        return [describe(whole)]
    slots = range(nvml.nvmlDeviceGetMaxMigDeviceCount(whole))
    instances = [_if_supported(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, whole, slot) for slot in slots]
    return [describe(instance) for instance in instances if instance is not None]
