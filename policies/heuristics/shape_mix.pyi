from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from duetto.platform.core.jobs import Request

class ShapeMix:
    def __init__(self, requests: Sequence[Request], counts: Sequence[int], suits: NDArray[np.bool_]) -> None: ...
    def growth(
        self, request: Request, site: int, parts: tuple[int, ...], cpus: int, memory: int
    ) -> tuple[float, int]: ...
