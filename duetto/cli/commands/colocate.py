"""`duetto colocate`: profile, map and run several networks on one board."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from duetto.cli import chain_options
from duetto.cli.chain_options import PatienceOption, PlotOption, RepeatsOption, one_number_each, stdout_to_stderr
from duetto.cli.options import TopologyOption
from duetto.cli.output import JsonFlag, print_json, printable, progress_bar
from duetto.platform.errors import InputError
from duetto.platform.formats.outputs import check_outputs
from duetto.platform.units import parse_duration

if TYPE_CHECKING:
    from duetto.platform.chains.kernels import Network
    from duetto.policies.colocation.scoring import Budget

PANEL = "Workflows and models"
app = typer.Typer(help="Run several networks on one board, by priority, with none starved.")

MixArgument = Annotated[Path, typer.Argument(metavar="MIX", help="A mix file, written by hand or by profile.")]
PriorityOption = Annotated[list[str] | None, typer.Option(metavar="NAME=N", help="A network's priority.")]
FloorOption = Annotated[list[str] | None, typer.Option(metavar="NAME=N", help="A network's minimum throughput.")]
DynamicOption = Annotated[bool, typer.Option("--dynamic", help="Multiply each priority by the network's GPU time.")]
NodeOption = Annotated[str | None, typer.Option(help="The board. Default: the first node that can run the mix.")]
BudgetOption = Annotated[str | None, typer.Option(help="How long to search. Default: up to 1.5s.")]
EstimatorOption = Annotated[str, typer.Option(help="shipped, none, or a file from `duetto colocate train`.")]
PickleOption = Annotated[bool, typer.Option("--allow-pickle", help="Load model files that could run any code.")]


@app.command()
def profile(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[[NAME=]MODEL]...", help="A .pt2 file, file.py:name, or a built-in such as mobilenet."),
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The mix file to write.")] = Path("mix.yaml"),
    shape: Annotated[
        list[str] | None, typer.Option(metavar="[NAME=]1x3x224x224", help="The input's shape, for one or for all.")
    ] = None,
    table: Annotated[list[Path] | None, typer.Option(help="Per-layer times in CSV, or a Rock Pi Layers.csv.")] = None,
    topology: TopologyOption = None,
    priority: PriorityOption = None,
    floor: FloorOption = None,
    repeats: RepeatsOption = 3,
    allow_pickle: PickleOption = False,
    as_json: JsonFlag = False,
) -> None:
    """Cut each model into blocks, record their layers, and time them on each of this machine's devices."""
    from duetto.cli import colocate_output
    from duetto.platform.chains.files import MAX_NETWORKS, require_distinct, write_mix

    if not models and not table:
        raise InputError("name a model to profile, or give a --table of times")
    sources = [_named_source(word) for word in models or ()]
    tables = [path for given in table or () for path in (given, given.parent / "Transfers.csv")]
    code = [path for _, source in sources for path in chain_options.files_named_by(source)]
    check_outputs([output], [*code, *tables, topology])
    shapes = _shapes(shape or [], [name for name, _ in sources])
    networks = [network for path in table or () for network in _imported(path)]
    names = [*(network.name for network in networks), *(name for name, _ in sources)]
    require_distinct(names, "networks")
    if len(names) > MAX_NETWORKS:
        raise InputError(f"{len(names)} networks are more than the limit of {MAX_NETWORKS}")
    with stdout_to_stderr(), progress_bar("Profiling", len(sources)) as progress:
        for done, (name, source) in enumerate(sources, 1):
            from duetto import colocate
            from duetto.policies.inference.model_loading import load_model

            model, example = load_model(source, shapes[name], allow_pickle=allow_pickle)
            network = colocate.profile(name, model, example, topology=topology or "local", repeats=repeats)
            networks.append(network.changed(source=source))
            progress(done)
    write_mix(_overridden(networks, priority, floor), output)
    report = colocate_output.profile_report(networks, output)
    print_json(report) if as_json else colocate_output.print_profile(report)


