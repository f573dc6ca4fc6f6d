"""Cutting a torch model into blocks. A block takes and returns one value, or a tuple of all the values that cross."""

import itertools
import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from duetto.platform.chains.signatures import Signature
from duetto.platform.errors import InputError
from duetto.policies.inference import cut_points, torch_graphs
from duetto.policies.inference.cut_points import Crossing, Operation, UncutWarning
from duetto.policies.inference.layer_tracing import LayerRecorder
from duetto.policies.inference.programs import error_summary
from duetto.policies.inference.torch_graphs import ModuleInputs, TorchModel, Traced

_MARKER = "duetto_device_marker"


class CutModule(NamedTuple):
    """`sizes` has the number of operations in each block, and `signature` the inputs that the blocks take."""

    blocks: list[nn.Module]
    sizes: tuple[int, ...]
    signature: Signature


class _Value(NamedTuple):
    size: int
    storage: int  # This is 0 for a number, which is not a tensor.


class _GraphRun(fx.Interpreter):
    """This runs a graph once, to find each node's cost and the size of each value that could cross a cut."""

    def __init__(self, traced: Traced, inputs: ModuleInputs) -> None:
        super().__init__(traced.module)
        self.costs: dict[fx.Node, float] = {}
        self.values: dict[fx.Node, _Value] = {}
        given = dict(zip(traced.sources, (tensor.clone() for tensor in inputs.tensors.values()), strict=True))
        with torch.no_grad():
            self.run(*(given[node] for node in self.graph.find_nodes(op="placeholder")), enable_io_processing=False)

    def run_node(self, node: fx.Node) -> Any:
        with LayerRecorder() as recorder:
            value = super().run_node(node)
        self.costs[node] = sum(layer.estimated_cost for layer in recorder.layers)
        if isinstance(value, Tensor) and value.layout == torch.strided:
            self.values[node] = _Value(value.nbytes, value.untyped_storage().data_ptr() or id(node))
        elif isinstance(value, int | float | torch.Size):
            self.values[node] = _Value(8, 0)
        return value


class _ShapeCheck(nn.Module):
    """This refuses the shapes that a graph was not exported for, because it may give wrong outputs for them."""

    def __init__(self, block: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.block, self.signature = block, signature

    def forward(self, value: Any) -> Any:
        tensors = zip(self.signature.inputs, value if isinstance(value, tuple) else (value,), strict=True)
        self.signature.check_shapes({spec.name: tuple(tensor.shape) for spec, tensor in tensors})
        return self.block(value)


class _Unpacking(nn.Module):
    """This lets a whole model of several inputs be called like a block."""

    def __init__(self, model: nn.Module, names: Sequence[str] | None) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, value: Any) -> Any:
        values = value if isinstance(value, tuple) else (value,)
        return self.model(**dict(zip(self.names, values, strict=True))) if self.names else self.model(*values)


def cut_module(model: TorchModel, inputs: ModuleInputs, name: str, recorded: Sequence[int] | None = None) -> CutModule:
    """Return blocks that give the model's output when run in turn.

    `recorded` has their sizes from a profile. It is empty for a profile from version 0.1, which cut the model only
    where one tensor crosses, and exported it for one shape.
    """
    if isinstance(model, ExportedProgram):
        signature = torch_graphs.exported_signature(model)
        names = [spec.name for spec in signature.inputs]
        inputs = ModuleInputs(dict(zip(names, inputs.tensors.values(), strict=False)))
    else:
        signature = torch_graphs.varying_dimensions(model.eval(), inputs)
    expected = _expected_output(model, inputs, signature, name)
    try:
        traced = torch_graphs.trace(model, inputs, signature, fixed_shapes=recorded == ())
        operations, live = _operations(traced, inputs, count_numbers=recorded == ())
        if recorded is None:
            cuts = cut_points.choose_cuts(operations)
        elif not recorded:
            cuts = cut_points.one_tensor_cuts(operations)
        else:
            cuts = cut_points.recorded_cuts(recorded, len(operations), name) if len(recorded) > 1 else []
        blocks = _blocks(traced, cuts, live)
        torch.testing.assert_close(_run(blocks, inputs), expected, equal_nan=True)
        if cuts:
            return CutModule(blocks, cut_points.block_sizes(cuts, len(operations)), traced.guard or signature)
        cause = "there is no point between two layers with weights where only tensors cross"
    except InputError:
        raise
    except Exception as error:  # Tracing runs the user's code, which may raise anything.
        cause = error_summary(error)
    warnings.warn(f"{name} cannot be cut, and runs whole: {cause}", UncutWarning, stacklevel=3)
    if isinstance(model, ExportedProgram):
        return CutModule(_blocks(torch_graphs.trace(model, inputs, signature), [], []), (1,), signature)
    if len(inputs.tensors) > 1 or inputs.by_name:
        model = _Unpacking(model, list(inputs.tensors) if inputs.by_name else None)
    return CutModule([model], (1,), signature)


