"""Hydra composition for `serve`, `simulate`, `compare` and `train`: options and overrides in, plain data out."""

import os
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from duetto.platform.errors import DuettoError, InputError
from duetto.platform.formats.documents import YAML_SUFFIXES, as_plain_data, read_bytes
from duetto.platform.formats.packaged import CONF, packaged_files
from duetto.platform.formats.topologies import load_topology

CONFIG_MODULE = "duetto.conf"
_GROUPS_WITH_FILES = ("topology", "policy", "workload")
_CLASS_PATH = re.compile(r"(?:[A-Za-z_]\w*\.)+[A-Z]\w*")
_POLICY_FILE_TARGET = "duetto.policies.dual.policy.DualPolicy"

Config = dict[str, Any]


def compose(
    name: str, overrides: Sequence[str] = (), *, config_dir: Path | None = None, **choices: str | Path | None
) -> Config:
    """The config `conf/NAME.yaml`, resolved. `choices` are options such as `topology="cloud"`; None keeps the default.

    The result's `choices` says what was chosen for each group, as the user named it.
    """
    words = hydra_overrides(overrides, config_dir=config_dir, **choices)
    with hydra_errors(), hydra.initialize_config_module(CONFIG_MODULE, version_base="1.3"):
        composed = hydra.compose(name, words, return_hydra_config=True)
        chosen = {
            group: _labels.get(choice, choice)
            for group, choice in composed.hydra.runtime.choices.items()
            if not group.startswith("hydra/")
        }
        config = plain(OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"]))
    _make_importable(config)
    return {**config, "choices": chosen}


def hydra_overrides(
    overrides: Sequence[str], *, config_dir: Path | None = None, **choices: str | Path | None
) -> list[str]:
    """The overrides to give to Hydra. Files named as a topology, policy or workload become options of those groups."""
    for word in overrides:
        if "=" not in word and not word.startswith("~"):
            raise InputError(f"unexpected {word!r}: an override is written key=value")
    chosen = {group: [str(choice)] for group, choice in choices.items() if choice is not None}
    words = []
    for word in overrides:
        key, _, value = word.partition("=")
        if key not in _GROUPS_WITH_FILES or value == "null":
            words.append(word)
        elif key in chosen:
            raise InputError(f"the {key} is given twice: as {chosen[key][0]!r} and as {value!r}")
        else:
            chosen[key] = value.split(",")
    edited = {word.lstrip("+~").partition("=")[0].partition(".")[0] for word in words}
    if "policy" not in chosen and (target := _user_target(words)):
        # The default policy's settings would mean nothing to the user's class.
        chosen["policy"] = [target]
        words = [word for word in words if _user_target([word]) is None]
    selections = [
        f"{group}={','.join(_option(group, choice, group in edited, config_dir) for choice in options)}"
        for group, options in chosen.items()
    ]
    return [*_search_path(config_dir), *selections, *words]


def plain(config: DictConfig) -> Config:
    """The config as dicts and lists, with its interpolations resolved."""
    with hydra_errors():
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[return-value]


@contextmanager
def hydra_errors() -> Iterator[None]:
    """Turns what Hydra and OmegaConf raise about a user's config into a short `InputError`."""
    try:
        yield
    except OverrideParseException as error:
        raise InputError(f"cannot read the override {error.override!r}; quote a value as in \"key='a b'\"") from error
    except MissingConfigException as error:
        options = f"; choose from {', '.join(error.options)}" if error.options else ""
        raise InputError(f"there is no config {error.missing_cfg_file!r}{options}") from error
    except yaml.YAMLError as error:
        raise InputError(f"a config is not valid YAML: {' '.join(str(error).split())}") from error
    except (HydraException, OmegaConfBaseException) as error:
        if isinstance(error.__cause__, DuettoError):
            raise error.__cause__ from None
        cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else ""
        lines = [*str(error).splitlines()[:1], *str(cause).splitlines()[:1]]
        raise InputError(": ".join(line.rstrip(".").replace("in struct", "a setting") for line in lines)) from error


_labels: dict[str, str] = {}
"""What the user typed, by the name under which it is in Hydra's config store."""


def _option(group: str, choice: str, edited: bool, config_dir: Path | None) -> str:
    """The name under which Hydra finds the user's choice."""
    names = [*packaged_files(group), *(path.stem for path in _user_configs(config_dir) if path.parent.name == group)]
    if choice in names and not (group == "topology" and choice == "local" and edited):
        return choice
    path = Path(choice)
    if group == "topology" and edited:
        content = _escaped(as_plain_data(load_topology(choice)))
    elif not os.path.exists(path):  # noqa: PTH110 (`Path.exists` raises for a name that is too long)
        if group == "topology" or not _CLASS_PATH.fullmatch(choice):
            raise InputError(f"{group} {choice!r} is neither a file nor one of {', '.join(names)}")
        content = {"_target_": choice}
    elif group == "topology":
        content = {"file": _escaped(str(path.absolute()))}  # thousands of nodes would take OmegaConf seconds
    elif group == "policy" and path.suffix.lower() not in YAML_SUFFIXES:
        content = {"_target_": _POLICY_FILE_TARGET, "file": _escaped(str(path.absolute()))}
    else:
        content = _component(path)
    stem = re.sub(r"\W", "_", path.stem, flags=re.ASCII)
    name = f"{stem}-{zlib.crc32(choice.encode(errors='replace')):08x}"
    with hydra_errors():
        ConfigStore.instance().store(name, content, group)
    _labels[name] = choice
    return name


def _component(path: Path) -> Config:
    """A policy or workload described in a file of the user's."""
    try:
        content = yaml.safe_load(read_bytes(path))
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict) or not {"_target_", "defaults"} & set(content):
        raise InputError(f"{path}: needs a `_target_` that names a class, or `defaults` that name a config to extend")
    return content


def _escaped(data: Any) -> Any:
    """The data with `${` kept as text."""
    if isinstance(data, dict):
        return {key: _escaped(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_escaped(item) for item in data]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", data) if isinstance(data, str) else data


def _user_target(words: Sequence[str]) -> str | None:
    settings = dict(word.lstrip("+").partition("=")[::2] for word in words)
    return settings.get("policy._target_")


def _user_configs(config_dir: Path | None) -> list[Path]:
    return sorted(config_dir.glob("*/*.yaml")) if config_dir else []


def _search_path(config_dir: Path | None) -> list[str]:
    if config_dir is None:
        return []
    if not config_dir.is_dir():
        raise InputError(f"{config_dir}: no such config directory")
    for path in _user_configs(config_dir):
        if (CONF / path.relative_to(config_dir)).exists():
            raise InputError(f"{path} has the name of a packaged config, which Hydra would use instead; rename it")
    _append_to_path(config_dir)
    quoted = str(config_dir.absolute()).replace("'", r"\'")
    return [f"hydra.searchpath=['file://{quoted}']"]


def _make_importable(config: Config) -> None:
    """Lets a `_target_` outside Duetto name a module in the working directory."""
    targets = (section.get("_target_") for section in config.values() if isinstance(section, dict))
    if any(target and not str(target).startswith("duetto.") for target in targets):
        _append_to_path(Path.cwd())


def _append_to_path(folder: Path) -> None:
    # Last, so that nothing in it can shadow an installed package.
    if (entry := str(folder.absolute())) not in sys.path:
        sys.path.append(entry)