@app.command()
def plan(
    mix: MixArgument,
    topology: TopologyOption = None,
    node: NodeOption = None,
    priority: PriorityOption = None,
    floor: FloorOption = None,
    dynamic: DynamicOption = False,
    budget: BudgetOption = None,
    method: Annotated[
        Literal["tree", "genetic", "greedy", "gpu", "exact"],
        typer.Option(help="The tree search, or one of its baselines."),
    ] = "tree",
    estimator: EstimatorOption = "shipped",
    seed: Annotated[int, typer.Option(min=0, help="The seed of the search's random choices.")] = 0,
    plot: PlotOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Map each block to a unit, for the greatest priority-weighted throughput that meets every floor."""
    from duetto.cli import colocate_output
    from duetto.platform.chains.colocation_cost import board_pool
    from duetto.platform.chains.files import read_mix
    from duetto.platform.formats.topologies import load_topology
    from duetto.policies.colocation.estimator import Estimator
    from duetto.policies.colocation.planner import plan_mix

    check_outputs([plot], [mix, topology, _estimator_path(estimator)])
    networks = _overridden(read_mix(mix), priority, floor)
    _, pool = board_pool(networks, load_topology(topology or "local"), node)
    learnt = Estimator.read(path) if (path := _estimator_path(estimator)) else None
    with stdout_to_stderr():
        best = plan_mix(networks, pool, learnt, method=method, budget=_budget(budget), dynamic=dynamic, seed=seed)
    report = colocate_output.plan_report(best)
    if plot:
        from duetto.cli.chain_plots import plot_mapping

        plot_mapping(report, plot)
    print_json(report) if as_json else colocate_output.print_plan(report)


@app.command()
def run(
    mix: MixArgument,
    duration: Annotated[str, typer.Option(help="How long to keep every network busy.")] = "10s",
    trial: Annotated[str, typer.Option(help="How long to try each of the best three mappings first; 0s skips.")] = "2s",
    watch: Annotated[bool, typer.Option("--watch", help="Plan again when the mix file is edited.")] = False,
    node: NodeOption = None,
    priority: PriorityOption = None,
    floor: FloorOption = None,
    dynamic: DynamicOption = False,
    budget: BudgetOption = None,
    estimator: EstimatorOption = "shipped",
    allow_pickle: PickleOption = False,
    patience: PatienceOption = "60s",
    as_json: JsonFlag = False,
) -> None:
    """Run the mix on units leased from the queue, and compare predicted with measured throughput.

    A network with no source is emulated. Exits with 1 if any request fails.
    """
    from duetto import colocate
    from duetto.cli import colocate_output
    from duetto.cli.colocate_load_generator import LoadGenerator

    seconds, trial_seconds = parse_duration(duration), parse_duration(trial)
    with stdout_to_stderr():
        load = LoadGenerator(mix, lambda: _overridden(colocate.read_mix(mix), priority, floor), allow_pickle)
        with (
            colocate.Colocation(
                list(load.networks.values()),
                load.models,
                node=node,
                dynamic=dynamic,
                budget=_budget(budget),
                estimator=_estimator_path(estimator),
                patience=parse_duration(patience),
            ) as running,
            load.started(running),
        ):
            if trial_seconds:
                running.settle(trial_seconds)
            with progress_bar("Running", seconds) as progress:
                load.run_for(seconds, progress, watch=watch)
            report = colocate_output.run_report(running.plan, running.rates())
    report["failed"] = load.failed
    print_json(report) if as_json else colocate_output.print_run(report)
    if load.failed:
        raise typer.Exit(1)


@app.command()
def train(
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("estimator.safetensors"),
    measurements: Annotated[
        Path | None, typer.Option(help="Default: those that `duetto colocate run` has saved.")
    ] = None,
    estimator: Annotated[str, typer.Option(help="Start from shipped, or from a file.")] = "shipped",
    steps: Annotated[int, typer.Option(min=1, help="The number of steps of gradient descent.")] = 200,
    as_json: JsonFlag = False,
) -> None:
    """Fit the estimator to what `duetto colocate run` has measured on this board."""
    from duetto.policies.colocation.estimator import Estimator
    from duetto.policies.colocation.measurements import default_path, read_measurements
    from duetto.policies.files import write_policy_file

    path = measurements or default_path()
    check_outputs([output], [path, _estimator_path(estimator)])
    if len(observed := list(read_measurements(path))) < 2:
        raise InputError(f"{path} has {len(observed)} measured mappings of described networks; training needs two")
    start = Estimator.read(_estimator_path(estimator) or estimator)

    from duetto.policies.colocation.estimator_training import fit_and_validate

    data = f"{len(observed)} mappings measured by duetto colocate run"
    better, errors = fit_and_validate(start, observed, steps, data)
    write_policy_file(output, better.file)
    if as_json:
        print_json({"estimator": str(output), "mappings": len(observed), "errors": errors})
    else:
        print("Error in load, on measured mappings kept out of a trial fit:")
        print("\n".join(f"  {name:<9} {error:.1%}" for name, error in errors.items()))
        print(f"Wrote {printable(output)}, fitted to all {len(observed)}. Use it with --estimator.")


def _named_source(word: str) -> tuple[str, str]:
    name, named, source = word.partition("=")
    if named and not Path(word).exists():
        return name, source
    return (Path(word).stem if Path(word).exists() else word.rpartition(":")[2]), word


def _shapes(words: list[str], names: list[str]) -> dict[str, tuple[int, ...]]:
    given = {}
    for word in words:
        name, _, sizes = word.rpartition("=")
        parts = sizes.lower().replace(",", "x").split("x")
        if not all(part.strip().isdecimal() and len(part) < 12 for part in parts) or len(parts) > 8:
            raise InputError(f"--shape {word}: write it as in 1x3x224x224")
        if name and name not in names:
            raise InputError(f"--shape {word}: no model is named {name!r}")
        given[name] = tuple(map(int, parts))
    return {name: given.get(name, given.get("", ())) for name in names}


def _imported(path: Path) -> list["Network"]:
    from duetto.platform.chains.rock_pi_tables import RockPiTables, is_rock_pi
    from duetto.platform.chains.timing_tables import read_layer_table

    if not is_rock_pi(path):
        return read_layer_table(path)
    from duetto.policies.inference.layer_tracing import with_builtin_layers

    return [with_builtin_layers(network) for network in RockPiTables(path).networks()]


def _overridden(mix: Iterable["Network"], priorities: list[str] | None, floors: list[str] | None) -> list["Network"]:
    by_name = {network.name: network for network in mix}
    for option, field, words in (("--priority", "priority", priorities), ("--floor", "min_throughput", floors)):
        for name, number in one_number_each(words, option).items():
            if name not in by_name:
                raise InputError(f"{option} {name}: the networks are {', '.join(by_name)}")
            by_name[name] = by_name[name].changed(**{field: number})
    return list(by_name.values())


def _budget(duration: str | None) -> "Budget":
    from duetto.policies.colocation.planner import PLAN_BUDGET
    from duetto.policies.colocation.scoring import Budget

    return Budget(seconds=max(parse_duration(duration), 1e-6)) if duration else PLAN_BUDGET


def _estimator_path(word: str) -> Path | None:
    from duetto.policies.colocation.estimator import SHIPPED_ESTIMATOR

    return {"shipped": SHIPPED_ESTIMATOR, "none": None}.get(word, Path(word))