def device_marker() -> nn.Parameter:
    """An empty parameter moves with its module, so it tells the module which device it is on."""
    return nn.Parameter(torch.empty(0), requires_grad=False)


def _expected_output(model: TorchModel, inputs: ModuleInputs, signature: Signature, name: str) -> Any:
    try:
        inputs.sizes(signature)
        if isinstance(model, ExportedProgram):
            return torch_graphs.run_exported(model, inputs)
        return torch_graphs.run_whole(model, inputs)
    except Exception as error:
        shapes = " and ".join(str(tuple(tensor.shape)) for tensor in inputs.tensors.values())
        raise InputError(f"{name} fails on an input of shape {shapes}: {error_summary(error)}") from error


def _run(blocks: Sequence[nn.Module], inputs: ModuleInputs) -> Any:
    value = inputs.packed()
    with torch.no_grad():
        for block in blocks:
            value = block(value)
    return value


def _nodes(traced: Traced) -> list[fx.Node]:
    """Weights are fetched by whichever block uses them, so they are not operations and never cross."""
    return [node for node in traced.module.graph.nodes if node.op not in ("placeholder", "get_attr", "output")]


def _operations(
    traced: Traced, inputs: ModuleInputs, *, count_numbers: bool
) -> tuple[list[Operation], list[list[fx.Node]]]:
    run, nodes = _GraphRun(traced, inputs), _nodes(traced)
    uses = [(node.all_input_nodes, [node]) for node in nodes]
    live = list(cut_points.live_values(traced.sources, uses, traced.module.graph.output_node().all_input_nodes))
    operations = []
    for node, needed in zip(nodes, live, strict=True):
        values = [run.values[each] for each in needed if each in run.values]
        storages = [value.storage for value in values if value.storage]
        # Two views of one tensor would become separate copies, and a change to one would no longer reach the other.
        can_cut = storages and len(values) == len(needed) and len(set(storages)) == len(storages)
        crossing = Crossing(len(values if count_numbers else storages), sum(value.size for value in values))
        operations.append(Operation(run.costs[node], _has_weights(traced.module, node), crossing if can_cut else None))
    return operations, live


def _has_weights(module: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "call_module":
        weights = list(module.get_submodule(str(node.target)).parameters())
    else:
        fetched = (str(each.target).rpartition(".") for each in node.all_input_nodes if each.op == "get_attr")
        weights = [getattr(module.get_submodule(owner), name) for owner, _, name in fetched]
    return any(isinstance(weight, Tensor) and weight.dim() > 1 for weight in weights)


def _blocks(traced: Traced, cuts: Sequence[int], live: Sequence[list[fx.Node]]) -> list[nn.Module]:
    nodes, crossing = _nodes(traced), [live[place - 1] for place in cuts]
    traced.module.register_parameter(_MARKER, device_marker())
    ends = itertools.pairwise([0, *cuts, len(nodes)])
    blocks = [
        _block(traced.module, nodes[first:stop], entering, leaving)
        for (first, stop), entering, leaving in zip(ends, [traced.sources, *crossing], [*crossing, None], strict=True)
    ]
    return [_ShapeCheck(blocks[0], traced.guard), *blocks[1:]] if traced.guard else blocks


def _block(module: Any, nodes: Sequence[fx.Node], entering: list[fx.Node], leaving: list[fx.Node] | None) -> nn.Module:
    graph = fx.Graph()
    value = graph.placeholder("value")
    copies = {
        node: graph.call_function(operator.getitem, (value, number)) if len(entering) > 1 else value
        for number, node in enumerate(entering)
    }

    def own_device(argument: Any) -> Any:
        """Tracing records the device that it ran on, and the block must use the one that it is moved to."""
        if not isinstance(argument, torch.device):
            return argument
        return graph.call_function(getattr, (graph.create_node("get_attr", _MARKER), "device"))

    def copied(node: fx.Node) -> fx.Node:
        if node not in copies:
            arguments = fx.node.map_arg((node.args, node.kwargs), copied)
            positional, named = fx.node.map_aggregate(arguments, own_device)
            if isinstance(device := named.get("device"), str):
                named = {**named, "device": own_device(torch.device(device))}
            copies[node] = graph.create_node(node.op, node.target, positional, named, node.name)
        return copies[node]

    for node in nodes:
        copied(node)
    if leaving:
        graph.output(tuple(map(copied, leaving)) if len(leaving) > 1 else copied(leaving[0]))
    else:
        result = fx.node.map_arg(module.graph.output_node().args[0], copied)
        out_spec = getattr(module, "_out_spec", None)  # An exported graph returns its outputs as a flat list.
        graph.output(out_spec.unflatten(result) if out_spec else result)
    return fx.GraphModule(module, graph)
