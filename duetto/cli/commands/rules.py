"""`duetto rules`"""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from duetto.cli.output import JsonFlag, print_json, print_table, warn
from duetto.client import Client
from duetto.platform.errors import InputError
from duetto.platform.units import Bytes, Seconds, format_duration, format_size

PANEL = "Service"
app = typer.Typer(help="Show or change the running service's limits, quotas and other rules.")

_KEY_PART = re.compile(r'"([^"]+)"|([^."]+)')
_KEY = re.compile(r'(?:"[^"]+"|[^."]+)(?:\.(?:"[^"]+"|[^."]+))*')


@app.command()
def show(as_json: JsonFlag = False) -> None:
    """Show the rules in force, and mark those that `duetto rules set` has changed."""
    _report((), as_json)


@app.command("set")
def set_rules(
    words: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", help="The changes.", show_default=False)],
    as_json: JsonFlag = False,
) -> None:
    """Change rules, all or none. The changes outlive a restart, and override the configuration.

    The keys are those of the setting `rules`. The value null turns a rule off, or removes a quota.
    A name that holds a dot goes in double quotes.

    \b
        duetto rules set limits.default_time=4h limits.max_time=2d limits.max_priority=10
        duetto rules set 'quotas.vision.users=\\[ann, bob]' quotas.vision.gpu_models.a100=4
    """
    changes: dict[str, Any] = {}
    paths = []
    for word in words:
        key, has_value, text = word.partition("=")
        if not has_value:
            raise InputError(f"{word!r:.100} is not a change; write it as in limits.max_time=2d")
        *parents, last = path = _path(key)
        tree = changes
        for name in parents:
            tree = tree.setdefault(name, {})
            if not isinstance(tree, dict):
                raise InputError(f"{key} is within {name}, which is given a value too")
        tree[last] = _value(key, text)
        paths.append(path)
    with Client() as client:
        client.set_rules(changes)
    _report(tuple(paths), as_json)


@app.command()
def reset(
    keys: Annotated[list[str], typer.Argument(metavar="KEY...", help="Such as limits.max_time, or quotas.")],
    as_json: JsonFlag = False,
) -> None:
    """Undo changes, so that these rules are as the configuration has them."""
    paths = tuple(map(_path, keys))
    with Client() as client:
        client.set_rules(reset=[".".join(path) for path in paths])
    _report(paths, as_json)


def _path(key: str) -> tuple[str, ...]:
    if not _KEY.fullmatch(key.strip()):
        raise InputError(f"{key!r:.100} is not the key of a rule; write it as in limits.max_time")
    return tuple(quoted or plain for quoted, plain in _KEY_PART.findall(key.strip().removeprefix("rules.")))


def _value(key: str, text: str) -> object:
    """Numbers stay text, for the service to read as its schema says."""
    import yaml

    if not text.strip():
        raise InputError(f"{key} is given no value; write null to turn it off")
    if not text.lstrip().startswith(("[", "{")):
        return None if text.strip().lower() in ("null", "none") else text.strip()
    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"the value of {key} is not a list such as [ann, bob], or a mapping") from None


def _report(wanted: tuple[tuple[str, ...], ...], as_json: bool) -> None:
    """Print the rules under these keys, or all of them."""
    from duetto.platform.core.rules import Rules
    from duetto.platform.formats.documents import validate

    with Client() as client:
        info = client.info()
    for warning in (warning for warning in info["warnings"] if "duetto rules" in warning):
        warn(warning)
    if as_json:
        print_json({"rules": info["rules"], "changes": info["rule_changes"]})
        return
    rows = [
        [".".join(f'"{name}"' if "." in name else name for name in path), _text(value), "changed" * is_changed]
        for path, value, is_changed in _settings((), validate(info["rules"], Rules, "the rules"), info["rule_changes"])
        if path[0] != "maintenance" and (not wanted or any(path[: len(key)] == key for key in wanted))
        if value is not None or is_changed or wanted or path[0] != "quotas"
    ]
    if rows:
        print_table(["RULE", "VALUE", ""], rows)


def _settings(path: tuple[str, ...], value: Any, changes: Any) -> Iterator[tuple[tuple[str, ...], Any, bool]]:
    """Each single setting below this path, with whether `changes` has it."""
    parts = value if isinstance(value, Mapping) else {name: getattr(value, name) for name in value.__struct_fields__}
    for name, part in parts.items():
        is_changed = isinstance(changes, dict) and name in changes
        if isinstance(part, Mapping) or hasattr(part, "__struct_fields__"):
            yield from _settings((*path, name), part, changes[name] if is_changed else None)
        else:
            yield (*path, name), part, is_changed


def _text(value: object) -> str:
    match value:
        case None | bool():
            return {None: "null", True: "true", False: "false"}[value]
        case Seconds():
            return format_duration(value)
        case Bytes():
            return format_size(value)
        case float():
            return f"{value:g}"
        case tuple():
            return f"[{', '.join(value)}]"
    return str(value)
