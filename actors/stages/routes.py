"""A request's route: the segments that it passes through, and the stages that can run each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from duetto.actors.stages.leases import StageConnection
from duetto.actors.stages.stage import SegmentKey
from duetto.platform.topology import DeviceGroup
from duetto.policies.inference.programs import Step


@dataclass(eq=False)
class StageHandle:
    """The owner's record of one leased device. Its connection is replaced if the stage dies and is leased again."""

    group: DeviceGroup
    connection: StageConnection
    segments: dict[SegmentKey, Sequence[Step]] = field(default_factory=dict)  # These are loaded.
    lost: bool = False

    def emulates(self, steps: Sequence[Step]) -> bool:
        return not all(map(self.connection.device.runs, steps))


class Segment(NamedTuple):
    """Consecutive steps that run without interruption, on whichever of the stages is free."""

    key: SegmentKey
    steps: Sequence[Step]
    stages: tuple[StageHandle, ...]
    emulating: frozenset[StageHandle]  # These stages only emulate the steps, and take at least `profiled_seconds`.
    profiled_seconds: float
    predicted_seconds: float  # Measured times are compared with this.
    fraction: float  # This is its part of the time that one request takes of this device model.

    @classmethod
    def of(
        cls,
        key: SegmentKey,
        program: Sequence[Step],
        stages: Sequence[StageHandle],
        seconds: float,
        predicted_seconds: float = 0.0,
        fraction: float = 1.0,
    ) -> "Segment":
        steps = program[key[1] : key[2]]
        emulating = frozenset(stage for stage in stages if stage.emulates(steps))
        return cls(key, steps, tuple(stages), emulating, seconds, predicted_seconds, fraction)


StageRoute = Sequence[Segment]
