"""Reads every YAML and JSON input: parses it, and then validates it against a msgspec type."""

import re
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import msgspec.inspect
import yaml

from duetto.platform.errors import InputError
from duetto.platform.formats.normalise import UnknownFieldError, normalised
from duetto.platform.units import Bytes, Seconds, format_size, parse_duration, parse_size

T = TypeVar("T")

MAX_DOCUMENT_BYTES = 64 * 1024**2
YAML_SUFFIXES = (".yaml", ".yml", ".json")
_MAX_DEPTH = 100
_MAX_VALUES = 5_000_000
_MERGE = "tag:yaml.org,2002:merge"
_GUESSED_TAGS = {"tag:yaml.org,2002:null", _MERGE}


class _TextLoader(yaml.CSafeLoader):
    """Leaves scalars as text for the schema to interpret, so `model: 3090`, `name: no` and `1e9` mean what they say."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        # `.5` is a float to YAML but not to msgspec, so scalars that start with a dot keep their guess.
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _GUESSED_TAGS or first == "."]
        for first, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_bytes(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
    """The file's content, refused if it is longer than `limit`."""
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(content) > limit:
        raise InputError(f"{path}: larger than the limit of {format_size(limit)}")
    return content


def parse_yaml(path: Path) -> Any:
    """The file as dicts, lists and text."""
    content = read_bytes(path)
    try:
        _check_extent(content)
        return yaml.load(content, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = " ".join(filter(None, (error.context, error.problem)))
        hint = ""
        if "cannot start any token" in problem:
            hint = "; YAML is indented with spaces, never tabs, and text that starts with @, ` or % needs quotes"
        raise InputError(f"{path}{line}: {problem}{hint}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not UTF-8 text ({str(error).splitlines()[0]})") from error
    except (ValueError, KeyError, AttributeError) as error:  # from PyYAML's constructors, as for `!!int many`
        raise InputError(f"{path}: a value cannot be read as its tag says ({error})") from error


def _check_extent(content: bytes) -> None:
    """A small file could otherwise overflow the parser's stack, or grow without bound through its aliases."""
    values = 0
    open_anchors: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(content, yaml.CSafeLoader):
        problem = None
        if isinstance(event, yaml.CollectionStartEvent):
            open_anchors.append((event.anchor, values))
            if len(open_anchors) > _MAX_DEPTH:
                problem = f"nested deeper than the limit of {_MAX_DEPTH}"
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_anchors.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 0)
            if values > max(_MAX_VALUES, len(content)) or any(event.anchor == anchor for anchor, _ in open_anchors):
                problem = f"its aliases make more than the limit of {_MAX_VALUES:,} values"
        values += 1
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


def validate(data: object, schema: type[T], source: str | Path) -> T:
    """`data` as a `schema`; an error names the source, the key and the cause."""
    with suppress(msgspec.ValidationError):
        return msgspec.convert(data, schema, strict=False, dec_hook=_decode_unit)
    try:
        data = normalised(data, msgspec.inspect.type_info(schema))
        return msgspec.convert(data, schema, strict=False, dec_hook=_decode_unit)
    except UnknownFieldError as error:
        cause, key = str(error), error.place
    except msgspec.ValidationError as error:
        cause, _, key = str(error).partition(" - at `$")
        if cause.endswith("got `str`") and isinstance(value := _found_at(data, key), str):
            cause = cause.removesuffix("`str`") + repr(value[:60])
    place = f", at {key.strip('.`')}" if key else ""
    raise InputError(f"{source}{place}: {cause}")


def _found_at(data: Any, key: str) -> object:
    """The value at a place such as `.nodes[0].cpus`; None if the place is within a free-form mapping."""
    with suppress(LookupError, TypeError):
        for name, number in re.findall(r"\.(\w+)|\[(\d+)\]", key):
            data = data[name or int(number)]
        return data
    return None


def read_document(path: Path, schema: type[T]) -> T:
    """The YAML or JSON file at `path`, as a `schema`."""
    data = parse_yaml(path)
    if data is None:
        raise InputError(f"{path}: the file is empty")
    return validate(data, schema, path)


def as_plain_data(document: object) -> Any:
    """The inverse of `validate`: dicts, lists and numbers that YAML and JSON can hold."""
    return msgspec.to_builtins(document, enc_hook=_encode_unit)


def _decode_unit(kind: type, value: object) -> object:
    if kind is Bytes:
        return Bytes(parse_size(str(value)))
    if kind is Seconds:
        return Seconds(parse_duration(str(value), bare_is_seconds=True))
    raise NotImplementedError(kind)


def _encode_unit(value: object) -> float:
    if isinstance(value, Bytes):
        return int(value)
    if isinstance(value, Seconds):
        return float(value)
    raise NotImplementedError(type(value))
