"""The file of loads that live runs have measured, for training the estimator. Each line is a JSON document."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from duetto.platform.chains.colocation_cost import AnalyticModel, Mappings
from duetto.platform.chains.devices import DevicePool
from duetto.platform.chains.files import MixFile
from duetto.platform.chains.rates import Floats
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import as_plain_data, validate
from duetto.platform.hardware import Links, by_model
from duetto.platform.home import Home
from duetto.platform.topology import DeviceGroup, Link

VERSION = 1


class MeasuredLoads(Struct, frozen=True):
    """These mappings of one mix gave these loads. A load that was not measured is 0."""

    model: AnalyticModel
    mappings: Mappings
    loads: Floats


class _MeasurementLine(Struct, frozen=True):
    version: int
    mix: MixFile
    units: tuple[DeviceGroup, ...]
    links: tuple[Link, ...]
    mapping: list[int]
    loads: list[list[float]]


def default_path() -> Path:
    return Home().root / "colocation.jsonl"


def append_measurement(path: Path, model: AnalyticModel, mapping: Mappings, loads: Floats) -> None:
    mix, links = MixFile.of(model.networks), model.pool.links.described
    record = _MeasurementLine(VERSION, mix, tuple(model.units), links, mapping.tolist(), loads.tolist())
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:  # Several runs may share the file, so a line is one write.
        file.write(msgspec.json.encode(as_plain_data(record)) + b"\n")


def read_measurements(path: Path) -> Iterator[MeasuredLoads]:
    """Read the measurements of mixes whose layers are described. A last line that is still being written is skipped."""
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n") and line.strip() and (loads := _parse_line(line, f"{path}, line {number}")):
                    yield loads
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def _parse_line(line: bytes, place: str) -> MeasuredLoads | None:
    try:
        data = msgspec.json.decode(line, type=dict)
    except msgspec.DecodeError as error:
        raise InputError(f"{place}: {error}") from error
    if data.get("version") != VERSION:
        raise InputError(f"{place}: version {data.get('version')}, and this Duetto reads version {VERSION}")
    record = validate(data, _MeasurementLine, place)
    model = AnalyticModel(record.mix.parsed(), DevicePool(by_model(record.units), Links(record.links)))
    units = range(len(model.units))
    fits = len(record.mapping) == len(model.blocks) and all(unit in units for unit in record.mapping)
    if not fits or [len(row) for row in record.loads] != [len(model.networks)] * len(units):
        raise InputError(f"{place}: the mapping or the loads do not match the mix")
    described = all(block.layers for block in model.blocks)
    return MeasuredLoads(model, np.array([record.mapping]), np.array([record.loads])) if described else None
