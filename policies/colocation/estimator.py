"""The learnt correction to the analytic cost model.

A VQ-VAE turns each layer's 22 numbers into one of 64 codes of 16 numbers. A token stands for one network's blocks on
one unit. Tokens pass through shared residual and attention layers, and each gives a factor for its own load. The layers
are written once, so that numpy can run what torch has trained.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from duetto.platform.chains.colocation_cost import AnalyticModel, Mappings
from duetto.platform.chains.kernels import Kernel
from duetto.platform.chains.layers import DESCRIPTOR_SIZE, descriptors, memory_share
from duetto.platform.chains.rates import MAX_LOAD, Floats, best_rates
from duetto.platform.errors import InputError
from duetto.policies.files import PolicyFile, read_policy_file

KIND = "colocation-estimator"
SHIPPED_ESTIMATOR = Path(__file__).with_name("estimator.safetensors")

CODES, CODE_SIZE, WIDTH = 64, 16, 16
USAGE, PRESENT, MEMORY_SHARE, FIRST_CODE = 0, 1, 10, 11  # These are columns of a token.
TOKEN_SIZE = FIRST_CODE + CODE_SIZE
LAYERS = {
    "encoder.0": (DESCRIPTOR_SIZE, 48),
    "encoder.1": (48, CODE_SIZE),
    "decoder.0": (CODE_SIZE, 48),
    "decoder.1": (48, DESCRIPTOR_SIZE),
    "token": (TOKEN_SIZE, WIDTH),
    "residual.0": (WIDTH, WIDTH),
    "query": (WIDTH, WIDTH),
    "value": (WIDTH, WIDTH),
    "residual.1": (WIDTH, WIDTH),
    "head": (WIDTH, 1),
}
SHAPES: dict[str, tuple[int, ...]] = {
    "codebook": (CODES, CODE_SIZE),
    **{f"{name}.weight": shape for name, shape in LAYERS.items()},
    **{f"{name}.bias": shape[1:] for name, shape in LAYERS.items()},
}

TokenArray = NDArray[np.float32]


def dense(weights: Mapping[str, Any], name: str, values: Any) -> Any:
    flat = values.reshape(-1, values.shape[-1]) @ weights[f"{name}.weight"] + weights[f"{name}.bias"]
    return flat.reshape(*values.shape[:-1], -1)


def perceptron(weights: Mapping[str, Any], name: str, values: Any) -> Any:
    return dense(weights, f"{name}.1", dense(weights, f"{name}.0", values).clip(min=0))


def nearest_codes(weights: Mapping[str, Any], encoded: Any) -> Any:
    return weights["codebook"][((encoded[:, None] - weights["codebook"]) ** 2).sum(-1).argmin(-1)]


def log_factors(weights: Mapping[str, Any], tokens: Any, library: Any = np) -> Any:
    """Return the logarithm of each token's real load over its analytic one. `library` is numpy or torch."""
    state = dense(weights, "token", tokens).clip(min=0)
    state = state + dense(weights, "residual.0", state).clip(min=0)
    affinity = library.exp((dense(weights, "query", state) @ state.mT / WIDTH).clip(min=-8, max=8))
    # A token gets attention in proportion to how busy it keeps its unit.
    attention = affinity * (tokens[:, None, :, USAGE] + 0.01 * tokens[:, None, :, PRESENT])
    state = state + attention @ dense(weights, "value", state) / (attention.sum(-1)[..., None] + 1)
    state = state + dense(weights, "residual.1", state).clip(min=0)
    return library.tanh(dense(weights, "head", state)[..., 0])


class Estimator:
    """The file holds the trained weights and says what they were trained on."""

    def __init__(self, file: PolicyFile) -> None:
        self.file = file

    @classmethod
    def read(cls, path: str | Path = SHIPPED_ESTIMATOR) -> "Estimator":
        file = read_policy_file(path, KIND)
        if {name: array.shape for name, array in file.weights.items()} != SHAPES:
            raise InputError(f"{path}: its layers are not those of this version's estimator")
        return cls(file)

    def embed(self, block: Kernel) -> TokenArray:
        """Return the mean of the block's layer codes, weighted by each layer's estimated cost."""
        weights = self.file.weights
        codes = nearest_codes(weights, perceptron(weights, "encoder", descriptors(block.layers)))
        costs = [layer.estimated_cost for layer in block.layers]
        return np.asarray(np.average(codes, axis=0, weights=costs), np.float32)


class CorrectedModel:
    """This applies the estimator to one mix's analytic model. Every block must have its layers described."""

    def __init__(self, model: AnalyticModel, estimator: Estimator) -> None:
        self._model, self._weights = model, estimator.file.weights
        codes = np.zeros((len(model.blocks), len(model.networks), 1 + CODE_SIZE), np.float32)
        described = [(2 * memory_share(block.layers), *estimator.embed(block)) for block in model.blocks]
        codes[np.arange(len(model.blocks)), model.owner] = described
        self._codes = codes.reshape(len(codes), -1)
        most_cores = max(unit.cores for unit in model.units)
        described_units = [(unit.kind == "cpu", unit.cores / most_cores, unit.contention) for unit in model.units]
        self._units = np.array([(is_cpu, is_cpu * cores, contention) for is_cpu, cores, contention in described_units])

    def loads(self, mappings: Mappings) -> Floats:
        analytic, tokens = self.tokens(mappings)
        factors = np.exp(log_factors(self._weights, tokens)).reshape(analytic.shape)
        # Where the analytic model breaks a floor, the tokens show the other units as idle, so factors are too low.
        broken = (analytic @ self._model.targets.floors).max(axis=1) > MAX_LOAD
        factors[broken] = np.maximum(factors[broken], 1)
        return np.asarray(analytic * factors)

    def tokens(self, mappings: Mappings) -> tuple[Floats, TokenArray]:
        """Return the analytic loads, and a token for each of them."""
        model = self._model
        compute = model.compute_seconds(mappings)
        transfer = model.sum_by_unit(mappings, model.transfer_seconds(mappings))
        seconds = model.sum_by_unit(mappings, compute) + transfer
        loads = model.with_contention(seconds)
        usage = loads * best_rates(loads, model.targets).rates[:, None]
        busy = usage.sum(axis=2, keepdims=True)
        inverse = 1 / (seconds + 1e-9)
        tokens = np.empty((*loads.shape, TOKEN_SIZE), np.float32)
        tokens[..., USAGE], tokens[..., PRESENT], tokens[..., 2] = usage, seconds > 0, busy
        tokens[..., 3] = (busy.sum(axis=1, keepdims=True) - busy) / max(len(model.units) - 1, 1)
        tokens[..., 4] = transfer * inverse
        changes = model.sum_by_unit(mappings, model.unit_changes(mappings))
        tokens[..., 5] = np.minimum(np.log1p(changes * inverse / 100), 2)
        tokens[..., 6] = np.minimum(np.log1p(seconds * 10), 2)
        tokens[..., 7:10] = self._units[:, None]
        placed = (mappings[:, None] == np.arange(len(model.units))[:, None]) * compute.astype(np.float32)[:, None]
        codes = placed.reshape(-1, len(model.blocks)) @ self._codes
        tokens[..., MEMORY_SHARE:] = codes.reshape(*loads.shape, -1) * inverse.astype(np.float32)[..., None]
        return loads, tokens.reshape(len(mappings), -1, TOKEN_SIZE)
