"""Cutting a torch model into blocks, at the points where exactly one tensor crosses."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from duetto.platform.errors import InputError
from duetto.policies.inference.programs import Step, error_summary

Model = nn.Module | ExportedProgram
MAX_BLOCKS = 64


class UncutWarning(UserWarning):
    """A model cannot be cut, and runs whole."""


class _TensorNodeFinder(fx.Interpreter):
    """This runs a graph once, to see which nodes return tensors."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.tensors: set[fx.Node] = set()

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if isinstance(value, Tensor):
            self.tensors.add(node)
        return value


def cut(model: Model, example: Tensor, name: str) -> list[Step]:
    """Return blocks that give the model's output when run in turn. Operations without weights join the block before."""
    whole = model.module(check_guards=False) if isinstance(model, ExportedProgram) else model.eval()
    try:
        expected = _run([whole], example)
    except Exception as error:
        raise InputError(f"{name} fails on an input of shape {tuple(example.shape)}: {error_summary(error)}") from error
    try:
        blocks = _blocks(whole if isinstance(model, ExportedProgram) else _traced(whole, example), example)
        torch.testing.assert_close(_run(blocks, example), expected, equal_nan=True)
        cause = "there is no point between its layers where just one tensor crosses"
    except Exception as error:  # Tracing runs the user's code, which may raise anything.
        blocks, cause = [], error_summary(error)
    if len(blocks) < 2:
        warnings.warn(f"{name} cannot be cut, and runs whole: {cause}", UncutWarning, stacklevel=2)
        return [Step("whole", blocks[0] if blocks and isinstance(model, ExportedProgram) else whole)]
    return [Step(f"block-{number}", block) for number, block in enumerate(blocks)]


def _run(blocks: Sequence[nn.Module], example: Tensor) -> Any:
    value = example.clone()
    with torch.no_grad():
        for block in blocks:
            value = block(value)
    return value


def _traced(module: nn.Module, example: Tensor) -> fx.GraphModule:
    """Symbolic tracing is quick and allows any shape. Exporting is slower, but follows code that looks at shapes."""
    try:
        traced = fx.symbolic_trace(module)
        if len(traced.graph.find_nodes(op="placeholder")) == 1:
            return traced
    except Exception:
        pass
    return torch.export.export(module, (example,)).module(check_guards=False)


def _blocks(module: Any, example: Tensor) -> list[nn.Module]:
    finder = _TensorNodeFinder(module)
    with torch.no_grad():
        finder.run(example.clone())
    [source] = module.graph.find_nodes(op="placeholder")
    # Weights are fetched by whichever block uses them, so they never cross.
    nodes = [node for node in module.graph.nodes if node.op not in ("placeholder", "get_attr")]
    last_use = {used: place for place, node in enumerate(nodes) for used in node.all_input_nodes}
    cuts: list[tuple[int, fx.Node]] = [(0, source)]
    candidate, has_weights, live = None, False, {source}
    for place, node in enumerate(nodes[:-1]):
        if _has_weights(module, node):
            if has_weights and candidate:
                cuts.append(candidate)
            candidate, has_weights = None, True
        live = {each for each in (*live, node) if last_use.get(each, -1) > place}
        if len(live) == 1 and live <= finder.tensors:
            candidate = (place + 1, next(iter(live)))
    cuts = cuts[:: -(-len(cuts) // MAX_BLOCKS)]
    ends = [*cuts[1:], (len(nodes) - 1, None)]
    return [
        _block(module, nodes[first:stop], entering, leaving or nodes[-1].args[0])
        for (first, entering), (stop, leaving) in zip(cuts, ends, strict=True)
    ]


def _has_weights(module: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "call_module":
        weights = list(module.get_submodule(str(node.target)).parameters())
    else:
        fetched = (str(each.target).rpartition(".") for each in node.all_input_nodes if each.op == "get_attr")
        weights = [getattr(module.get_submodule(owner), name) for owner, _, name in fetched]
    return any(isinstance(weight, Tensor) and weight.dim() > 1 for weight in weights)


def _block(module: fx.GraphModule, nodes: Sequence[fx.Node], entering: fx.Node, leaving: Any) -> nn.Module:
    graph = fx.Graph()
    copies = {entering: graph.placeholder("value")}

    def copied(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copied)
            copies[node].meta = {}
        return copies[node]

    for node in nodes:
        copied(node)
    result = fx.node.map_arg(leaving, copied)
    if out_spec := getattr(module, "_out_spec", None) if not isinstance(leaving, fx.Node) else None:
        result = out_spec.unflatten(result)  # An exported graph returns its outputs as a flat list.
    graph.output(result)
    return fx.GraphModule(module, graph)
