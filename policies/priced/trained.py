"""The booking rule with prices that agents set in each round, such as those of a format-1 policy file."""

from collections.abc import Mapping
from pathlib import Path

from duetto.platform.errors import InputError
from duetto.platform.formats.documents import validate
from duetto.policies.files import read_policy_file
from duetto.policies.heuristics.correction import DEFAULT_RUNTIME
from duetto.policies.objective import Objective
from duetto.policies.priced.network import Architecture, NetworkAgents
from duetto.policies.priced.observation import observe, prices_of
from duetto.policies.priced.policy import BookingPolicy
from duetto.policies.priced.prices import Prices
from duetto.policies.priced.pricing_inputs import PricingInputs
from duetto.policies.priced.spaces import Agents

KIND = "dual"
"""The kind that these policy files state. They were the dual agents of the release that introduced them."""


class AgentPricesPolicy(BookingPolicy):
    def __init__(
        self,
        agents: Agents,
        objective: Objective,
        default_runtime: float = DEFAULT_RUNTIME,
        gaussian_process: bool = True,
    ) -> None:
        super().__init__(objective, default_runtime, gaussian_process)
        self.agents = agents

    def prices(self, inputs: PricingInputs) -> Prices:
        return prices_of(self.agents.act(observe(inputs, self.releases)))


class TrainedPricesPolicy(AgentPricesPolicy):
    """`objective` changes the weights that the file was trained for. The three switches are for ablations."""

    def __init__(
        self,
        file: str | Path,
        objective: Mapping[str, float | None] | None = None,
        default_runtime: float = DEFAULT_RUNTIME,
        ordering_agent: bool = True,
        placement_agent: bool = True,
        gaussian_process: bool = True,
    ) -> None:
        policy = read_policy_file(file, KIND)
        settings = policy.description.network
        architecture = validate(settings.get("architecture"), Architecture, file)
        try:
            agents = NetworkAgents(policy.weights, architecture, ordering_agent, placement_agent)
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
        changes = {name: weight for name, weight in (objective or {}).items() if weight is not None}
        weights = validate(settings.get("objective", {}) | changes, Objective, "policy.objective")
        super().__init__(agents, weights, default_runtime, gaussian_process)
