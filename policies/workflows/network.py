"""Symphony's layers as a torch module, for training on sequences of decisions."""

from typing import Any

import torch
from torch import nn

from duetto.platform.workflows.device_table import Floats
from duetto.policies.training.task import Judgement
from duetto.policies.workflows import layers

_OUTPUTS = ("score", "direct", "others", "others_direct", "value")


class SymphonyNetwork(nn.Module):
    """`counters` are the Bayesian network's parameters, which travel with the weights."""

    def __init__(self, counters: Floats, width: int) -> None:
        super().__init__()
        self.register_buffer("counters", torch.tensor(counters, dtype=torch.float32))
        for name, (inputs, outputs) in layers.matrix_shapes(width).items():
            scale = 0.01 if name in _OUTPUTS else inputs**-0.5
            self.register_parameter(name, nn.Parameter(scale * torch.randn(inputs, outputs)))
            self.register_parameter(f"{name}_bias", nn.Parameter(torch.zeros(outputs)))

    def forward(self, inputs: dict[str, Any]) -> Judgement:
        weights, seen = dict(self.named_parameters()), inputs["seen"]
        pairs, summaries = layers.encode(weights, seen)
        hidden, cell, memories = inputs["hidden"], inputs["cell"], []
        for summary in summaries.unbind(1):
            hidden, cell = layers.lstm_step(weights, summary, hidden, cell, torch.tanh)
            memories.append(hidden)
        wait, scores, value = layers.heads(weights, seen, pairs, summaries, torch.stack(memories, 1))
        log_probs = torch.cat([wait, scores], -1).masked_fill(seen["mask"] == 0, -1e4).log_softmax(-1)
        taken = log_probs.gather(-1, inputs["action"][..., None])[..., 0]
        return Judgement(taken, -(log_probs.exp() * log_probs).sum(-1), value)
