"""The network that sets prices. The same code runs on numpy for serving and on torch for training."""

from collections.abc import Mapping
from types import ModuleType
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta

from duetto.platform.errors import InputError
from duetto.platform.topology import Document
from duetto.policies.priced import spaces
from duetto.policies.priced.spaces import Actions, Observation
from duetto.policies.training.task import Weights

OUTPUT_LAYERS = ("ordering_out", "placement_out", "site_out", "critic_out")
"""They start at zero, so an untrained network gives every term its base value."""


_BIAS_GAIN = 8


class Architecture(Document, frozen=True):
    width: Annotated[int, Meta(ge=2, le=1024)] = 24
    summaries: Annotated[int, Meta(ge=1, le=64)] = 3
    attention: bool = True

    def shapes(self) -> dict[str, tuple[int, int]]:
        """Each layer's inputs and outputs."""
        width, context = self.width, len(spaces.CONTEXT_FEATURES)
        shapes = {
            "job_in": (len(spaces.JOB_FEATURES), width),
            "site_in": (len(spaces.SITE_FEATURES), width),
            "context_in": (context, 2 * width),
            "ordering": (width, width),
            "placement": (width, width),
            "ordering_out": (width, len(spaces.ORDERING_TERMS)),
            "placement_out": (width, len(spaces.PLACEMENT_TERMS)),
            "site_out": (width, len(spaces.SITE_TERMS)),
            "critic": (2 * width, width),
            "critic_out": (width, 1),
        }
        if self.attention:
            shapes |= {"job_queries": (width, self.summaries), "site_query": (width, 1), "reader": (width, width)}
        return shapes


class Outputs(NamedTuple):
    ordering: Any
    placement: Any
    sites: Any
    job_states: Any  # for the critic
    site_states: Any


def effective(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The weights that `forward` takes. The outputs' biases are stored small, so that an optimiser moves them faster.

    They apply to every job, so their gradients are less noisy than the others.
    """
    fast = [f"{name}_bias" for name in OUTPUT_LAYERS]
    return {name: value * _BIAS_GAIN if name in fast else value for name, value in parameters.items()}


def dense(weights: Mapping[str, Any], name: str, inputs: Any) -> Any:
    return inputs @ weights[name] + weights[name + "_bias"]


def forward(
    xp: ModuleType,
    weights: Mapping[str, Any],
    jobs: Any,
    sites: Any,
    context: Any,
    masks: tuple[Any, Any] | None = None,
) -> Outputs:
    """`xp` is numpy or torch. A batch has one more leading axis, and `masks` that are 1 for its real jobs and sites."""
    context = dense(weights, "context_in", context)[..., None, :]
    width = context.shape[-1] // 2
    jobs = xp.tanh(dense(weights, "job_in", jobs) + context[..., :width])
    sites = xp.tanh(dense(weights, "site_in", sites) + context[..., width:])
    if "reader" in weights:
        # A few learnt queries summarise the jobs, and one more summarises the sites.
        job_mask, site_mask = masks or (None, None)
        of_jobs = _attend(xp, (jobs @ weights["job_queries"]).swapaxes(-1, -2), jobs, job_mask)
        of_sites = _attend(xp, (sites @ weights["site_query"]).swapaxes(-1, -2), sites, site_mask)
        summaries = xp.concatenate([of_jobs, of_sites], axis=-2)
        # Each job then reads the summaries, so jobs take account of each other at linear cost.
        jobs = jobs + _attend(xp, jobs @ (summaries @ weights["reader"]).swapaxes(-1, -2), summaries, None)
        sites = sites + of_jobs[..., :1, :]
    return Outputs(
        dense(weights, "ordering_out", xp.tanh(dense(weights, "ordering", jobs))),
        dense(weights, "placement_out", xp.tanh(dense(weights, "placement", jobs))),
        dense(weights, "site_out", sites),
        jobs,
        sites,
    )


def _attend(xp: ModuleType, scores: Any, values: Any, mask: Any) -> Any:
    shares = xp.exp(8 * xp.tanh(scores / 8))  # bounded, so it cannot overflow
    if mask is not None:
        shares = shares * mask[..., None, :]
    return shares @ values / shares.sum(axis=-1, keepdims=True)


def parameter_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    layers = architecture.shapes()
    unbiased = ("job_queries", "site_query", "reader")
    return {**layers, **{f"{name}_bias": shape[1:] for name, shape in layers.items() if name not in unbiased}}


class NetworkAgents:
    """Both agents, from trained weights. An agent that is switched off gives 0, and so the base prices."""

    def __init__(
        self, weights: Weights, architecture: Architecture, ordering: bool = True, placement: bool = True
    ) -> None:
        if {name: array.shape for name, array in weights.items()} != parameter_shapes(architecture):
            raise InputError("the weights do not have the shapes of a format-1 network")
        switched_off = (() if ordering else ("ordering_out",)) + (() if placement else ("placement_out", "site_out"))
        self._weights = {
            name: array * (not name.startswith(switched_off)) for name, array in effective(weights).items()
        }

    def act(self, observation: Observation) -> Actions:
        return Actions(*forward(np, self._weights, *observation)[:3])
