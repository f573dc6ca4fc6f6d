"""The dual agents as a `Policy`."""

from collections.abc import Mapping
from pathlib import Path

from duetto.policies.heuristics.correction import DEFAULT_RUNTIME
from duetto.policies.priced.trained import TrainedPricesPolicy

KIND = "dual"
SHIPPED_WEIGHTS = Path(__file__).with_name("dual.safetensors")


class DualPolicy(TrainedPricesPolicy):
    """The trained agents of a policy file; by default, those that ship with Duetto."""

    def __init__(
        self,
        file: str | Path | None = None,
        objective: Mapping[str, float | None] | None = None,
        default_runtime: float = DEFAULT_RUNTIME,
        ordering_agent: bool = True,
        placement_agent: bool = True,
        gaussian_process: bool = True,
    ) -> None:
        super().__init__(
            file or SHIPPED_WEIGHTS, objective, default_runtime, ordering_agent, placement_agent, gaussian_process
        )
