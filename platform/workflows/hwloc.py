"""Makes a topology, with its shared resources, from the XML that hwloc's `lstopo` writes."""

from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from duetto.platform.devices.models import model_name
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import read_bytes, validate
from duetto.platform.topology import Topology

_COMPUTE_INTERFACES = ("cuda", "nvml", "opencl", "rsmi", "ze")
_3D_CONTROLLER, _ACCELERATOR, _XILINX = "0302", "1200", "[10ee:"


class _PciCard(NamedTuple):
    address: str
    kind: str
    model: str
    port: str  # the root port that all its traffic to the host crosses
    bandwidth: float


def read_hwloc(path: Path) -> Topology:
    """One node, named after the file. CPUs are numbered in the system's order, and cards in that of the PCI bus."""
    try:
        root = ElementTree.fromstring(read_bytes(path))
        if root.tag != "topology" or not _objects(root, "PU"):
            raise InputError(f"{path}: not an hwloc topology; make one with `lstopo machine.xml`")
        return validate(_describe(root, path.stem), Topology, path)
    except InputError:
        raise
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path}: not valid hwloc XML ({error})") from error


def _objects(element: Element, kind: str) -> list[Element]:
    return [found for found in element.iter("object") if found.get("type") == kind]


def _describe(root: Element, name: str) -> dict[str, Any]:
    threads = sorted(int(thread.attrib["os_index"]) for thread in _objects(root, "PU"))

    def cpus_of(element: Element) -> list[int]:
        mask = int("".join(word.removeprefix("0x").zfill(8) for word in element.attrib["cpuset"].split(",")), 16)
        return [number for number, thread in enumerate(threads) if mask >> thread & 1]

    cores = [cpus for core in _objects(root, "Core") if len(cpus := cpus_of(core)) > 1]
    shared = [{"name": f"core-{n}", "kind": "core", "cpus": cpus} for n, cpus in enumerate(cores)]
    memories, served = _objects(root, "NUMANode"), set[int]()
    for number, memory in enumerate(memories):
        if cpus := sorted(set(cpus_of(memory)) - served):  # a second tier of memory has the same CPUs as the first
            shared.append({"name": f"memory-{number}", "kind": "memory", "cpus": cpus})
            served.update(cpus)

    cards = sorted(_cards(root), key=lambda card: (card.kind != "gpu", card.address))
    links: dict[str, dict[str, Any]] = {}
    for kind, alike in groupby(cards, lambda card: card.kind):
        for number, card in enumerate(alike):
            link = links.setdefault(card.port, {"name": f"pcie-{len(links)}", "kind": "pcie"})
            link.setdefault(f"{kind}s", []).append(number)
    runs = groupby(cards, lambda card: (card.kind, card.model))
    bandwidths = {card.model: card.bandwidth for card in sorted(cards, key=lambda card: card.bandwidth)}
    node = {
        "name": name,
        "cpus": len(threads),
        "memory": sum(int(memory.get("local_memory", 0)) for memory in memories) or None,
        "devices": [{"kind": kind, "model": model, "count": len(list(run))} for (kind, model), run in runs],
        "shared": [*shared, *links.values()],
    }
    return {"nodes": [node], "links": [{"between": ["cpu", m], "bandwidth": b} for m, b in bandwidths.items() if b]}


def _cards(root: Element) -> list[_PciCard]:
    ports: dict[Element, str] = {}
    for bridge in _objects(root, "Bridge"):  # outer ones come first; a host bridge has no address
        if address := bridge.get("pci_busid"):
            ports = dict.fromkeys(_objects(bridge, "PCIDev"), address) | ports
    cards = {}
    for device in _objects(root, "PCIDev"):
        address, identity = device.attrib["pci_busid"].rpartition(".")[0], device.get("pci_type", "")
        computes = any(found.get("name", "").startswith(_COMPUTE_INTERFACES) for found in _objects(device, "OSDev"))
        if _XILINX in identity and (computes or identity.startswith(_ACCELERATOR)):
            kind, model = "fpga", "fpga"
        elif computes or identity.startswith(_3D_CONTROLLER):
            product = device.find(".//info[@name='GPUModel']")
            kind, model = "gpu", model_name("" if product is None else product.get("value", ""))
        else:
            continue
        speed = float(device.get("pci_link_speed", 0)) * 1e9
        cards[address] = _PciCard(address, kind, model, ports.get(device, address), round(speed))
    return list(cards.values())
