"""Data-aware plans against static ones, on 2 V100s and 3 U280s: python -m benchmarks.pipeline_plans

Measured: SpMV on both devices (HiSpMV), their power, GEMM on a K40m (StarPU), and two of the link speeds.
Modelled: SpMM as one SpMV pass for each 8 columns; window attention as two banded SpMMs; GEMM on the V100 by its peak
over the K40m's; GEMM on the U280 at its peak; the fastest link.
"""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

import polars as pl
from msgspec import structs

from benchmarks.data import PROFILES
from duetto.cli.output import print_table
from duetto.platform.chains.devices import DevicePool
from duetto.platform.chains.fitting import Sample, fit_chain, fit_formula
from duetto.platform.chains.kernels import CONSTANT, Chain, Features, FittedKernel, Formula, Kernel, factors
from duetto.platform.chains.pipeline_cost import Plan, plan_cost
from duetto.platform.topology import DeviceGroup, Link, Node, Topology
from duetto.policies.pipelines.planner import DEFAULT_BALANCE, Objective, best_plan

LINKS = (10.5e9, 26.3e9, 64e9)  # PCIe 3 and PCIe 4 were measured, and PCIe 5 is at its nominal speed.
WIDTH, COLUMNS_PER_PASS = 128, 8
V100_OVER_K40M = 14.0 / 4.29  # These are their peak single-precision TFLOPS.
U280_FLOPS = 9024 / 5 * 2 * 208.3e6  # A multiply-add takes five DSP slices, at HiSpMV's clock.
# These row counts are SuiteSparse's. The tables give only the sum of rows and nonzeros.
ROWS = {
    "soc-Pokec": 1632803, "lowThrust_7": 17378, "crankseg_2": 63838, "mouse_gene": 45101, "Si41Ge41H72": 185639,
    "thread": 29736, "analytics": 303813, "boyd2": 466316, "ford2": 100196, "language": 399130, "nxp1": 414604,
    "poli_large": 15575, "trans5": 116835, "ASIC_680k": 682862, "c-52": 23948, "hangGlider_3": 10260,
    "crystk03": 24696, "nd6k": 18000, "TSOPF_RS_b2383": 38120, "PFlow_742": 742793,
}  # fmt: skip


class SpmvMeasurements:
    def __init__(self, profiles: Path = PROFILES) -> None:
        fpga = pl.read_csv(profiles / "hispmv/U280_metrics.csv")
        gpu = pl.read_csv(profiles / "hispmv/v100_metrics.csv")
        joined = fpga.join(gpu, left_on="Log File", right_on="File")
        self.spmv: list[tuple[Features, dict[str, float]]] = []
        for name, flops, on_fpga, on_gpu in joined.select("Log File", "FPGA GFLOPS", "FPGA Time", "Time Taken").rows():
            rows = ROWS[name.removesuffix(".log")]
            features = {"rows": rows, "nonzeros": round(500 * flops * on_fpga) - rows}
            self.spmv.append((features, {"v100": on_gpu / 1e6, "u280": on_fpga / 1e6}))
        self._groups = tuple(
            DeviceGroup(
                kind, model, count, watts=table["Average Power"].mean(), idle_watts=table["Average Power"].min()
            )
            for kind, model, count, table in (("gpu", "v100", 2, gpu), ("fpga", "u280", 3, fpga))
        )
        sections = (profiles / "starpu/chol_model_gemm.sirocco").read_text().split("# Model for ")
        timed = [
            row
            for section in sections
            if section.startswith("cuda")
            for row in re.findall(r"^[0-9a-f]{8}\s+\d+\s+(\S+)\s+(\S+)", section, re.MULTILINE)
        ]
        self.gemm = fit_formula([{"flops": float(row[0])} for row in timed], [float(row[1]) / 1e6 for row in timed], 1)

    def pool(self, bandwidth: float) -> DevicePool:
        links = (Link(pair, bandwidth) for pair in itertools.combinations_with_replacement(("v100", "u280"), 2))
        return DevicePool.of(Topology((Node("host", devices=self._groups),), links=tuple(links)))

    def fitted_spmv(self, left_out: int | None = None) -> FittedKernel:
        samples = [
            Sample("spmv", model, features, seconds, 4 * features["rows"])
            for number, (features, times) in enumerate(self.spmv)
            for model, seconds in times.items()
            if number != left_out
        ]
        return fit_chain(samples).kernels[0]


