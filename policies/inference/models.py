"""Opening a model of any format as blocks that take and return named arrays. Only a torch model imports torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from msgspec import structs

from duetto.platform.chains.kernels import Network
from duetto.platform.chains.layers import Layer
from duetto.platform.chains.signatures import UNLIMITED, Arrays, Signature
from duetto.platform.errors import InputError
from duetto.policies.inference import hub_models
from duetto.policies.inference.example_files import fitted_example, read_example
from duetto.policies.inference.extras import require_extra
from duetto.policies.inference.programs import Step, block_steps

if TYPE_CHECKING:
    from duetto.policies.inference.torch_graphs import TorchModel


@dataclass(frozen=True, eq=False)
class Model:
    """The first step takes arrays that fit the signature, and the last returns arrays."""

    signature: Signature
    example: Arrays
    steps: list[Step]
    runtime: Literal["onnxruntime", "torch"]
    blocks: tuple[int, ...]  # Each step holds this many of the model's operations.
    layers: Sequence[tuple[Layer, ...]] = ()  # These are known only where the cuts were chosen, and not recorded.
    source: str | None = None
    example_file: str | None = None
    input_shape: tuple[int, ...] = ()


def open_model(
    source: "str | Path | TorchModel",
    *,
    name: str = "",
    example: str | Path | Mapping[str, Any] | None = None,
    input_shape: tuple[int, ...] = (),
    allow_pickle: bool = False,
    blocks: Sequence[int] | None = None,
) -> Model:
    """Load a model and cut it into blocks.

    `source` is `FILE.onnx`, `hf:ID`, `timm:ID`, a built-in name, a `.pt2` file, `file.py:name` or a torch module.
    `example` is an `.npz` file or has an array for each input. `blocks` repeats the cuts that a profile recorded.
    """
    written = str(source) if isinstance(source, str | Path) else None
    name = name or written or type(source).__name__
    file = Path(example) if isinstance(example, str | Path) else None
    arrays = read_example(file) if file else None
    if isinstance(example, Mapping):
        arrays = {each: np.asarray(array) for each, array in example.items()}
    if written and written.startswith(hub_models.PREFIXES):
        model = _open_onnx(hub_models.onnx_file(written, arrays), name, arrays, input_shape, blocks)
    elif written and uses_onnx(written):
        model = _open_onnx(Path(written).expanduser(), name, arrays, input_shape, blocks)
    else:
        from duetto.policies.inference.model_loading import load_module, usual_shape

        if isinstance(source, str | Path):
            input_shape = input_shape or usual_shape(str(source))
            source = load_module(str(source), allow_pickle=allow_pickle)
        model = _open_torch(source, name, arrays, input_shape, blocks)
    return replace(model, source=written, example_file=str(file) if file else None, input_shape=input_shape)


def reopen_model(network: Network, allow_pickle: bool = False) -> Model:
    """Return the model that the network was profiled from, with the same blocks."""
    if network.source is None:
        raise InputError(f"network {network.name!r} has no `source`, so there is no model to run")
    # A profile without `blocks` is of a torch model, or was written by hand.
    model = open_model(
        network.source,
        name=network.name,
        example=network.example,
        input_shape=network.input_shape,
        allow_pickle=allow_pickle,
        blocks=network.blocks or (None if uses_onnx(network.source) else ()),
    )
    return replace(model, steps=steps_for(network, model))


def steps_for(network: Network, model: "Model | TorchModel") -> list[Step]:
    """Return a step for each kernel. Those of a torch module take a tensor and give the module's own result."""
    functions: Sequence[Callable[[Any], Any] | None]
    if isinstance(model, Model):
        functions = [step.function for step in model.steps]
    else:
        from duetto.policies.inference.model_cutting import cut_module
        from duetto.policies.inference.torch_graphs import ModuleInputs
        from duetto.policies.inference.torch_signatures import example_for

        inputs = ModuleInputs({"input": example_for(model, network.input_shape, network.name)})
        functions = cut_module(model, inputs, network.name, network.blocks).blocks
    if len(functions) != len(network.kernels):
        raise InputError(
            f"{network.name!r} has {len(functions)} blocks, its profile {len(network.kernels)}; profile it again"
        )
    return [Step(kernel.name, function) for kernel, function in zip(network.kernels, functions, strict=True)]


def named_source(word: str) -> tuple[str, str]:
    """Split `NAME=MODEL`. A model without a name is named for its file or its repository."""
    name, named, source = word.partition("=")
    return (name, source) if named and not Path(word).exists() else (default_name(word), word)


def default_name(source: str) -> str:
    if source.startswith(hub_models.PREFIXES):
        return Path(source.partition(":")[2].partition("@")[0]).name
    return Path(source).stem if Path(source).exists() else source.rpartition(":")[2]


def uses_onnx(source: str) -> bool:
    return source.startswith(hub_models.PREFIXES) or source.lower().endswith(".onnx")


def _open_onnx(
    path: Path, name: str, example: Arrays | None, shape: tuple[int, ...], blocks: Sequence[int] | None
) -> Model:
    require_extra("onnx", name)
    from duetto.policies.inference.onnx_cutting import OnnxCutter
    from duetto.policies.inference.onnx_graphs import OnnxGraph

    graph = OnnxGraph(path)
    signature = _allowing_empty(graph.signature(), example or {})
    example = fitted_example(signature, example, shape, name)
    cutter = OnnxCutter(graph, signature, name)
    cut = cutter.cut_as_recorded(blocks) if blocks else cutter.cut(example)
    return Model(signature, example, block_steps(cut.blocks), "onnxruntime", cut.sizes, cut.layers)


def _allowing_empty(signature: Signature, example: Arrays) -> Signature:
    """A dimension may be 0 if it is in the example, as the length of a language model's cache is at first."""
    empty = {
        dimension: (0, signature.limits.get(dimension, (0, UNLIMITED))[1])
        for spec in signature.inputs
        if spec.name in example
        for dimension, size in zip(spec.shape, example[spec.name].shape, strict=False)
        if isinstance(dimension, str) and not size
    }
    return structs.replace(signature, limits={**signature.limits, **empty})


def _open_torch(
    module: "TorchModel", name: str, example: Arrays | None, shape: tuple[int, ...], blocks: Sequence[int] | None
) -> Model:
    from duetto.policies.inference.layer_tracing import layers_of_blocks
    from duetto.policies.inference.model_cutting import cut_module
    from duetto.policies.inference.torch_signatures import inputs_for, with_named_arrays

    inputs = inputs_for(module, example, shape, name)
    cut = cut_module(module, inputs, name, None if blocks is None else tuple(blocks))
    arrays = {each: tensor.numpy() for each, tensor in inputs.tensors.items()}
    functions, signature = with_named_arrays(cut, arrays, name)
    layers = () if blocks else layers_of_blocks(cut.blocks, inputs.packed())
    return Model(signature, arrays, block_steps(functions), "torch", cut.sizes, layers)
