"""What the user asked to replay, and the configs that it comes to."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import structs

from duetto.config import Config, compose
from duetto.platform.core.policy import Policy
from duetto.platform.core.rules import LIVE_RULES, NO_RULES, Rules
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import as_plain_data, validate
from duetto.platform.formats.traces.log import JobLog
from duetto.platform.formats.traces.settings import TraceSettings
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import Topology

FROM_LOG = "log"
"""As a topology: the one drafted from the log."""

Jobs = str | Path | JobLog | Sequence[TraceJob]
TopologyChoice = str | Path | Topology
PolicyChoice = str | Path | Policy | Callable[[], Policy]

_WITHOUT_LOG = {"workload": "mixed", "topology": "cloud"}
_RULE_SETS = {"rules=live": LIVE_RULES, "rules=off": NO_RULES}
_OPEN_SECTIONS = ("rules.", "trace.")  # their keys are checked against their types, not against the config file


@dataclass(frozen=True)
class Inputs:
    """A log or a workload, with the options of `duetto simulate` that say how to read and run it."""

    trace: Jobs | None = None
    workload: str | None = None
    format: str | None = None
    where: Mapping[str, Sequence[str]] = field(default_factory=dict)
    fields: Sequence[str] = ()
    overrides: Sequence[str] = ()
    config_dir: Path | None = None
    base_rules: Rules = NO_RULES  # those that `rules.KEY=VALUE` changes

    def chosen(self, group: str) -> list[str]:
        """The options named by overrides such as `policy=fifo,easy`."""
        values = [word.removeprefix(f"{group}=") for word in self.overrides if word.startswith(f"{group}=")]
        return [option for value in values for option in value.split(",")]

    def hydra_words(self, *, has_topology: bool = False) -> list[str]:
        """The overrides as Hydra takes them, after the choices that are the defaults where there is no log."""
        given = {
            "workload": self.workload or self.chosen("workload"),
            "topology": has_topology or self.chosen("topology"),
        }
        defaults = [
            f"{group}={name}" for group, name in _WITHOUT_LOG.items() if self.trace is None and not given[group]
        ]
        words = (word for word in self.overrides if word not in (*_RULE_SETS, f"topology={FROM_LOG}"))
        return [*defaults, *(f"++{word}" if word.startswith(_OPEN_SECTIONS) else word for word in words)]

    def config(self, topology: TopologyChoice | None, policy: str | Path | None) -> Config:
        """The composed config. A `Topology` stands in it as it is."""
        if self.trace is not None and (self.workload or self.chosen("workload")):
            raise InputError("give a log or a workload, not both")
        named = None if isinstance(topology, Topology) or topology == FROM_LOG else topology
        words, workload = self.hydra_words(has_topology=topology is not None), self.workload
        config = compose(
            "simulate", words, config_dir=self.config_dir, topology=named, policy=policy, workload=workload
        )
        if isinstance(topology, Topology):
            config["topology"], config["choices"]["topology"] = topology, "the given topology"
        return config

    def rules(self, config: Config) -> Rules:
        if not isinstance(config["rules"], dict):
            raise InputError("rules: say rules=live or rules=off, or set one rule, as in rules.ageing=true")
        base = next((_RULE_SETS[word] for word in reversed(self.overrides) if word in _RULE_SETS), self.base_rules)
        rules = _merged(as_plain_data(base), config["rules"])
        for name in ("ageing", "fair_share"):
            if isinstance(rules.get(name), bool):
                rules[name] = {} if rules[name] else None
        return validate(rules, Rules, "rules")

    def trace_settings(self, config: Config) -> TraceSettings:
        settings = validate(config["trace"], TraceSettings, "trace")
        where = {
            column: (values,) if isinstance(values, str) else tuple(values) for column, values in self.where.items()
        }
        return structs.replace(
            settings,
            format=self.format or settings.format,
            where=settings.where | where,
            fields=tuple(self.fields) or settings.fields,
        )

    def files(self, topologies: Sequence[str], policies: Sequence[str]) -> Iterator[str | Path]:
        """Every word that may name a file which a replay reads, including those in the policies' own configs."""
        policies = [*policies, *self.chosen("policy")]
        named = [self.trace, self.workload, self.format, *topologies, *policies, *self.chosen("topology")]
        yield from (word for word in named if isinstance(word, str | Path))
        yield from (word.partition("=")[2].strip("'\"") for word in self.overrides)
        yield from self.config_dir.rglob("*.yaml") if self.config_dir else ()
        own_classes = [word.partition("=")[2] for word in self.overrides if "._target_=" in word]
        workload = self.workload or next(iter(self.chosen("workload")), None)
        for policy in [*policies, *own_classes] or ["dual"]:
            yield from _texts(compose("simulate", config_dir=self.config_dir, policy=policy, workload=workload))


def as_inputs(source: Inputs | Jobs) -> Inputs:
    return source if isinstance(source, Inputs) else Inputs(source)


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}


def _texts(config: Any) -> Iterator[str]:
    """The config's text values, and the source files that its `_target_`s may be in."""
    if isinstance(config, str):
        yield config
    elif isinstance(config, dict | list):
        for value in config.values() if isinstance(config, dict) else config:
            yield from _texts(value)
        if isinstance(config, dict) and "_target_" in config:
            module = str(config["_target_"]).rpartition(".")[0].replace(".", os.sep)
            yield from (f"{Path(folder, module)}.py" for folder in sys.path)
