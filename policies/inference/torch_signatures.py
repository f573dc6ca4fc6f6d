"""Giving a torch model named arrays as its inputs and outputs, so that it can be served like an ONNX model."""

import inspect
import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from msgspec import structs
from torch import Tensor, nn
from torch.export import ExportedProgram

from duetto.platform.chains.devices import quoted
from duetto.platform.chains.signatures import Arrays, Signature, TensorSpec
from duetto.platform.errors import InputError
from duetto.policies.inference.example_files import fitted_example, with_types
from duetto.policies.inference.model_cutting import CutModule, device_marker
from duetto.policies.inference.program_signatures import named_arrays
from duetto.policies.inference.torch_graphs import ModuleInputs, TorchModel, exported_signature, run_whole, type_name


class _FromArrays(nn.Module):
    def __init__(self, block: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.block, self.signature, self.marker = block, signature, device_marker()

    def forward(self, arrays: Arrays) -> Any:
        self.signature.check(arrays)
        tensors = [torch.tensor(arrays[spec.name], device=self.marker.device) for spec in self.signature.inputs]
        return self.block(tuple(tensors) if len(tensors) > 1 else tensors[0])


class _ToArrays(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, value: Any) -> Arrays:
        return named_arrays(self.block(value), "output")


def inputs_for(model: TorchModel, example: Arrays | None, shape: tuple[int, ...], name: str) -> ModuleInputs:
    """Match the example to the model's parameters. Without one, make it from the shape or the exported program."""
    if isinstance(model, ExportedProgram):
        signature = exported_signature(model)
        names = [spec.name for spec in signature.inputs]
        if unheld := [spec.name for spec in signature.inputs if spec.dtype == "bfloat16"]:
            raise InputError(f"{name}: the input {unheld[0]!r} is bfloat16, which numpy cannot hold")
        example = fitted_example(signature, example, shape, name)
        return ModuleInputs({each: torch.tensor(example[each]) for each in names})
    plain = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    names = [each.name for each in inspect.signature(model.forward).parameters.values() if each.kind in plain]
    if example is None:
        return ModuleInputs({names[0] if names else "input": example_for(model, shape, name)})
    floats = next((type_name(each) for each in model.parameters() if each.dtype == torch.float64), "float32")
    example = with_types(example, {each: floats for each, array in example.items() if array.dtype == "float64"})
    tensors = {each: torch.tensor(array) for each, array in example.items()}
    if tensors.keys() <= set(names):
        ordered = {each: tensors[each] for each in names if each in tensors}
        return ModuleInputs(ordered, by_name=list(ordered) != names[: len(ordered)])
    if len(tensors) > 1 and names:
        raise InputError(f"{name} takes {quoted(names)}, and the example has {quoted(tensors)}")
    return ModuleInputs(tensors)


def example_for(model: TorchModel, shape: tuple[int, ...], name: str) -> Tensor:
    """Make a seeded input for a model that has one. A module gets integers if it takes them but not floats."""
    if isinstance(model, ExportedProgram):
        tensors = inputs_for(model, None, shape, name).tensors
        if len(tensors) > 1:
            raise InputError(f"{name} takes several tensors; open it with duetto.models.open_model")
        return next(iter(tensors.values()))
    if not shape:
        raise InputError(f"give the shape of {name}'s input, as in --shape 1x3x224x224, or an --example")
    if not 0 < torch.Size(shape).numel() <= 2**30:
        raise InputError(f"an input of shape {shape} is empty or too large")
    generator = torch.Generator().manual_seed(0)
    floats = torch.randn(shape, generator=generator)
    for tensor in (floats, torch.randint(2, shape, generator=generator)):
        with suppress(Exception):  # The user's code may raise anything.
            run_whole(model.eval(), ModuleInputs({"input": tensor}))
            return tensor
    return floats


def with_named_arrays(cut: CutModule, example: Arrays, name: str) -> tuple[list[nn.Module], Signature]:
    """Return blocks that begin and end with named arrays, and their signature."""
    blocks: list[nn.Module] = [_FromArrays(cut.blocks[0], cut.signature), *cut.blocks[1:]]
    blocks[-1] = _ToArrays(blocks[-1])
    if not (outputs := _run(blocks, example)):
        raise InputError(f"{name} returns no tensor")
    shapes: dict[str, list[int | str]] = {each: list(array.shape) for each, array in outputs.items()}
    sizes = cut.signature.check(example)
    for dimension, size in sizes.items():
        alike = [each for each in sizes if sizes[each] == size]  # The model may need these to stay equal.
        for changed, other in itertools.product(([dimension], alike), (size + 1, size - 1)):
            with suppress(Exception):
                for each, array in _run(blocks, cut.signature.resized(example, dict.fromkeys(changed, other))).items():
                    for axis, (before, after) in enumerate(zip(outputs[each].shape, array.shape, strict=False)):
                        if before != after:
                            shapes[each][axis] = changed[0] if (before, after) == (size, other) else f"{each}_{axis}"
                break
    specs = tuple(TensorSpec(each, array.dtype.name, tuple(shapes[each])) for each, array in outputs.items())
    return blocks, structs.replace(cut.signature, outputs=specs)


def _run(blocks: Sequence[nn.Module], value: Any) -> Any:
    with torch.no_grad():
        for block in blocks:
            value = block(value)
    return value
