"""The shapes of the agents' weights, and their random start."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from duetto.platform.topology import Document
from duetto.policies.dual.coefficients import COEFFICIENTS
from duetto.policies.dual.inputs import GROUP_INPUTS, JOB_INPUTS, OPTION_INPUTS
from duetto.policies.training.task import Weights

CRITIC_SPANS, CRITIC_INPUTS, _CRITIC_WIDTH = 9, 18, 24
Shapes = dict[str, tuple[int, ...]]

HIDDEN_SCALE = 0.1
"""A score is linear in the inputs, plus this much of a hidden layer's output, so that the linear part settles first."""


class NetworkSize(Document, frozen=True):
    width: Annotated[int, Meta(ge=2, le=1024)] = 8
    summaries: Annotated[int, Meta(ge=1, le=64)] = 2  # of the jobs; there is one more of the sites
    attention: bool = True

    def ordering_shapes(self) -> Shapes:
        width = self.width
        shapes: Shapes = {
            "job_in": (len(JOB_INPUTS), width),
            "job_in_bias": (width,),
            "mixing": (width, width),
            "mixing_bias": (width,),
            "ordering_out": (width,),
            "ordering_skip": (len(JOB_INPUTS),),
        }
        if self.attention:
            shapes |= {"group_in": (len(GROUP_INPUTS), width), "group_in_bias": (width,)}
            shapes |= {"queries": (self.summaries + 1, width), "keys": (width, width), "values": (width, width)}
        return shapes

    def placement_shapes(self) -> Shapes:
        return {
            "option_in": (len(OPTION_INPUTS), self.width),
            "option_in_bias": (self.width,),
            "placement_out": (self.width,),
            "placement_skip": (len(OPTION_INPUTS),),
        }

    def shapes(self) -> Shapes:
        critic: Shapes = {"critic_in": (CRITIC_INPUTS, _CRITIC_WIDTH), "critic_in_bias": (_CRITIC_WIDTH,)}
        critic |= {"critic_out": (_CRITIC_WIDTH, CRITIC_SPANS), "critic_out_bias": (CRITIC_SPANS,)}
        return self.ordering_shapes() | self.placement_shapes() | {"coefficients": (len(COEFFICIENTS),)} | critic


def upgraded(weights: Weights) -> Weights:
    """A policy file without coefficients gets their starting values, and ignores the input that came with them."""
    if "coefficients" in weights or not {"job_in", "ordering_skip"} <= weights.keys():
        return weights
    longer = {name: np.insert(weights[name], len(weights[name]), 0, axis=0) for name in ("job_in", "ordering_skip")}
    return weights | longer | {"coefficients": np.zeros(len(COEFFICIENTS), np.float32)}


def random_weights(shapes: Shapes, seed: int) -> Weights:
    """Nothing in them prefers a short job to a long one, or a fast device to a slow one."""
    rng = np.random.default_rng(seed)
    deviations = {name: 0.05 if len(shape) == 1 else 1 / np.sqrt(shape[0]) for name, shape in shapes.items()}
    return {name: rng.normal(0, deviations[name], shape).astype(np.float32) for name, shape in shapes.items()}
