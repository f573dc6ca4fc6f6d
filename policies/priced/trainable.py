"""The agents' network in torch, with the critic that they share."""

import math

import torch
from torch import Tensor, nn

from duetto.policies.priced.exploration import log_density
from duetto.policies.priced.network import OUTPUT_LAYERS, Architecture, dense, effective, forward, parameter_shapes
from duetto.policies.training.task import Judgement


class TrainableAgents(nn.Module):
    """A sample is one round. Its steps are the outputs for a few of its jobs, then for a few of its sites."""

    def __init__(self, architecture: Architecture, deviation: float) -> None:
        super().__init__()
        self._deviation = deviation
        for name, shape in parameter_shapes(architecture).items():
            zero = len(shape) == 1 or name in OUTPUT_LAYERS
            values = torch.zeros(shape) if zero else torch.randn(shape) * (0.8 / math.sqrt(shape[0]))
            self.register_parameter(name, nn.Parameter(values))

    def forward(self, inputs: dict[str, Tensor]) -> Judgement:
        weights, masks = effective(dict(self.named_parameters())), (inputs["job_mask"], inputs["site_mask"])
        outputs = forward(torch, weights, inputs["jobs"], inputs["sites"], inputs["context"], masks)
        job_means = _rows(torch.cat([outputs.ordering, outputs.placement], -1), inputs["job_rows"])
        site_means = _rows(outputs.sites, inputs["site_rows"])
        pairs = ((inputs["job_actions"], job_means), (inputs["site_actions"], site_means))
        log_prob = torch.cat([log_density(actions, means, self._deviation) for actions, means in pairs], -1)
        entropy = torch.cat(
            [0.5 * means.shape[-1] - log_density(means, means, self._deviation) for _, means in pairs], -1
        )

        # No gradient flows from the critic into the agents' states, because its target is mostly noise.
        state = torch.cat([_mean(outputs.job_states, masks[0]), _mean(outputs.site_states, masks[1])], -1).detach()
        value = dense(weights, "critic_out", torch.tanh(dense(weights, "critic", state)))
        return Judgement(log_prob, entropy, value.expand_as(log_prob))


def _rows(values: Tensor, rows: Tensor) -> Tensor:
    return values.gather(1, rows[..., None].expand(-1, -1, values.shape[-1]))


def _mean(states: Tensor, mask: Tensor) -> Tensor:
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
