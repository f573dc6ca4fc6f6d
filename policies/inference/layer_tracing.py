"""Finding a block's layers by recording the operations that it runs, which works for any torch module."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from msgspec import structs
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from duetto.platform.chains.kernels import Network
from duetto.platform.chains.layers import Layer, LayerKind
from duetto.policies.inference import builtin_networks

_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # Each matrix product has its left operand at this position.


class LayerRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layers: list[Layer] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch spends seconds importing its compiler.

    def __torch_dispatch__(self, operation: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        output = result[0] if isinstance(result, tuple | list) and result else result
        first = args[0][0] if args and isinstance(args[0], tuple | list) and args[0] else args[0] if args else None
        if not operation.is_view and isinstance(output, Tensor) and isinstance(first, Tensor):
            self.layers.append(_layer(operation.overloadpacket.__name__, first, args, _shape(output)))
        return result


def trace_layers(block: Callable[[Any], Any], example: Any) -> tuple[Any, tuple[Layer, ...]]:
    """Run the block, and return its output and its layers."""
    with torch.no_grad(), LayerRecorder() as recorder:
        output = block(example)
    return output, tuple(recorder.layers) or (Layer("elementwise", (), ()),)


def layers_of_blocks(blocks: Sequence[Callable[[Any], Any]], value: Any) -> list[tuple[Layer, ...]]:
    """Run the blocks in turn, and return the layers of each."""
    found = []
    for block in blocks:
        value, layers = trace_layers(block, value)
        found.append(layers)
    return found


def with_builtin_layers(network: Network) -> Network:
    """The Rock Pi tables have no shapes, so take the layers and sizes from the built-in network of the same name."""
    if network.name not in builtin_networks.NETWORKS:
        return network
    children, value = builtin_networks.build(network.name), torch.zeros(builtin_networks.INPUT_SHAPE)
    if len(children) != len(network.kernels):
        return network
    kernels = []
    for kernel, child in zip(network.kernels, children, strict=True):
        value, layers = trace_layers(child, value)
        kernels.append(structs.replace(kernel, layers=layers, output_bytes=value.nbytes))
    return structs.replace(network, kernels=tuple(kernels))


def _layer(name: str, first: Tensor, args: Sequence[Any], output: tuple[int, ...]) -> Layer:
    if name == "convolution":
        weights = _shape(args[1])
        kind: LayerKind = "depthwise" if weights[1] == 1 and args[8] > 1 else "conv"
        return Layer(kind, _shape(first), output, weights, args[3][0], math.prod(weights[1:]))
    if name in _PRODUCTS:
        left, right = args[_PRODUCTS[name] : _PRODUCTS[name] + 2]
        return Layer("linear", _shape(left), output, _shape(right), depth=left.shape[-1])
    if "attention" in name:
        return Layer("linear", _shape(first), output, _shape(args[1]), depth=2 * args[1].shape[-2])
    if "pool" in name or name == "mean":
        depth = max(first.numel() // max(math.prod(output), 1), 1)
        return Layer("pool", _shape(first), output, stride=math.isqrt(depth), depth=depth)
    return Layer("norm" if "norm" in name else "elementwise", _shape(first), output)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape) if tensor.dim() <= 8 else (tensor.numel(),)
