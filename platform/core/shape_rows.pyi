import numpy as np
from numpy.typing import NDArray

from duetto.platform.core.layout import Mask
from duetto.platform.core.machines import Machine

def flag_rows_with_room(
    flags: Mask,
    among: Mask,
    needs: NDArray[np.int64],
    families: NDArray[np.int64],
    suits: NDArray[np.uint8],
    machine: Machine,
) -> bool: ...
