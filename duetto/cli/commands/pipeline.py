"""`duetto pipeline`: profile, plan, run and serve a chain of kernels across devices."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from duetto.cli import chain_options, serve_options
from duetto.cli.chain_options import (
    ExampleOption,
    PatienceOption,
    PickleOption,
    PlotOption,
    RepeatsOption,
    ShapeOption,
    one_number_each,
    stdout_to_stderr,
)
from duetto.cli.options import TopologyOption
from duetto.cli.output import JsonFlag, print_json, progress_bar, warn
from duetto.platform.errors import InputError
from duetto.platform.formats.outputs import check_outputs
from duetto.platform.units import parse_duration

if TYPE_CHECKING:
    from duetto.policies.inference.programs import Program

PANEL = "Workflows and models"
app = typer.Typer(help="Split a model into stages on GPUs, FPGAs, NPUs and cores, and run or serve it.")

ChainArgument = Annotated[Path, typer.Argument(metavar="CHAIN", help="A chain file, written by hand or by profile.")]
ObjectiveOption = Annotated[
    Literal["throughput", "energy", "balanced"],
    typer.Option(help="balanced: least energy at --balance of the best throughput."),
]
BalanceOption = Annotated[float, typer.Option(help="The share of the best throughput that balanced keeps.")]
DevicesOption = Annotated[list[str] | None, typer.Option(metavar="MODEL=N", help="Use at most N of a model.")]
InputsOption = Annotated[
    list[Path] | None,
    typer.Option("--input", "-i", help="An .npz file for a model; a Matrix Market file or edge list for gcn and gin."),
]
BufferOption = Annotated[int, typer.Option(help="Items that may wait for each device.")]
FeaturesOption = Annotated[
    list[str] | None, typer.Option("--feature", "-f", metavar="NAME=N", help="A feature of the input, as in batch=8.")
]


@app.command()
def profile(
    program: Annotated[
        str | None,
        typer.Argument(
            metavar="[[NAME=]MODEL]",
            help="FILE.onnx, hf:ID, timm:ID, FILE.pt2, file.py:name (a module or a Program), gcn, gin or transformer.",
        ),
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The chain file to write.")] = Path("chain.yaml"),
    inputs: InputsOption = None,
    feature: FeaturesOption = None,
    example: ExampleOption = None,
    shape: ShapeOption = None,
    table: Annotated[list[Path] | None, typer.Option(help="A CSV file of times measured elsewhere.")] = None,
    topology: TopologyOption = None,
    repeats: RepeatsOption = 3,
    allow_pickle: PickleOption = False,
    as_json: JsonFlag = False,
) -> None:
    """Cut a model into kernels, time each over a range of inputs, and fit its time to their features.

    A model's features are its varying dimensions, such as batch and sequence, and it is timed at several sizes around
    its example. To choose the inputs, give files and lists of features, as in -f batch=1,8: all combinations are tried.
    """
    from msgspec import structs

    from duetto.cli import pipeline_output
    from duetto.platform.chains.files import write_chain
    from duetto.platform.chains.fitting import fit_accuracy, fit_chain
    from duetto.platform.chains.timing_tables import read_samples
    from duetto.policies.inference.models import named_source

    name, source = named_source(program) if program else ("", None)
    example_file = chain_options.example_files(example, [name])[name]
    input_shape = chain_options.input_shapes(shape, [name])[name]
    read = [*chain_options.files_named_by(source), *(inputs or ()), *(table or ()), example_file, topology]
    check_outputs([output], read)
    imported = [sample for path in table or () for sample in read_samples(path)]
    if source:
        from duetto import pipeline
        from duetto.policies.inference.model_programs import open_program

        with stdout_to_stderr(), progress_bar("Profiling", None) as progress:
            code = open_program(source, example=example_file, input_shape=input_shape, allow_pickle=allow_pickle)
            items = _items(code, inputs, feature, {}) if inputs or feature else None
            chain, accuracy = pipeline.profile(
                code, items, topology=topology or "local", imported=imported, repeats=repeats, progress=progress
            )
    elif imported:
        chain, accuracy = fit_chain(imported), fit_accuracy(imported)
    else:
        raise InputError("name a model or a program to time, or give a --table of times")
    write_chain(structs.replace(chain, program=source, name=name or None), output)
    if as_json:
        print_json({"chain": str(output), "fits": [structs.asdict(fit) for fit in accuracy]})
    else:
        pipeline_output.print_fits(chain, accuracy, output)


@app.command()
def plan(
    chain_file: ChainArgument,
    topology: TopologyOption = None,
    objective: ObjectiveOption = "throughput",
    balance: BalanceOption = 0.7,
    graph: Annotated[Path | None, typer.Option("--input", "-i", help="Plan for the size of this graph.")] = None,
    feature: FeaturesOption = None,
    devices: DevicesOption = None,
    plot: PlotOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the optimal stages, and compare them with simpler plans. --plot draws the Pareto front."""
    from duetto.cli import pipeline_output
    from duetto.platform.chains.devices import DevicePool, quoted
    from duetto.platform.chains.files import read_chain
    from duetto.platform.formats.topologies import load_topology
    from duetto.policies.pipelines import planner

    check_outputs([plot], [chain_file, topology, graph])
    chain = read_chain(chain_file)
    pool = DevicePool.of(load_topology(topology or "local"), _limits(devices), chain.links)
    features = one_number_each(feature, "--feature")
    known = sorted({*chain.features, *chain.typical})
    if unknown := features.keys() - known:
        raise InputError(f"the chain has no feature {quoted(sorted(unknown))}; it has {quoted(known)}")
    if graph:
        if {"rows", "nonzeros"}.isdisjoint(known):
            raise InputError("the chain's times depend on neither rows nor nonzeros, so --input would change nothing")
        features = _graph_features(graph) | features
    for warning in chain.extrapolations(features).values():
        warn(warning)
    kernels = chain.at(features)
    best = planner.best_plan(kernels, pool, objective, balance)
    others = planner.baselines(chain, kernels, pool, objective, balance)
    report = pipeline_output.plan_report(chain, best, others)
    report |= {"objective": objective, "features": {**chain.typical, **features}}
    if plot:
        from duetto.cli.chain_plots import plot_front

        front = planner.pareto_front(kernels, pool)
        plot_front(front, {objective: best, **others}, plot)
        report["front"] = [pipeline_output.plan_data(chain, each) for each in front]
    print_json(report) if as_json else pipeline_output.print_plan(report)


