"""Pipelines on two real CPU cores, which should be idle: python -m benchmarks.pipeline_cpu [cora] [fits] [cuts]

The cores are declared as two models, so that the plan has to cut the chain; as one model they would share one stage.
"""

import itertools
import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import torch
from msgspec import structs

from benchmarks.data import DATA
from benchmarks.pipeline_plans import regret, regret_row
from duetto import Client, pipeline
from duetto.cli.output import print_table
from duetto.models import open_model
from duetto.platform.chains.devices import DevicePool
from duetto.platform.chains.fitting import fit_chain
from duetto.platform.chains.kernels import Kernel
from duetto.platform.formats.documents import as_plain_data
from duetto.platform.topology import DeviceGroup, Node, Topology
from duetto.policies.inference.hub_models import onnx_file
from duetto.policies.inference.local_devices import local_devices
from duetto.policies.inference.profiling import MedianTimer, time_program
from tests.support.onnx_models import uncut
from tests.support.service import Service

MATRICES = DATA / "matrices"
ITEMS, WARM_UP, ROUNDS, CORA_WIDTHS = 60, 10, 3, (320, 512, 1024)
MODELS = ("timm:resnet18.a1_in1k", "hf:distilbert/distilbert-base-uncased", "hf:Xenova/all-MiniLM-L6-v2")


def two_cores() -> Topology:
    cpus = sorted(os.sched_getaffinity(0))[:2]
    units = tuple(DeviceGroup("cpu", f"core-{cpu}", cpu_ids=(cpu,)) for cpu in cpus)
    return Topology((Node(socket.gethostname(), cpus=2, devices=units),))


@contextmanager
def serving(topology: Topology) -> Iterator[Client]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "topology.yaml").write_bytes(msgspec.json.encode(as_plain_data(topology)))
        with Service(folder, "--topology", path) as service, service.client() as client:
            yield client


def cora() -> None:
    """Each round profiles afresh, since a virtual machine's speed drifts."""
    topology = two_cores()
    with serving(topology) as client:
        rounds = {width: [_cora_round(width, topology, client) for _ in range(ROUNDS)] for width in CORA_WIDTHS}
    rows = []
    for width, pairs in rounds.items():
        errors = sorted(measured / predicted - 1 for predicted, measured in pairs)
        rates = (f"{statistics.median(each):.1f}" for each in zip(*pairs, strict=True))
        rows.append([width, *rates, *(f"{error:+.0%}" for error in (statistics.median(errors), errors[0], errors[-1]))])
    print(f"A GCN on Cora, which was not profiled; outputs equal the unsplit model's. Medians of {ROUNDS} rounds")
    print_table(["width", "items/s: predicted", "measured", "error", "least", "greatest"], rows)


def _cora_round(width: int, topology: Topology, client: Client) -> tuple[float, float]:
    """Return the predicted and the measured items a second."""
    gcn = pipeline.load_program("gcn")
    sizes = itertools.product((1500, 4000), (3, 12), (width * 3 // 4, width * 5 // 4))
    others = (gcn.make(None, {"rows": rows, "nonzeros": rows * each, "width": wide}) for rows, each, wide in sizes)
    chain = pipeline.profile(gcn, others, topology=topology, repeats=2).chain
    item = expected = gcn.make(MATRICES / "cora.cites", {"width": width})
    for step in gcn.steps:
        expected = step.function(expected)
    with pipeline.Pipeline(gcn, chain, client=client) as running:
        for result in running.map([item] * WARM_UP):  # Checking takes the stages' time, so it is not timed.
            torch.testing.assert_close(result.value, expected)
        arrivals = [time.perf_counter() for result in running.map([item] * ITEMS) if result.error is None]
    plan = running.switches[-1].plan
    if len(plan.stages) != 2 or len(arrivals) != ITEMS:
        sys.exit(f"{len(arrivals)} of {ITEMS} items came through {len(plan.stages)} stages")
    return plan.throughput, (ITEMS - 1 - WARM_UP) / (arrivals[-1] - arrivals[WARM_UP])


def fits() -> None:
    """The cores are alike, so one is timed for both. CPU time is used, because other work disturbs it less."""
    topology, timer = two_cores(), MedianTimer(2, time.process_time)
    device, other = local_devices(topology)
    graphs = [(path, {"width": width}) for path in sorted(MATRICES.iterdir()) for width in (48, 96, 192)]
    sequences = itertools.product((384, 1024), (32, 64, 192), (96, 192))
    tokens = [(None, dict(zip(("sequence", "window", "width"), sizes, strict=True))) for sizes in sequences]
    rows = []
    for name, unseen in (("gcn", graphs), ("gin", graphs), ("transformer", tokens)):
        program = pipeline.load_program(name)
        samples, links = time_program(program, program.samples(), [device], timer)
        chain = fit_chain([*samples, *(structs.replace(each, model=other.model) for each in samples)])
        pool = DevicePool.of(topology, None, [structs.replace(links[0], between=(device.model, other.model))])
        regrets, errors = [], []
        for source in unseen:
            timed, _ = time_program(program, [program.make(*source)], [device], timer)
            true = [Kernel(each.kernel, dict.fromkeys(pool.groups, each.seconds), each.output_bytes) for each in timed]
            fitted = chain.at(timed[0].features)
            regrets.append(regret(fitted, true, pool, "throughput"))
            errors += [
                abs(fit.seconds[device.model] / each.seconds - 1) for fit, each in zip(fitted, timed, strict=True)
            ]
        rows.append([*regret_row(name, regrets), f"{statistics.fmean(errors):.0%}"])
    print("Plans from fitted times, scored on the measured times of inputs that were kept out of the fit")
    print_table(["chain", "best plan", "mean loss", "worst loss", "kernel error"], rows)


def cuts() -> None:
    """The plain session, the joined blocks and the separate blocks take turns, so that drift affects them alike."""
    device, rows = local_devices(two_cores())[0], []
    for source in MODELS:
        model = open_model(source)
        wholes = [uncut(onnx_file(source)), device.prepare(*model.steps)]
        blocks = [device.prepare(step) for step in model.steps]
        rounds = []
        for _ in range(ROUNDS * 5):
            value, times = model.example, []
            for function in (*wholes, *blocks):
                start = time.process_time()
                result = function(value)
                times.append(time.process_time() - start)
                value = result if function in blocks else value
            rounds.append(times)
        plain, joined, *each = (statistics.median(times) for times in zip(*rounds, strict=True))
        ratios = (f"{seconds / plain:.2f}" for seconds in (joined, sum(each)))
        rows.append([source, len(each), f"{max(each) / sum(each):.0%}", f"{plain * 1000:.0f} ms", *ratios])
    print("CPU time on one core for the default example; the last two columns are relative to the plain session")
    print_table(["model", "blocks", "largest block", "plain session", "blocks joined", "every cut used"], rows)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("cora", "fits", "cuts"):
        {"cora": cora, "fits": fits, "cuts": cuts}[part]()
