"""Writes the manual's reference pages from the code. After a change to a command, a setting or a docstring, run:

make reference
"""

import ast
import enum
import importlib
import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path

import msgspec

from duetto.actors.scheduler.settings import ServiceSettings, load_config
from duetto.platform.formats.packaged import CONF
from duetto.platform.formats.traces.mapping import ColumnMapping
from duetto.platform.formats.traces.settings import TraceSettings
from duetto.platform.home import Home
from duetto.platform.topology import Topology
from duetto.platform.units import Bytes, Seconds, format_duration
from duetto.platform.workloads.sessions import Habits
from tests.docs.public_surface import MODULES, signature_of
from tests.support.commands import all_commands

FOLDER = Path(__file__).resolve().parents[2] / "docs/reference"
GENERATED = "<!-- Written by `make reference`. Change the code, not this page. -->"
SCHEMAS = (
    ("The service", ServiceSettings, "", "For `serve` and `up`. In a simulation, the rules are off by default."),
    ("Topologies", Topology, "", "The keys of a [topology file](../admin/topology.md)."),
    ("Reading a log", TraceSettings, "trace.", "For `simulate` and `compare`."),
    ("Column mappings", ColumnMapping, "", "The keys of a [mapping file](../research/logs.md#other-tables)."),
    ("Generated workloads", Habits, "workload.", "Write `+workload.KEY` for a key that the workload's file lacks."),
)
SHOWN_FILES = ("simulate.yaml", "train.yaml", "policy/*.yaml", "trainer/**/*.yaml", "task/*.yaml")


def page(name):
    blocks = {"commands.md": commands, "settings.md": settings, "python.md": python}[name]()
    return "\n\n".join([GENERATED, *filter(None, blocks)]) + "\n"


def table(header, rows):
    def line(cells):
        return "| " + " | ".join(" ".join(str(cell).split()).replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(header), "|" + "---|" * len(header), *map(line, rows)]) if rows else ""


def commands():
    yield "# Commands"
    yield "This page has the text of `duetto COMMAND --help` for every command."
    for words, command in sorted(all_commands().items()):
        if not words or command.hidden:
            continue
        yield f"{'#' * (len(words) + 1)} duetto {' '.join(words)}"
        yield inspect.cleandoc(command.help or "").replace("\b\n", "").replace("\\[", "[")
        shown = [each for each in command.params if not getattr(each, "hidden", False)]
        yield table(("Argument or option", "Meaning"), [(f"`{spelling(each)}`", meaning(each)) for each in shown])


def spelling(parameter):
    if parameter.opts[0][0] != "-":
        return parameter.metavar or parameter.name.upper() + "..." * (parameter.nargs == -1)
    value = "" if parameter.is_flag else f" {parameter.metavar or 'VALUE'}"
    return ", ".join((*parameter.opts, *parameter.secondary_opts)) + value


def meaning(parameter):
    default = parameter.default.value if isinstance(parameter.default, enum.Enum) else parameter.default
    is_shown = parameter.show_default and default and type(default) in (str, int, float)
    return (parameter.help or "").replace("\\[", "[") + (f" The default is `{default}`." if is_shown else "")


def settings():
    yield "# Settings"
    yield "A size is bytes, or text such as `16GiB`. A duration is seconds, or text such as `2h`."
    unset = dict.fromkeys(("topology", "policy", "config", "config_dir"))
    service = load_config(Home("/nonexistent"), {}, (), **unset).settings
    seen = set()
    for title, schema, prefix, introduction in SCHEMAS:
        yield from (f"## {title}", introduction)
        yield from schema_tables(schema, prefix, seen, service if schema is ServiceSettings else None)
    yield "## Packaged choices"
    groups = sorted({path.parent for path in CONF.glob("*/*.yaml")})
    rows = [(each.name, ", ".join(f"`{path.stem}`" for path in sorted(each.glob("*.yaml")))) for each in groups]
    yield table(("Group", "Choices"), rows)
    yield "## Hydra configs"
    yield "Any key in these files can be changed by a trailing `key=value` word."
    for path in (path for pattern in SHOWN_FILES for path in sorted(CONF.glob(pattern))):
        yield from (f"### {path.relative_to(CONF)}", f"```yaml\n{path.read_text().strip()}\n```")


