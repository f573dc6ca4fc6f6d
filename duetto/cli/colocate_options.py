"""Reading the models and the goals that `duetto colocate` is given on the command line."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from duetto.cli import chain_options
from duetto.cli.output import progress_bar
from duetto.platform.errors import InputError
from duetto.platform.units import parse_duration

if TYPE_CHECKING:
    from duetto.platform.chains.kernels import Network
    from duetto.platform.topology import Topology
    from duetto.policies.inference.models import Model

_MIX_SUFFIXES = (".yaml", ".yml", ".json")
_MODEL_SUFFIXES = (".onnx", ".pt2", ".pt", ".pth")


class ProfileRequest:
    """The models and tables to profile into a mix file. With `add`, that file's other networks are kept."""

    def __init__(
        self, words: list[str], tables: list[Path], examples: list[str], shapes: list[str], output: Path, add: bool
    ) -> None:
        from duetto.platform.chains.files import MAX_NETWORKS, read_mix, require_distinct
        from duetto.platform.formats.outputs import check_outputs
        from duetto.policies.inference.models import named_source

        self._sources = [named_source(word) for word in words]
        models = [name for name, _ in self._sources]
        self._examples = chain_options.example_files(examples, models)
        self._shapes = chain_options.input_shapes(shapes, models)
        self._models: dict[str, Model] = {}
        files = [
            *(path for _, source in self._sources for path in chain_options.files_named_by(source)),
            *(path for table in tables for path in (table, table.parent / "Transfers.csv")),
            *self._examples.values(),
        ]
        check_outputs([output], files)
        self._imported = [network for path in tables for network in _imported(path)]
        new = [*(network.name for network in self._imported), *models]
        require_distinct(new, "networks")
        self._kept = [network for network in read_mix(output) if network.name not in new] if add else []
        self.names = [*(network.name for network in self._kept), *new]
        if len(self.names) > MAX_NETWORKS:
            raise InputError(f"{len(self.names)} networks are more than the limit of {MAX_NETWORKS}")

    def open(self, allow_pickle: bool) -> None:
        """Download, export and cut the models that have not been opened yet."""
        from duetto.policies.inference.models import open_model

        with chain_options.stdout_to_stderr():
            for name, source in self._sources:
                if name not in self._models:
                    example, shape = self._examples[name], self._shapes[name]
                    self._models[name] = open_model(
                        source, name=name, example=example, input_shape=shape, allow_pickle=allow_pickle
                    )

    def profile(self, topology: "Topology | str", repeats: int, allow_pickle: bool) -> list["Network"]:
        networks = [*self._kept, *self._imported]
        self.open(allow_pickle)
        with chain_options.stdout_to_stderr(), progress_bar("Profiling", len(self._models)) as progress:
            for done, (name, model) in enumerate(self._models.items(), 1):
                from duetto import colocate

                networks.append(colocate.profile(name, model, topology=topology, repeats=repeats))
                progress(done)
        return networks


def is_mix_file(words: Sequence[str]) -> bool:
    path = Path(words[0])
    suffix = path.suffix.lower()
    return len(words) == 1 and (suffix in _MIX_SUFFIXES or (path.is_file() and suffix not in _MODEL_SUFFIXES))


def overrides(
    names: Sequence[str], priorities: list[str] | None, floors: list[str] | None, latencies: list[str] | None = None
) -> dict[str, dict[str, float]]:
    """Return the fields that the options set, for each network."""
    given = {
        ("--priority", "priority"): chain_options.one_number_each(priorities, "--priority"),
        ("--floor", "min_throughput"): chain_options.one_number_each(floors, "--floor"),
        ("--latency", "latency_target"): dict(map(_named_duration, latencies or ())),
    }
    fields: dict[str, dict[str, float]] = {}
    for (option, field), numbers in given.items():
        for name, number in numbers.items():
            if name not in names:
                raise InputError(f"{option} {name}: the networks are {', '.join(names)}")
            fields.setdefault(name, {})[field] = number
    return fields


def overridden(networks: Iterable["Network"], fields: Mapping[str, Mapping[str, float]]) -> list["Network"]:
    return [network.changed(**fields.get(network.name, {})) for network in networks]


def _named_duration(word: str) -> tuple[str, float]:
    name, _, duration = word.rpartition("=")
    if not name:
        raise InputError(f"--latency {word}: write it as in NAME=50ms")
    return name, float(parse_duration(duration))


def _imported(path: Path) -> list["Network"]:
    from duetto.platform.chains.rock_pi_tables import RockPiTables, is_rock_pi
    from duetto.platform.chains.timing_tables import read_layer_table

    if not is_rock_pi(path):
        return read_layer_table(path)
    from duetto.policies.inference.layer_tracing import with_builtin_layers

    return [with_builtin_layers(network) for network in RockPiTables(path).networks()]
