"""`duetto colocate`: profile, map and run several networks on one board."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from duetto.cli import colocate_options, serve_options
from duetto.cli.chain_options import (
    ExampleOption,
    PatienceOption,
    PickleOption,
    PlotOption,
    RepeatsOption,
    ShapeOption,
    stdout_to_stderr,
)
from duetto.cli.options import TopologyOption
from duetto.cli.output import JsonFlag, print_json, printable, progress_bar
from duetto.platform.errors import InputError
from duetto.platform.formats.outputs import check_outputs
from duetto.platform.units import parse_duration

if TYPE_CHECKING:
    from duetto.platform.chains.kernels import Network
    from duetto.policies.colocation.scoring import Budget

PANEL = "Workflows and models"
app = typer.Typer(help="Serve several models on one board, by priority and with a minimum rate for each.")

MixArgument = Annotated[Path, typer.Argument(metavar="MIX", help="A mix file, written by hand or by profile.")]
PriorityOption = Annotated[list[str] | None, typer.Option(metavar="NAME=N", help="A network's priority.")]
FloorOption = Annotated[list[str] | None, typer.Option(metavar="NAME=N", help="A network's minimum throughput.")]
LatencyOption = Annotated[
    list[str] | None, typer.Option(metavar="NAME=50ms", help="A network's latency target, which puts it first in line.")
]
DynamicOption = Annotated[bool, typer.Option("--dynamic", help="Multiply each priority by the network's GPU time.")]
NodeOption = Annotated[str | None, typer.Option(help="The board. Default: the first node that can run the mix.")]
BudgetOption = Annotated[str | None, typer.Option(help="How long to search. Default: up to 1.5s.")]
EstimatorOption = Annotated[str, typer.Option(help="shipped, none, or a file from `duetto colocate train`.")]


@app.command()
def profile(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[[NAME=]MODEL]...",
            help="hf:ID, timm:ID, an .onnx or .pt2 file, file.py:name, or a built-in such as mobilenet.",
        ),
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The mix file to write.")] = Path("mix.yaml"),
    add: Annotated[bool, typer.Option("--add", help="Keep the other networks of the mix file.")] = False,
    example: ExampleOption = None,
    shape: ShapeOption = None,
    table: Annotated[list[Path] | None, typer.Option(help="Per-layer times in CSV, or a Rock Pi Layers.csv.")] = None,
    topology: TopologyOption = None,
    priority: PriorityOption = None,
    floor: FloorOption = None,
    latency: LatencyOption = None,
    repeats: RepeatsOption = 3,
    allow_pickle: PickleOption = False,
    as_json: JsonFlag = False,
) -> None:
    """Cut each model into blocks, record their layers, and time them on each of this machine's devices."""
    from duetto.cli import colocate_output
    from duetto.platform.chains.files import write_mix

    if not models and not table:
        raise InputError("name a model to profile, or give a --table of times")
    request = colocate_options.ProfileRequest(models or [], table or [], example or [], shape or [], output, add)
    check_outputs([output], [topology])
    overrides = colocate_options.overrides(request.names, priority, floor, latency)
    networks = colocate_options.overridden(request.profile(topology or "local", repeats, allow_pickle), overrides)
    write_mix(networks, output)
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
    given = read_mix(mix)
    networks = colocate_options.overridden(given, colocate_options.overrides(_names(given), priority, floor))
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
    from contextlib import closing

    from duetto.actors.stages.board_runner import BoardSettings
    from duetto.cli import colocate_output
    from duetto.cli.colocate_load_generator import LoadGenerator
    from duetto.client import Client
    from duetto.platform.chains.files import read_mix
    from duetto.policies.colocation.estimator import Estimator
    from duetto.serving.mix import RunningMix

    seconds, trial_seconds = parse_duration(duration), parse_duration(trial)
    overrides = colocate_options.overrides(_names(read_mix(mix)), priority, floor)
    learnt = Estimator.read(path) if (path := _estimator_path(estimator)) else None
    settings = BoardSettings(node, dynamic, _budget(budget), learnt, patience=parse_duration(patience))
    with (
        stdout_to_stderr(),
        Client() as client,
        closing(RunningMix(client, mix, overrides, settings, allow_pickle=allow_pickle, is_served=False)) as running,
    ):
        load = LoadGenerator(running)
        if trial_seconds:
            running.runner.settle(trial_seconds, mappings=3)
        with progress_bar("Running", seconds) as progress:
            load.run_for(seconds, progress, watch=watch)
        report = colocate_output.run_report(running.runner.plan, running.runner.rates())
    report["failed"] = load.failed
    print_json(report) if as_json else colocate_output.print_run(report)
    if load.failed:
        raise typer.Exit(1)


