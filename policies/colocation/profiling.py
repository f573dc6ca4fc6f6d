"""Measuring the times, transfers and layers of a network's blocks."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from duetto.platform.chains.kernels import Kernel, Network
from duetto.platform.chains.layers import Layer
from duetto.platform.errors import InputError
from duetto.platform.hardware import Links
from duetto.policies.inference.local_devices import LocalDevice
from duetto.policies.inference.models import Model, open_model
from duetto.policies.inference.profiling import MedianTimer, time_program
from duetto.policies.inference.programs import Program, Step, block_steps

if TYPE_CHECKING:
    from duetto.policies.inference.torch_graphs import TorchModel


def profile_network(
    name: str, model: "Model | TorchModel", devices: Sequence[LocalDevice], timer: MedianTimer, example: Any = None
) -> Network:
    """Time each block on each device. A torch module needs an example, which is a tensor or has one for each input."""
    if isinstance(example, dict) and not isinstance(model, Model):
        model = open_model(model, name=name, example=example)
    if not isinstance(model, Model):
        return _profile_module(name, model, example, devices, timer)
    item = model.example if example is None else example
    return Network(
        name,
        profile_blocks(model.steps, item, devices, timer, model.layers),
        source=model.source,
        input_shape=model.input_shape,
        example=model.example_file,
        blocks=model.blocks,
        sizes=model.signature.check(item),
    )


def profile_blocks(
    blocks: Sequence[Step],
    example: Any,
    devices: Sequence[LocalDevice],
    timer: MedianTimer,
    layers: Sequence[tuple[Layer, ...]],
) -> tuple[Kernel, ...]:
    """A transfer's time includes both the sender's and the receiver's work, because the cost model charges it once."""
    timed, measured_links = time_program(Program(blocks), [example], devices, timer)
    links, units = Links(measured_links), dict.fromkeys(sample.model for sample in timed)
    kernels = []
    for block, described in itertools.zip_longest(blocks, layers, fillvalue=None):
        assert block
        samples = [sample for sample in timed if sample.kernel == block.name]
        size, memory = samples[0].output_bytes, samples[0].memory
        seconds = {sample.model: round(sample.seconds, 7) for sample in samples}
        transfers: dict[str, dict[str, float]] = {}
        for source, target in itertools.product(seconds, units) if block is not blocks[-1] else ():
            if source != target:
                transfers.setdefault(source, {})[target] = round(2 * links.route(source, target).seconds(size), 7)
        kernels.append(Kernel(block.name, seconds, size, memory, transfers, described or ()))
    return tuple(kernels)


def _profile_module(
    name: str, module: "TorchModel", example: Any, devices: Sequence[LocalDevice], timer: MedianTimer
) -> Network:
    from torch import Tensor

    from duetto.policies.inference.layer_tracing import layers_of_blocks
    from duetto.policies.inference.model_cutting import cut_module
    from duetto.policies.inference.torch_graphs import ModuleInputs

    if not isinstance(example, Tensor):
        raise InputError(f"{name} needs an example, which is a tensor or a dict with one for each input")
    cut = cut_module(module, ModuleInputs({"input": example}), name)
    layers = layers_of_blocks(cut.blocks, example.clone())
    kernels = profile_blocks(block_steps(cut.blocks), example, devices, timer, layers)
    return Network(name, kernels, input_shape=tuple(example.shape), blocks=cut.sizes)