@app.command()
def run(
    chain_file: ChainArgument,
    inputs: InputsOption = None,
    feature: FeaturesOption = None,
    items: Annotated[int, typer.Option(min=1, help="How many times to send each input, one input after another.")] = 50,
    objective: ObjectiveOption = "throughput",
    balance: BalanceOption = 0.7,
    devices: DevicesOption = None,
    program: Annotated[str | None, typer.Option(help="The code to run, if not what the chain file names.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A folder for results, as INDEX.npz.")] = None,
    buffer: BufferOption = 2,
    allow_pickle: PickleOption = False,
    patience: PatienceOption = "60s",
    as_json: JsonFlag = False,
) -> None:
    """Run inputs through the chain, on devices leased from the queue. Exits with 1 if any item fails.

    A chain with no program is emulated: its stages only take the time that it gives.
    """
    from msgspec import structs

    from duetto import pipeline
    from duetto.cli import pipeline_output
    from duetto.policies.inference.model_programs import ModelProgram

    chain = pipeline.read_chain(chain_file)
    with stdout_to_stderr():
        if name := program or chain.program:
            code = pipeline.program_of(structs.replace(chain, program=name), allow_pickle=allow_pickle)
        else:
            steps = [pipeline.Step(kernel.name) for kernel in chain.kernels]
            code = pipeline.Program(steps, features=dict, make=_features_only)
        is_model = isinstance(code, ModelProgram)  # A model's example is typical, and an input file keeps its sizes.
        distinct = list(_items(code, inputs, feature, {} if is_model else dict(chain.typical)))
        stream = (item for item in distinct for _ in range(items))
        settings: dict[str, Any] = {"balance": balance, "buffer": buffer, "patience": parse_duration(patience)}
        for path in output.glob("*.npz") if output else ():
            if path.stem.isdecimal() and int(path.stem) < len(distinct) * items:
                check_outputs([path], [chain_file, *(inputs or ())])
        summary = pipeline_output.RunSummary(output, by_name=is_model)
        with (
            pipeline.Pipeline(code, chain, objective=objective, devices=_limits(devices), **settings) as running,
            progress_bar("Running", len(distinct) * items) as progress,
        ):
            for result in running.map(stream):
                summary.add(result, time.perf_counter())
                progress(result.index + 1)
    report = summary.report(chain, running.switches)
    print_json(report) if as_json else pipeline_output.print_run(report)
    if report["failed"]:
        raise typer.Exit(1)