@app.command()
def serve(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="MIX | [NAME=]MODEL...", help="A mix file, or models as `profile` takes them."),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The mix file to write for models. Default: mix.yaml.")
    ] = None,
    example: ExampleOption = None,
    shape: ShapeOption = None,
    priority: PriorityOption = None,
    floor: FloorOption = None,
    latency: LatencyOption = None,
    host: serve_options.HostOption = serve_options.DEFAULT_HOST,
    port: serve_options.PortOption = 0,
    tls_cert: serve_options.TlsCertOption = None,
    tls_key: serve_options.TlsKeyOption = None,
    insecure: serve_options.InsecureOption = False,
    max_request: serve_options.MaxRequestOption = serve_options.DEFAULT_MAX_REQUEST,
    max_waiting: serve_options.MaxWaitingOption = serve_options.DEFAULT_MAX_WAITING,
    node: NodeOption = None,
    dynamic: DynamicOption = False,
    budget: BudgetOption = None,
    estimator: EstimatorOption = "shipped",
    allow_pickle: PickleOption = False,
    patience: PatienceOption = "60s",
    as_json: JsonFlag = False,
) -> None:
    """Serve a mix over the Open Inference Protocol, as a job. Returns once every model has answered a request.

    The endpoint follows edits to the mix file. Given models, it first profiles them into a new mix file, and starts the
    service on this machine if none is running.
    """
    from duetto.actors.stages.leases import live_topology
    from duetto.client import Client
    from duetto.platform.chains.colocation_cost import board_pool
    from duetto.platform.chains.files import read_mix, write_mix

    settings = serve_options.endpoint_settings(host, port, tls_cert, tls_key, insecure, max_request, max_waiting)
    seconds, learnt = parse_duration(patience), _estimator_path(estimator)
    if colocate_options.is_mix_file(sources):
        if output or example or shape:
            raise InputError("--output, --example and --shape are for models, and a mix has been profiled already")
        mix = Path(sources[0])
        overrides = colocate_options.overrides(_names(read_mix(mix)), priority, floor, latency)
    else:
        mix, overrides = output or Path("mix.yaml"), {}
        if output is None and mix.exists():
            raise InputError("mix.yaml exists; serve it with `duetto colocate serve mix.yaml`, or name another with -o")
        request = colocate_options.ProfileRequest(sources, [], example or [], shape or [], mix, False)
        goals = colocate_options.overrides(request.names, priority, floor, latency)
        request.open(allow_pickle)  # A model that cannot be opened is reported before any service is started.
        serve_options.start_service_if_absent()
        with Client() as client:
            write_mix(colocate_options.overridden(request.profile(live_topology(client), 3, allow_pickle), goals), mix)
    with Client() as client:
        board, _ = board_pool(read_mix(mix), live_topology(client), node)
    arguments = {
        "mix": str(mix.absolute()),
        "overrides": overrides,
        "node": board.name,
        "dynamic": dynamic,
        "budget": _budget(budget).seconds if budget else None,
        "estimator": learnt and str(learnt.absolute()),
        "allow_pickle": allow_pickle,
        "patience": seconds,
    }
    factory, name = "duetto.serving.mix:open_backend", f"serve {mix.name}"
    serve_options.serve_and_report(
        factory, arguments, settings, name=name, node=board.name, as_json=as_json, patience=seconds
    )


@app.command()
def train(
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("estimator.safetensors"),
    measurements: Annotated[
        Path | None, typer.Option(help="Default: those that `duetto colocate run` and `serve` have saved.")
    ] = None,
    estimator: Annotated[str, typer.Option(help="Start from shipped, or from a file.")] = "shipped",
    steps: Annotated[int, typer.Option(min=1, help="The number of steps of gradient descent.")] = 200,
    as_json: JsonFlag = False,
) -> None:
    """Fit the estimator to what `duetto colocate run` and `serve` have measured on this board."""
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


def _names(networks: Iterable["Network"]) -> list[str]:
    return [network.name for network in networks]


def _budget(duration: str | None) -> "Budget":
    from duetto.policies.colocation.planner import PLAN_BUDGET
    from duetto.policies.colocation.scoring import Budget

    return Budget(seconds=max(parse_duration(duration), 1e-6)) if duration else PLAN_BUDGET


def _estimator_path(word: str) -> Path | None:
    from duetto.policies.colocation.estimator import SHIPPED_ESTIMATOR

    return {"shipped": SHIPPED_ESTIMATOR, "none": None}.get(word, Path(word))
