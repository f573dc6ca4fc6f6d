from collections.abc import Hashable
from typing import Any

from duetto.platform.core.jobs import Job, Request

KINDS: tuple[str, ...]

def kind_of(request: Request) -> int: ...

class Expectation:
    left: float
    work_done: float
    sigma: float
    brevity: float
    ceiling: float
    restart: float
    speed_deviation: float
    known: bool
    sources: tuple[Hashable, ...]
    version: int
    best_speed: float
    def set_speeds(self, by_group: list[float], usable: bytes) -> None: ...

class RoundJob:
    job: Job
    expectation: Expectation
    id: int
    kind: int
    nodes: int
    size: float
    resumable: bool
    is_part: bool
    needs_check: bool
    sites: tuple[int, ...]
    end: float
    speed: float
    revised_at: float
    stoppable_from: float
    placement_inputs: Any
    def __init__(self, job: Job, expectation: Expectation) -> None: ...
    def set_running(self, sites: tuple[int, ...]) -> None: ...
    def work_done_at(self, now: float) -> float: ...
