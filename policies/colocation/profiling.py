"""Measuring the times, transfers and layers of a network's blocks."""

from collections.abc import Sequence

from torch import Tensor

from duetto.platform.chains.kernels import Kernel
from duetto.policies.inference.layer_tracing import trace_layers
from duetto.policies.inference.local_devices import LocalDevice
from duetto.policies.inference.profiling import MedianTimer, time_program
from duetto.policies.inference.programs import Program, Step


def profile_blocks(
    blocks: Sequence[Step], example: Tensor, devices: Sequence[LocalDevice], timer: MedianTimer
) -> tuple[Kernel, ...]:
    """A transfer's time includes both the sender's and the receiver's work, because the cost model charges it once."""
    timed, links = time_program(Program(blocks), [example], devices, timer)
    directions = [(*ends, link) for link in links for ends in (link.between, link.between[::-1]) if len(set(ends)) > 1]
    kernels, value = [], example.clone()
    for block in blocks:
        assert block.function
        value, layers = trace_layers(block.function, value)
        samples = [sample for sample in timed if sample.kernel == block.name]
        size, memory = samples[0].output_bytes, samples[0].memory
        transfers: dict[str, dict[str, float]] = {}
        for source, target, link in directions if block is not blocks[-1] else ():
            transfers.setdefault(source, {})[target] = round(2 * (link.latency + size / link.bandwidth), 7)
        seconds = {sample.model: round(sample.seconds, 7) for sample in samples}
        kernels.append(Kernel(block.name, seconds, size, memory, transfers, layers))
    return tuple(kernels)
