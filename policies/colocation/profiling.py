"""Measuring the times, transfers and layers of a network's blocks."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from duetto.platform.chains.kernels import Kernel
from duetto.platform.hardware import Links
from duetto.policies.inference.layer_tracing import trace_layers
from duetto.policies.inference.local_devices import LocalDevice
from duetto.policies.inference.profiling import MedianTimer, time_program
from duetto.policies.inference.programs import Program, Step


def profile_blocks(
    blocks: Sequence[Step], example: Tensor, devices: Sequence[LocalDevice], timer: MedianTimer
) -> tuple[Kernel, ...]:
    """A transfer's time includes both the sender's and the receiver's work, because the cost model charges it once."""
    timed, measured_links = time_program(Program(blocks), [example], devices, timer)
    links = Links(measured_links)
    kernels, value = [], example.clone()
    for block in blocks:
        assert block.function
        value, layers = trace_layers(block.function, value)
        samples = [sample for sample in timed if sample.kernel == block.name]
        size, memory = samples[0].output_bytes, samples[0].memory
        seconds = {sample.model: round(sample.seconds, 7) for sample in samples}
        transfers: dict[str, dict[str, float]] = {}
        for source, target in itertools.permutations(seconds, 2) if block is not blocks[-1] else ():
            transfers.setdefault(source, {})[target] = round(2 * links.route(source, target).seconds(size), 7)
        kernels.append(Kernel(block.name, seconds, size, memory, transfers, layers))
    return tuple(kernels)
