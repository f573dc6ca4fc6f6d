"""Describes all that is public, one item to a line. After a deliberate change, write the snapshot again with:

make reference
"""

import dataclasses
import enum
import importlib
import inspect
from functools import cached_property
from pathlib import Path

import msgspec
import yaml

from duetto.actors.scheduler.settings import ServiceSettings
from duetto.platform import api
from duetto.platform.core.rules import Rules
from duetto.platform.formats.packaged import CONF
from duetto.platform.formats.traces.mapping import ColumnMapping
from duetto.platform.formats.traces.settings import TraceSettings
from duetto.platform.topology import Topology
from duetto.slurm.folder import COMMANDS as SLURM_COMMANDS
from tests.support.commands import all_commands

SNAPSHOT = Path(__file__).with_name("public_surface.txt")
MODULES = (
    "duetto", "duetto.job", "duetto.workflows", "duetto.models", "duetto.pipeline", "duetto.colocate",
    "duetto.simulation", "duetto.policy", "duetto.envs",
)  # fmt: skip
SCHEMAS = {"rules": Rules, "trace": TraceSettings, "topology": Topology, "format": ColumnMapping}


def describe():
    return [*python_lines(), *command_lines(), *config_lines(), *proto_lines()]


def python_lines():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"python {module.__name__}.{name}"
            if inspect.isclass(value):
                yield from _class_lines(path, value)
            else:
                yield path + (signature_of(value) if callable(value) else f": {type(value).__name__}")


def _class_lines(path, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("duetto")]
    if issubclass(cls, enum.Enum):
        yield from (f"{path}.{member.name} = {member.value!r}" for member in cls)
        return
    if issubclass(cls, BaseException):
        yield f"{path}: an exception under {', '.join(base.__name__ for base in cls.__bases__)}"
    elif issubclass(cls, msgspec.Struct | tuple) or dataclasses.is_dataclass(cls):
        yield path + signature_of(cls)
    else:
        constructor = next((vars(base)["__init__"] for base in own if "__init__" in vars(base)), None)
        yield path + (signature_of(constructor) if constructor and not getattr(cls, "_is_protocol", False) else "")
    members = {name: member for base in reversed(own) for name, member in vars(base).items()}
    for name, member in sorted(members.items()):
        member = getattr(member, "__func__", member)
        if name.startswith("_") and name not in ("__enter__", "__iter__", "__len__"):
            continue
        if isinstance(member, property | cached_property):
            yield f"{path}.{name}"
        elif inspect.isfunction(member):
            yield f"{path}.{name}{signature_of(member)}"


def signature_of(function):
    """Names, kinds and defaults. Annotations are left out, because each version of Python prints them differently."""
    signature = inspect.signature(function)
    parameters = [
        each.replace(annotation=each.empty, default=each.default if _is_plain(each.default) else ...)
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty)).replace("Ellipsis", "...")


def _is_plain(default):
    return default is inspect.Parameter.empty or isinstance(default, str | int | float | tuple | None)


def command_lines():
    yield from (f"command {name}" for name in SLURM_COMMANDS)
    for words, command in sorted(all_commands().items()):
        name = " ".join(("command duetto", *words))
        yield name
        arguments = [each for each in command.params if each.opts[0][0] != "-"]
        yield from (f"{name}: argument {n}" + "..." * (each.nargs == -1) for n, each in enumerate(arguments, 1))
        for option in (each for each in command.params if each not in arguments):
            value = "" if option.is_flag else " VALUE"
            yield from (f"{name} {spelling}{value}" for spelling in (*option.opts, *option.secondary_opts))


def config_lines():
    for path in sorted(CONF.rglob("*.yaml")):
        name = path.relative_to(CONF).with_suffix("").as_posix()
        yield f"config {name}"
        if path.parent.name not in SCHEMAS:  # those files are data, and their keys are the schema's
            yield from (f"config {name} {key}" for key in sorted(set(_keys(yaml.safe_load(path.read_text())))))
    for name, schema in {**SCHEMAS, "service": ServiceSettings}.items():
        yield from (f"config {name}.{key}" for key in dict.fromkeys(_fields(msgspec.inspect.type_info(schema))))


def _keys(config):
    for key, value in config.items():
        if key == "defaults":
            yield from (group for entry in value if isinstance(entry, dict) for group in entry)
        else:
            yield str(key)
            yield from (f"{key}.{below}" for below in (_keys(value) if isinstance(value, dict) else ()))


def _fields(kind):
    for field in getattr(kind, "fields", ()):
        yield field.encode_name
        yield from (f"{field.encode_name}.{below}" for below in _fields(field.type))
    inner = [getattr(kind, name, None) for name in ("type", "item_type", "value_type")]
    for each in filter(None, [*inner, *getattr(kind, "types", ())]):
        yield from _fields(each)


def proto_lines():
    for path in sorted(Path(api.__file__).parent.glob("*.proto")):
        file = importlib.import_module(f"{api.__name__}.generated.{path.stem}_pb2").DESCRIPTOR
        for service in file.services_by_name.values():
            for method in service.methods:
                reply = "stream " * method.server_streaming + method.output_type.name
                request = "stream " * method.client_streaming + method.input_type.name
                yield f"proto {service.full_name}/{method.name}({request}) returns {reply}"
        for kind in file.enum_types_by_name.values():
            yield from (f"proto {kind.full_name}.{value.name} = {value.number}" for value in kind.values)
        for message in file.message_types_by_name.values():
            for field in message.fields:
                yield f"proto {message.full_name}.{field.name} = {field.number}: {_field_type(field)}"


def _field_type(field):
    if field.message_type and field.message_type.GetOptions().map_entry:
        return f"map<{', '.join(map(_field_type, field.message_type.fields))}>"
    scalars = {getattr(field, name): name[5:].lower() for name in dir(field) if name.startswith("TYPE_")}
    named = field.message_type or field.enum_type
    repeated = field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED
    return "repeated " * repeated + (named.name if named else scalars[field.type])


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(describe()) + "\n", encoding="utf-8")