def chains(data: SpmvMeasurements) -> Iterator[tuple[str, Chain, list[Features]]]:
    def sparse(name: str, products: int) -> FittedKernel:
        passes = products * WIDTH / COLUMNS_PER_PASS
        seconds = {model: _scaled(formula, passes) for model, formula in spmv.seconds.items()}
        return FittedKernel(name, seconds, {"rows": 4 * WIDTH})

    def dense(name: str, products: int, outputs: int = 1) -> FittedKernel:
        flops = 2 * WIDTH**2 * products  # This is the work for each row.
        on_gpu = {CONSTANT: data.gemm.get(CONSTANT, 0.0), "rows": flops * data.gemm["flops"] / V100_OVER_K40M}
        return FittedKernel(name, {"v100": on_gpu, "u280": {"rows": flops / U280_FLOPS}}, {"rows": 4 * WIDTH * outputs})

    spmv, graphs = data.fitted_spmv(), [features for features, _ in data.spmv]
    yield "GCN", Chain((sparse("spmm", 1), dense("gemm", 1)) * 2), graphs
    yield "GIN", Chain((sparse("spmm", 1), dense("gemm", 1), dense("gemm", 1)) * 2), graphs
    windows = itertools.product((1024, 4096, 16384), (16, 128, 512))
    sequences: list[Features] = [{"rows": length, "nonzeros": length * (2 * window + 1)} for length, window in windows]
    yield "transformer", Chain((dense("gemm", 3, outputs=3), sparse("spmm", 2), dense("gemm", 8))), sequences


def _scaled(formula: Formula, passes: float) -> Formula:
    """The cost of launching is paid once."""
    return {term: size * (passes if factors(term) else 1) for term, size in formula.items()}


def cost(plan: Plan, objective: str) -> float:
    return plan.period if objective == "throughput" else plan.energy


def gains(chain: Chain, inputs: Sequence[Features], pool: DevicePool, objective: Objective) -> dict[str, list[float]]:
    """For each baseline and input, return its cost divided by that of the plan made for the input."""
    cases = [chain.at(features) for features in inputs]
    best = [best_plan(kernels, pool, objective) for kernels in cases]

    def fixed(plan: Plan) -> list[float]:
        costs = (cost(plan_cost(plan.stages, kernels, pool), objective) for kernels in cases)
        return [static / cost(own, objective) for static, own in zip(costs, best, strict=True)]

    def alone(model: str) -> list[float]:
        plans = (best_plan(kernels, pool.only([model]), objective) for kernels in cases)
        return [cost(plan, objective) / cost(own, objective) for plan, own in zip(plans, best, strict=True)]

    typical = chain.at({name: statistics.median_low(each[name] for each in inputs) for name in inputs[0]})
    by_kind = [
        structs.replace(kernel, seconds={model: kernel.seconds[model]})
        for kernel in typical
        for model in ["u280" if kernel.name == "spmm" else "v100"]
    ]
    return {
        "static: sparse on FPGAs, dense on GPUs": fixed(best_plan(by_kind, pool, objective)),
        "static: best for the median input": fixed(best_plan(typical, pool, objective)),
        "static: best of the plans chosen, in hindsight": min(map(fixed, best), key=statistics.geometric_mean),
        "GPUs only": alone("v100"),
        "FPGAs only": alone("u280"),
    }


def regret(fitted: Sequence[Kernel], true: Sequence[Kernel], pool: DevicePool, objective: Objective) -> float:
    """Return how much more the plan from the fitted times really costs than the best plan."""
    chosen, best = plan_cost(best_plan(fitted, pool, objective).stages, true, pool), best_plan(true, pool, objective)
    excess = cost(chosen, objective) / cost(best, objective) - 1
    if objective == "balanced":  # Saving energy by being too slow also counts as a loss.
        return max(excess, chosen.period * DEFAULT_BALANCE / best_plan(true, pool).period - 1)
    return excess


def regret_row(name: str, regrets: Sequence[float]) -> list[str]:
    hits = sum(each < 1e-9 for each in regrets)
    return [name, f"{hits} of {len(regrets)}", f"{statistics.fmean(regrets):.1%}", f"{max(regrets):.1%}"]


def main() -> None:
    data = SpmvMeasurements()
    pools = [data.pool(bandwidth) for bandwidth in LINKS]
    results: dict[str, dict[str, list[float]]] = {}
    for (_, chain, inputs), pool, objective in itertools.product(chains(data), pools, ("throughput", "energy")):
        for baseline, ratios in gains(chain, inputs, pool, objective).items():
            results.setdefault(baseline, {}).setdefault(objective, []).extend(ratios)
    print(__doc__.partition("\n\n")[2])
    print(f"Modelled gain in {len(results['GPUs only']['energy'])} cases: geometric mean (greatest)")
    rows = [
        [baseline, *(f"{statistics.geometric_mean(ratios):.2f} ({max(ratios):.2f})" for ratios in each.values())]
        for baseline, each in results.items()
    ]
    print_table(["over", "throughput", "energy efficiency"], rows)

    print("\nFour SpMVs in a row, planned from a fit that leaves their matrix out, and scored on its measured times")
    cases = [
        (data.fitted_spmv(number).at(features), Kernel("spmv", times, 4 * features["rows"]))
        for number, (features, times) in enumerate(data.spmv)
    ]
    rows = [
        regret_row(objective, [regret([fit] * 4, [true] * 4, pool, objective) for fit, true in cases for pool in pools])
        for objective in get_args(Objective)
    ]
    print_table(["objective", "best plan", "mean loss", "worst loss"], rows)
    for model in ("v100", "u280"):
        errors = [abs(fit.seconds[model] / true.seconds[model] - 1) for fit, true in cases]
        print(f"{model}: error on the matrix left out, mean {statistics.fmean(errors):.1%}, worst {max(errors):.1%}")


if __name__ == "__main__":
    main()