@app.command()
def serve(
    chain_file: ChainArgument,
    name: Annotated[str | None, typer.Option(help="The model's name in the URL. Default: the chain's name.")] = None,
    objective: ObjectiveOption = "throughput",
    balance: BalanceOption = 0.7,
    devices: DevicesOption = None,
    host: serve_options.HostOption = serve_options.DEFAULT_HOST,
    port: serve_options.PortOption = 0,
    tls_cert: serve_options.TlsCertOption = None,
    tls_key: serve_options.TlsKeyOption = None,
    insecure: serve_options.InsecureOption = False,
    max_request: serve_options.MaxRequestOption = serve_options.DEFAULT_MAX_REQUEST,
    max_waiting: serve_options.MaxWaitingOption = serve_options.DEFAULT_MAX_WAITING,
    allow_pickle: PickleOption = False,
    patience: PatienceOption = "60s",
    as_json: JsonFlag = False,
) -> None:
    """Serve a chain over the Open Inference Protocol, as a job. Returns once it has answered a request.

    The pipeline plans again when the sizes of the requests change, and drops none of them.
    """
    from duetto.platform.chains.files import read_chain
    from duetto.policies.inference.models import default_name

    endpoint = serve_options.endpoint_settings(host, port, tls_cert, tls_key, insecure, max_request, max_waiting)
    chain, seconds = read_chain(chain_file), parse_duration(patience)
    if chain.program is None:
        raise InputError(f"{chain_file} names no `program`, so there is nothing to serve; profile a model")
    arguments = {
        "chain_file": str(chain_file.absolute()),
        "name": name or chain.name or default_name(chain.program),
        "allow_pickle": allow_pickle,
        "settings": {"objective": objective, "balance": balance, "devices": _limits(devices), "patience": seconds},
    }
    factory = "duetto.cli.pipeline_backend:open_backend"
    serve_options.serve_and_report(
        factory, arguments, endpoint, name="pipeline endpoint", node=None, as_json=as_json, patience=seconds
    )


def _items(
    program: "Program", paths: list[Path] | None, words: list[str] | None, defaults: dict[str, float]
) -> Iterator[Any]:
    if program.make is None:
        if paths or words or program.samples is None:
            raise InputError("the program cannot build items from the command line; give its Program a `make`")
        yield from program.samples()
        return
    features = chain_options.named_numbers(words, "--feature")
    files: list[Path | None] = [*paths] if paths else [None]
    for path, values in itertools.product(files, itertools.product(*features.values())):
        item = program.make(path, {**defaults, **dict(zip(features, values, strict=True))})
        if unknown := features.keys() - program.features(item).keys():
            raise InputError(f"the program has no feature {min(unknown)!r}; it has {', '.join(program.features(item))}")
        yield item


def _features_only(path: Path | None, features: Any) -> dict[str, float]:
    return {**features, **(_graph_features(path) if path else {})}


def _graph_features(path: Path) -> dict[str, float]:
    from duetto.platform.chains.graph_files import read_graph

    matrix = read_graph(path)
    return {"rows": matrix.shape[0], "nonzeros": matrix.nnz}


def _limits(words: list[str] | None) -> dict[str, int]:
    return {model: int(most) for model, most in one_number_each(words, "--devices").items()}
