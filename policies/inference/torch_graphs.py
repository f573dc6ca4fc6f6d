"""Turning a torch model into a graph of operations, and finding which dimensions of its inputs may vary."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.utils import _pytree

from duetto.platform.chains.signatures import UNLIMITED, Signature, TensorSpec
from duetto.platform.errors import InputError

TorchModel = nn.Module | ExportedProgram


class ModuleInputs(NamedTuple):
    """These are a model's inputs, in order. They are passed by keyword if `by_name` is set."""

    tensors: dict[str, Tensor]
    by_name: bool = False

    def arguments(self) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        """Return copies, because a model may change its inputs."""
        copies = {name: tensor.clone() for name, tensor in self.tensors.items()}
        return ((), copies) if self.by_name else (tuple(copies.values()), {})

    def packed(self) -> Any:
        """Return what the first block takes, which is the only input or a tuple of them all."""
        copies = tuple(tensor.clone() for tensor in self.tensors.values())
        return copies if len(copies) > 1 else copies[0]

    def resized(self, signature: Signature, sizes: Mapping[str, int]) -> "ModuleInputs":
        tensors = dict(self.tensors)
        for spec in signature.inputs:
            for axis, dimension in enumerate(spec.shape):
                if isinstance(dimension, str) and dimension in sizes:
                    tensor = tensors[spec.name]
                    tensors[spec.name] = tensor.index_select(axis, torch.arange(sizes[dimension]) % tensor.shape[axis])
        return ModuleInputs(tensors, self.by_name)

    def sizes(self, signature: Signature) -> dict[str, int]:
        return signature.check_shapes({name: tuple(tensor.shape) for name, tensor in self.tensors.items()})


class Traced(NamedTuple):
    """`sources` has a placeholder for each input. With a `guard`, the graph is right only for those shapes."""

    module: Any
    sources: list[fx.Node]
    guard: Signature | None


def run_whole(module: nn.Module, inputs: ModuleInputs) -> Any:
    positional, named = inputs.arguments()
    with torch.no_grad():
        return module(*positional, **named)


def varying_dimensions(module: nn.Module, inputs: ModuleInputs) -> Signature:
    """Try the first two axes of the inputs at another size. Axes at one position and of one size vary together."""
    specs = {name: TensorSpec(name, type_name(each), tuple(each.shape)) for name, each in inputs.tensors.items()}
    for axis, usual_name in enumerate(("batch", "sequence")):
        lengths = {name: each.shape[axis] for name, each in inputs.tensors.items() if each.ndim > axis}
        for number, length in enumerate(dict.fromkeys(lengths.values())):
            dimension, trial = f"{usual_name}_{number + 1}" if number else usual_name, dict(specs)
            for name in (name for name in lengths if lengths[name] == length):
                shape = specs[name].shape
                trial[name] = TensorSpec(name, specs[name].dtype, (*shape[:axis], dimension, *shape[axis + 1 :]))
            # A length of 1 may pass by broadcasting alone, so it is not tried.
            for other in (length + 1, length - 1) if length > 2 else (length + 1,):
                with suppress(Exception):  # The user's code may raise anything.
                    run_whole(module, inputs.resized(Signature(tuple(trial.values())), {dimension: other}))
                    specs = trial
                    break
    return Signature(tuple(specs.values()))


def trace(model: TorchModel, inputs: ModuleInputs, varying: Signature, *, fixed_shapes: bool = False) -> Traced:
    """Symbolic tracing is quick and allows any shape. Exporting is slower, but follows code that looks at shapes."""
    if isinstance(model, nn.Module):
        with suppress(Exception):
            module = fx.symbolic_trace(model)
            sources = {str(node.target): node for node in module.graph.find_nodes(op="placeholder")}
            if len(sources) == len(inputs.tensors):
                return Traced(module, [sources[name] for name in (inputs.tensors if inputs.by_name else sources)], None)
        model = _export(model, inputs, None if fixed_shapes else varying)
    module = model.module(check_guards=False)
    return Traced(module, module.graph.find_nodes(op="placeholder"), exported_signature(model, varying))


def exported_signature(program: ExportedProgram, known: Signature | None = None) -> Signature:
    """Return the inputs that the program takes, with the names that are `known`.

    A dimension that a formula such as `2*n` ties to another is fixed at the size that it was exported with.
    """
    nodes = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    values = [node.meta.get("val") for node in nodes]
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not tensors or len(tensors) != len(program.graph_signature.user_inputs):
        raise InputError("an exported program must take only tensors")
    sizes: list[object] = [size for tensor in tensors for size in tensor.shape]
    symbolic = [size.node.expr for size in sizes if isinstance(size, torch.SymInt)]
    tied = {symbol for formula in symbolic if not formula.is_Symbol for symbol in formula.free_symbols}
    labels: dict[Any, str] = {}
    specs = []
    for number, (node, tensor) in enumerate(zip(nodes, tensors, strict=True)):
        spec = known.inputs[number] if known else TensorSpec(node.name, "", ("batch", "sequence"))
        shape: list[int | str] = []
        for axis, size in enumerate(tensor.shape):
            if not isinstance(size, torch.SymInt):
                shape.append(size)
            elif size.node.expr.is_Symbol and size.node.expr not in tied:
                label = spec.shape[axis] if axis < len(spec.shape) else None
                is_free = isinstance(label, str) and (known or label not in labels.values())
                shape.append(labels.setdefault(size.node.expr, str(label) if is_free else f"{spec.name}_{axis}"))
            else:
                shape.append(int(size.node.hint))
        specs.append(TensorSpec(spec.name, type_name(tensor), tuple(shape)))
    limits = dict.fromkeys(labels.values(), (1, UNLIMITED))
    for symbol, name in labels.items():
        allowed, (least, greatest) = program.range_constraints[symbol], limits[name]
        # Exporting assumes that every size is at least 2, and torch itself then accepts 1.
        limits[name] = (int(max(least, allowed.lower if allowed.lower > 2 else 1)), int(min(greatest, allowed.upper)))
    return Signature(tuple(specs), limits=limits)


def run_exported(program: ExportedProgram, inputs: ModuleInputs) -> Any:
    positional, named = _pytree.tree_unflatten(inputs.arguments()[0], program.call_spec.in_spec)
    with torch.no_grad():
        return program.module(check_guards=False)(*positional, **named)


def type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _export(module: nn.Module, inputs: ModuleInputs, varying: Signature | None) -> ExportedProgram:
    if varying and varying.dimensions:
        with suppress(Exception):
            # Exporting would fix any dimension of size 1.
            larger = inputs.resized(varying, {name: max(size, 2) for name, size in inputs.sizes(varying).items()})
            shapes = torch.export.ShapesCollection()
            positional, named = larger.arguments()
            for spec, tensor in zip(varying.inputs, (*positional, *named.values()), strict=True):
                axes = (axis for axis, size in enumerate(spec.shape) if isinstance(size, str))
                shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
            # With this option, what the graph assumes about sizes is checked by operations of the graph itself.
            program = torch.export.export(
                module,
                positional,
                named,
                dynamic_shapes=shapes,  # type: ignore[arg-type]
                prefer_deferred_runtime_asserts_over_guards=True,
            )
            inputs.sizes(exported_signature(program, varying))
            torch.testing.assert_close(
                run_exported(program, ModuleInputs(inputs.tensors)), run_whole(module, inputs), equal_nan=True
            )
            return program
    return torch.export.export(module, *inputs.arguments())
