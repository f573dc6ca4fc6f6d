"""The reports of `duetto pipeline`, which are built as JSON data and printed from that."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from duetto.cli.chain_options import finite, format_gain, ratio
from duetto.cli.output import print_table, printable, warn
from duetto.platform.chains.kernels import Chain, Formula
from duetto.platform.chains.pipeline_cost import Plan
from duetto.platform.errors import InputError
from duetto.platform.units import format_duration

if TYPE_CHECKING:
    from duetto.actors.stages.pipeline_runner import Result, Switch
    from duetto.platform.chains.fitting import Accuracy

BASELINES = {"gpu_only": "GPUs only", "fpga_only": "FPGAs only", "static": "static"}


def print_fits(chain: Chain, accuracy: Sequence["Accuracy"], path: Path) -> None:
    formulas = {kernel.name: kernel.seconds for kernel in chain.kernels}
    rows = [
        [
            fit.kernel,
            fit.model,
            fit.inputs,
            *("-" if error is None else f"{error:.0%}" for error in (fit.mean_error, fit.worst_error)),
            _formula_text(formulas[fit.kernel][fit.model]),
        ]
        for fit in accuracy
    ]
    print_table(["kernel", "model", "inputs", "error", "worst", "seconds"], rows, right=["inputs", "error", "worst"])
    print(f"\nErrors are on inputs left out of the fit, which takes at least three. Wrote {printable(path)}.")


def plan_data(chain: Chain, plan: Plan) -> dict[str, Any]:
    stages = [
        {
            "kernels": [kernel.name for kernel in chain.kernels[stage.first : stage.stop]],
            "model": stage.model,
            "count": stage.devices,
            "busy": busy,
        }
        for stage, busy in zip(plan.stages, plan.busy, strict=True)
    ]
    costs = {"period": plan.period, "energy": plan.energy, "throughput": finite(plan.throughput)}
    return {**costs, "devices": plan.devices, "bottleneck": plan.bottleneck, "stages": stages}


def switch_data(chain: Chain, switch: "Switch") -> dict[str, Any]:
    plan = {"from_item": switch.index, **plan_data(chain, switch.plan)}
    for stage, emulated in zip(plan["stages"], switch.emulated, strict=True):
        stage["emulated"] = emulated
    return plan


def plan_report(chain: Chain, best: Plan, others: Mapping[str, Plan | None]) -> dict[str, Any]:
    baselines = {
        name: other
        and {
            **plan_data(chain, other),
            "throughput_gain": ratio(other.period, best.period),
            "energy_gain": ratio(other.energy, best.energy),
        }
        for name, other in others.items()
    }
    return {**plan_data(chain, best), "baselines": baselines}


def print_plan(report: Mapping[str, Any]) -> None:
    if report["features"]:
        print(printable("For " + ", ".join(f"{name} {value:,.10g}" for name, value in report["features"].items())))
    _print_stages(report)
    print()
    rows = [[report["objective"], *_costs(report), "", ""]]
    for name, other in report["baselines"].items():
        gains = [format_gain(other["throughput_gain"]), format_gain(other["energy_gain"])] if other else []
        rows.append([BASELINES[name], *([*_costs(other), *gains] if other else ["cannot run", *"-----"])])
    header = ["plan", "period", "items/s", "J/item", "devices", "throughput gain", "energy gain"]
    print_table(header, rows, right=header[1:])


class RunSummary:
    """This counts a run's results as they arrive, and saves them if there is a folder. A model's keep their names."""

    def __init__(self, folder: Path | None, *, by_name: bool = False) -> None:
        self._folder, self._by_name = folder, by_name
        self._failed: list[dict[str, Any]] = []
        self._count = 0
        self._first = self._last = self._predicted = 0.0
        if folder:
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"{folder}: {error.strerror}") from error

    def add(self, result: "Result", now: float) -> None:
        if self._count:  # Timing starts at the first result, when the stages have loaded and filled.
            self._predicted += result.predicted
        else:
            self._first = now
        self._count, self._last = self._count + 1, now
        if result.error:
            warn(f"item {result.index} failed: {result.error}")
            self._failed.append({"index": result.index, "kernel": result.error.kernel, "error": str(result.error)})
        elif self._folder:
            _save(result.value, self._folder / f"{result.index}.npz", by_name=self._by_name)

    def report(self, chain: Chain, switches: Sequence["Switch"]) -> dict[str, Any]:
        return {
            "items": self._count,
            "failed": self._failed,
            "throughput": ratio(self._count - 1, self._last - self._first),
            "predicted_throughput": ratio(self._count - 1, self._predicted),
            "emulated": any(any(switch.emulated) for switch in switches),
            "plans": [switch_data(chain, switch) for switch in switches],
        }


def print_run(report: Mapping[str, Any]) -> None:
    for plan in report["plans"]:
        print(f"From item {plan['from_item']}:")
        _print_stages(plan)
        print()
    print(f"{report['items']} items, {len(report['failed'])} failed.")
    if report["throughput"] and report["predicted_throughput"]:
        how = "with emulated stages" if report["emulated"] else "measured"
        print(f"{report['throughput']:,.1f} items/s {how}; {report['predicted_throughput']:,.1f} predicted.")


def _print_stages(plan: Mapping[str, Any]) -> None:
    rows = []
    for number, stage in enumerate(plan["stages"]):
        names = stage["kernels"]
        kernels = ", ".join(names) if len(names) <= 4 else f"{names[0]} to {names[-1]} ({len(names)})"
        marks = ["bottleneck"] * (number == plan["bottleneck"]) + ["emulated"] * stage.get("emulated", False)
        devices = f"{stage['count']} x {stage['model']}"
        rows.append([number + 1, devices, format_duration(stage["busy"]), kernels, ", ".join(marks)])
    print_table(["stage", "devices", "busy", "kernels", ""], rows, right=["busy"])


def _formula_text(formula: Formula) -> str:
    return " + ".join(f"{size:.2g}*{term}".removesuffix("*constant") for term, size in formula.items())


def _costs(plan: Mapping[str, Any]) -> list[str]:
    throughput = f"{plan['throughput']:,.1f}" if plan["throughput"] else "-"
    return [format_duration(plan["period"]), throughput, f"{plan['energy']:.4g}", str(plan["devices"])]


def _save(value: Any, path: Path, *, by_name: bool) -> None:
    import numpy as np
    import tree

    try:
        leaves = [] if by_name else [np.asarray(leaf) for leaf in tree.flatten(value) if leaf is not None]
        np.savez(path, *leaves, allow_pickle=False, **(value if by_name else {}))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path}: cannot save the result as arrays ({error})") from error