def schema_tables(schema, prefix, seen, defaults):
    seen.add(schema)
    fields, comments = msgspec.structs.fields(schema), field_comments(schema)
    rows = [
        (f"`{prefix}{each.encode_name}`", default_of(each, defaults), comments.get(each.name, "")) for each in fields
    ]
    yield table(("Key", "Default", "Meaning"), rows)
    for field in fields:
        for inner, step in nested_schemas(msgspec.inspect.type_info(field.type)):
            if inner not in seen:
                yield from (f"### `{prefix}{field.encode_name}{step}`", own_docstring(inner))
                yield from schema_tables(
                    inner, f"{prefix}{field.encode_name}{step}.", seen, getattr(defaults, field.name, None)
                )


def nested_schemas(kind, step=""):
    if isinstance(kind, msgspec.inspect.StructType):
        yield kind.cls, step
    for name, below in (("type", ""), ("item_type", ".N"), ("value_type", ".NAME")):
        if inner := getattr(kind, name, None):
            yield from nested_schemas(inner, step + below)
    for inner in getattr(kind, "types", ()):
        yield from nested_schemas(inner, step)


def default_of(field, defaults):
    value = getattr(defaults, field.name, field.default)
    if isinstance(value, msgspec.Struct):
        return "on" if field.default is None else ""
    if value is msgspec.NODEFAULT or value in (None, (), {}, ""):
        return ""
    if isinstance(value, Seconds):
        return format_duration(value)
    return f"{value:,}" if isinstance(value, Bytes) else f"`{msgspec.json.encode(value).decode().strip(chr(34))}`"


def field_comments(cls):
    """By field, the comment at the end of its line or on the lines above it."""
    comments = {}
    for base in (each for each in reversed(cls.__mro__) if each.__module__.startswith("duetto")):
        source = textwrap.dedent(inspect.getsource(base))
        lines, body = source.splitlines(), ast.parse(source).body[0].body
        for node in (each for each in body if isinstance(each, ast.AnnAssign)):
            first = node.lineno - 1
            while lines[first - 1].lstrip().startswith("#"):
                first -= 1
            texts = re.findall(r"(?:^\s*|  )# (?!noqa|type:)(.*)", "\n".join(lines[first : node.end_lineno]), re.M)
            comments[node.target.id] = as_sentence(" ".join(texts))
    return comments


def as_sentence(text):
    return text and text[0].upper() + text[1:] + "." * (not text.endswith("."))


def own_docstring(value):
    """Python makes up a docstring for a dataclass or a named tuple that has none."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if text.startswith(f"{getattr(value, '__name__', '')}(") else text


def python():
    yield "# Python"
    yield "These modules and names are public, and later releases keep them working."
    for module in map(importlib.import_module, MODULES):
        yield from (f"## {module.__name__}", own_docstring(module))
        for name in sorted(module.__all__):
            value = getattr(module, name)
            yield f"### {module.__name__}.{name}"
            if inspect.isclass(value):
                yield from class_blocks(name, value)
            elif callable(value):
                yield from (f"`{name}{signature_of(value)}`", own_docstring(value))
            else:
                yield f"A constant of type `{type(value).__name__}`."


def class_blocks(name, cls):
    if "__init__" in vars(cls) and not getattr(cls, "_is_protocol", False) and not field_comments(cls):
        yield f"`{name}{signature_of(cls.__init__)}`"
    yield own_docstring(cls)
    if issubclass(cls, enum.Enum):
        yield ", ".join(f"`{member.name}`" for member in cls)
        return
    rows = [(f"`{field}`", text) for field, text in field_comments(cls).items() if field[0] != "_"]
    own = [base for base in reversed(cls.__mro__) if base.__module__.startswith("duetto")]
    for member, value in {key: each for base in own for key, each in vars(base).items() if key[0] != "_"}.items():
        value = getattr(value, "__func__", value)
        if isinstance(value, property | cached_property):
            rows.append((f"`{member}`", own_docstring(value)))
        elif inspect.isfunction(value):
            rows.append((f"`{member}{signature_of(value)}`", own_docstring(value)))
    yield table(("Member", "Meaning"), rows)


if __name__ == "__main__":
    for name in ("commands.md", "settings.md", "python.md"):
        (FOLDER / name).write_text(page(name), encoding="utf-8")
