"""Loads the `Topology` that a user names with `--topology`, and writes one as YAML."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from duetto.platform.errors import InputError
from duetto.platform.formats.documents import YAML_SUFFIXES, as_plain_data, parse_yaml, validate
from duetto.platform.formats.packaged import packaged_files
from duetto.platform.formats.tables.text import open_text
from duetto.platform.topology import Topology


def load_topology(name_or_file: str | Path) -> Topology:
    """A packaged topology (`local`, `cloud`, `embedded`), or the one in a YAML file or a list of nodes."""
    packaged = packaged_files("topology")
    path = packaged.get(name_or_file, Path(name_or_file)) if isinstance(name_or_file, str) else name_or_file
    if not os.path.exists(path):  # noqa: PTH110 (`Path.exists` raises for a name that is too long)
        raise InputError(f"topology {str(path)!r} is neither a file nor one of {', '.join(packaged)}")
    if path.suffix.lower() not in YAML_SUFFIXES and path.is_file():
        from duetto.platform.formats.nodelists import read_node_list  # loads polars

        with open_text(path) as file:
            if listed := read_node_list(file):
                return listed
    data = parse_yaml(path)
    if data is None:
        raise InputError(f"{path}: the file is empty")
    return _described(data, path)


def as_topology(given: Topology | str | Path) -> Topology:
    return given if isinstance(given, Topology) else load_topology(given)


def topology_from_config(config: Mapping[str, Any]) -> Topology:
    """The topology in a composed config: `{file: PATH}`, `{discover: true}`, or its nodes and links."""
    if set(config) == {"file"}:
        return load_topology(Path(config["file"]))
    return _described(config, "topology")


def topology_as_yaml(topology: Topology) -> str:
    """Text that `load_topology` reads back, with one line for each node and link."""
    lines = []
    for key, value in as_plain_data(topology).items():
        if isinstance(value, tuple | list):
            lines += [f"{key}:", *(f"  - {_flow(item)}" for item in value)]
        else:
            lines.append(f"{key}: {_readable(key, value)}")
    return "\n".join(lines)


def _flow(item: object) -> str:
    plain = _readable("", item)
    return yaml.safe_dump(plain, default_flow_style=True, sort_keys=False, width=math.inf, allow_unicode=True).strip()


def _readable(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _readable(name, item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [_readable(key, item) for item in value]
    if key == "memory" and isinstance(value, int):
        units = (("GiB", 1024**3), ("MiB", 1024**2), ("B", 1))
        return next(f"{value // size}{unit}" for unit, size in units if value % size == 0)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _described(data: object, source: str | Path) -> Topology:
    if data in ({"discover": True}, {"discover": "true"}):
        from duetto.platform.devices.discovery import discover_node

        return Topology(nodes=(discover_node(),))
    return validate(data, Topology, source)
