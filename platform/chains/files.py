"""Reading and writing chain files and mix files, in YAML or JSON."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import yaml
from msgspec import Meta, field, structs

from duetto.platform.chains.kernels import CONSTANT, Chain, FittedKernel, Formula, Kernel, Network, factors
from duetto.platform.chains.layers import Layer, Shape, Size
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import as_plain_data, read_document
from duetto.platform.formats.outputs import output_file
from duetto.platform.topology import Document, Link, Name, NonNegative
from duetto.platform.units import Seconds, parse_duration, parse_size

VERSION = 1
MAX_KERNELS = 512
MAX_NETWORKS = 16
_MAX_DEGREE = 6

_Amount = str | float | dict[str, float] | None  # An amount is a number, text with a unit, or a formula.


class _KernelEntry(Document, frozen=True):
    name: Name
    seconds: dict[Name, _Amount] | None = None
    output_bytes: _Amount = None
    memory: _Amount = None
    transfers: dict[Name, dict[Name, NonNegative]] = field(default_factory=dict)
    layers: tuple[Layer, ...] = ()


_KernelEntries = Annotated[tuple[_KernelEntry, ...], Meta(min_length=1, max_length=MAX_KERNELS)]
_Blocks = Annotated[tuple[Annotated[int, Meta(ge=1)], ...], Meta(max_length=MAX_KERNELS)]


class _Versioned(Document, frozen=True, kw_only=True):
    version: int | None = None

    def __post_init__(self) -> None:
        if self.version not in (None, VERSION):
            raise ValueError(f"the file has version {self.version}, and this Duetto reads version {VERSION}")


class _ChainFile(_Versioned, frozen=True, kw_only=True):
    name: Name | None = None
    program: str | None = None
    example: str | None = None
    input_shape: Shape = ()
    blocks: _Blocks = ()
    typical: dict[Name, NonNegative] = field(default_factory=dict)
    ranges: dict[Name, tuple[NonNegative, NonNegative]] = field(default_factory=dict)
    links: tuple[Link, ...] = ()
    kernels: _KernelEntries


class _NetworkEntry(Document, frozen=True, kw_only=True):
    name: Name
    priority: float = 1.0
    min_throughput: float = 0.0
    max_throughput: float | None = None
    latency_target: Seconds | None = None
    source: str | None = None
    example: str | None = None
    input_shape: Shape = ()
    sizes: dict[Name, Size] = field(default_factory=dict)
    blocks: _Blocks = ()
    kernels: _KernelEntries


class MixFile(_Versioned, frozen=True, kw_only=True):
    networks: Annotated[tuple[_NetworkEntry, ...], Meta(min_length=1, max_length=MAX_NETWORKS)]

    @classmethod
    def of(cls, networks: Sequence[Network]) -> "MixFile":
        entries = (
            _NetworkEntry(
                name=network.name,
                priority=float(network.priority),
                min_throughput=float(network.min_throughput),
                max_throughput=float(network.max_throughput) if math.isfinite(network.max_throughput) else None,
                latency_target=Seconds(network.latency_target) if math.isfinite(network.latency_target) else None,
                source=network.source,
                example=network.example,
                input_shape=network.input_shape,
                sizes=dict(network.sizes),
                blocks=network.blocks,
                kernels=tuple(map(_block_entry, network.kernels)),
            )
            for network in networks
        )
        return cls(version=VERSION, networks=tuple(entries))

    def parsed(self) -> tuple[Network, ...]:
        require_distinct((entry.name for entry in self.networks), "networks")
        return tuple(
            Network(
                entry.name,
                tuple(_parse_block(kernel, entry.name) for kernel in entry.kernels),
                entry.priority,
                entry.min_throughput,
                math.inf if entry.max_throughput is None else entry.max_throughput,
                entry.source,
                entry.input_shape,
                entry.example,
                entry.blocks,
                entry.sizes,
                math.inf if entry.latency_target is None else float(entry.latency_target),
            )
            for entry in self.networks
        )


def read_chain(path: str | Path) -> Chain:
    document = read_document(Path(path), _ChainFile)
    try:
        kernels = tuple(_parse_kernel(entry, f"kernel {entry.name!r}") for entry in document.kernels)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return Chain(kernels, **{name: getattr(document, name) for name in Chain.__struct_fields__ if name != "kernels"})


def write_chain(chain: Chain, path: str | Path) -> None:
    entries = (
        _KernelEntry(
            kernel.name,
            {model: _formula_entry(formula) for model, formula in kernel.seconds.items()},
            _formula_entry(kernel.output_bytes) or None,
            _formula_entry(kernel.memory) or None,
            {source: dict(times) for source, times in kernel.transfers.items()},
        )
        for kernel in chain.kernels
    )
    document = _ChainFile(
        version=VERSION,
        name=chain.name,
        program=chain.program,
        example=chain.example,
        input_shape=chain.input_shape,
        blocks=chain.blocks,
        typical=dict(chain.typical),
        ranges=dict(chain.ranges),
        links=chain.links,
        kernels=tuple(entries),
    )
    _write(document, Path(path))


def read_mix(path: str | Path) -> tuple[Network, ...]:
    document = read_document(Path(path), MixFile)
    try:
        return document.parsed()
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def write_mix(networks: Sequence[Network], path: str | Path) -> None:
    _write(MixFile.of(networks), Path(path))


def require_distinct(names: Iterable[str], things: str) -> None:
    for name, uses in Counter(names).items():
        if uses > 1:
            raise InputError(f"{uses} {things} are named {name!r}")


def _parse_kernel(entry: _KernelEntry, owner: str) -> FittedKernel:
    if not entry.seconds:
        raise InputError(f"{owner} has no time; give `seconds` for at least one device model")
    seconds = {}
    for model, amount in entry.seconds.items():
        if amount is None or amount in ("", {}):
            raise InputError(f"{owner}: its time on {model!r} is missing; leave out a model that cannot run it")
        seconds[model] = _parse_formula(amount, f"{owner}: its time on {model!r}", is_time=True)
    output_bytes = _parse_formula(entry.output_bytes, f"{owner}: output_bytes", is_time=False)
    memory = _parse_formula(entry.memory, f"{owner}: memory", is_time=False)
    return FittedKernel(entry.name, seconds, output_bytes, memory, entry.transfers)


def _parse_block(entry: _KernelEntry, network: str) -> Kernel:
    owner = f"kernel {entry.name!r} of network {network!r}"
    chain = Chain((_parse_kernel(entry, owner),))
    if chain.features:
        raise InputError(f"{owner}: a mix takes plain times and sizes, not formulas")
    return structs.replace(chain.at()[0], layers=entry.layers)


def _block_entry(kernel: Kernel) -> _KernelEntry:
    transfers = {source: dict(times) for source, times in kernel.transfers.items()}
    sizes = (round(size) or None for size in (kernel.output_bytes, kernel.memory))
    seconds: dict[str, _Amount] = {model: float(time) for model, time in kernel.seconds.items()}
    return _KernelEntry(kernel.name, seconds, next(sizes), next(sizes), transfers, kernel.layers)


def _parse_formula(amount: _Amount, subject: str, *, is_time: bool) -> Formula:
    if amount is None:
        return {}
    if isinstance(amount, str):
        digits = amount.strip().lstrip("+-")
        try:
            size = parse_duration(digits, bare_is_seconds=True) if is_time else parse_size(digits)
        except InputError as error:
            raise InputError(f"{subject}: {error}") from error
        amount = -size if amount.strip().startswith("-") else size
    formula = amount if isinstance(amount, dict) else {CONSTANT: float(amount)}
    for term, coefficient in formula.items():
        if coefficient < 0:
            raise InputError(f"{subject} is negative ({coefficient:g})")
        if not coefficient <= 1e18:
            raise InputError(f"{subject} is {coefficient}, not a number up to 1e18")
        if len(factors(term)) > _MAX_DEGREE or not all(name.isidentifier() for name in factors(term)):
            raise InputError(f"{subject}: {term!r} is not a product of up to {_MAX_DEGREE} features, as in rows*width")
    return formula


def _formula_entry(formula: Formula) -> _Amount:
    return formula.get(CONSTANT, 0.0) if set(formula) <= {CONSTANT} else dict(formula)


class _Dumper(yaml.SafeDumper):
    """This writes a tuple of plain values, such as a layer, on one line."""

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, tuple | list):
            return self.represent_sequence(
                "tag:yaml.org,2002:seq", data, not data or not isinstance(data[0], dict | tuple | list)
            )
        return super().represent_data(data)


def _write(document: Document, path: Path) -> None:
    text = yaml.dump(as_plain_data(document), Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=120)
    with output_file(path) as file:
        file.write(text)
