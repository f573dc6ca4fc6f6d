"""Training the estimator: the VQ-VAE on layers, and then the correction on measured or simulated loads."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from duetto.platform.chains.layers import Layer, descriptors
from duetto.policies.colocation import estimator as layers
from duetto.policies.colocation.estimator import CorrectedModel, Estimator
from duetto.policies.colocation.measurements import MeasuredLoads
from duetto.policies.files import Description, PolicyFile

_BATCH = 128
_COMMITMENT = 0.25
_CODE_NOISE = 0.3  # Without this noise, training would memorise its few networks by their codes.


def initial_estimator(described: Sequence[Layer], steps: int = 600, seed: int = 0) -> Estimator:
    """Return an estimator whose VQ-VAE has learnt these layers, and which corrects nothing yet."""
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: torch.randn(shape, generator=generator) * (shape[0] ** -0.5 if name.endswith(".weight") else 0)
        for name, shape in layers.SHAPES.items()
    }
    weights["head.weight"].zero_()
    numbers = torch.from_numpy(np.unique(descriptors(described), axis=0))

    def plain_loss() -> Tensor:
        rebuilt: Tensor = layers.perceptron(weights, "decoder", layers.perceptron(weights, "encoder", numbers))
        return (rebuilt - numbers).square().mean()

    def quantised_loss() -> Tensor:
        encoded = layers.perceptron(weights, "encoder", numbers)
        codes = layers.nearest_codes(weights, encoded)
        rebuilt: Tensor = layers.perceptron(weights, "decoder", encoded + (codes - encoded).detach())
        drift: Tensor = (codes - encoded.detach()).square() + _COMMITMENT * (codes.detach() - encoded).square()
        return (rebuilt - numbers).square().mean() + drift.mean()

    # Codes start as trained encodings of real layers, because most codes that start at random are never used.
    _minimise(weights, plain_loss, steps // 2, 1e-2)
    chosen = torch.randperm(max(len(numbers), layers.CODES), generator=generator)[: layers.CODES] % len(numbers)
    weights["codebook"] = layers.perceptron(weights, "encoder", numbers[chosen]).detach()
    _minimise(weights, quantised_loss, steps // 2, 3e-3)
    return _estimator(weights, Description(layers.KIND))


def fit_correction(
    start: Estimator, observations: Iterable[MeasuredLoads], description: Description, steps: int, seed: int = 0
) -> Estimator:
    """Fit the correction of `start` to the observations. Busy units are given more weight."""
    examples = [_examples(start, observed) for observed in observations]
    width = max(tokens.shape[1] for tokens, _, _ in examples)
    tokens, targets, importance = (
        torch.from_numpy(np.concatenate([_padded(array, width) for array in arrays]))
        for arrays in zip(*examples, strict=True)
    )
    weights = {name: torch.tensor(array) for name, array in start.file.weights.items()}
    generator = torch.Generator().manual_seed(seed)
    spread = weights["codebook"].std(dim=0)

    def loss() -> Tensor:
        batch = torch.randint(len(tokens), (min(_BATCH, 4 * len(tokens)),), generator=generator)
        shown = tokens[batch]
        shown[..., layers.FIRST_CODE :] += (
            _CODE_NOISE * spread * torch.randn(len(batch), 1, len(spread), generator=generator)
        )
        predicted = layers.log_factors(weights, shown, torch)
        errors = torch.nn.functional.smooth_l1_loss(predicted, targets[batch], reduction="none", beta=0.02)
        return (errors * importance[batch]).sum() / importance[batch].sum()

    _minimise(weights, loss, steps, 5e-3)
    return _estimator(weights, description)


def fit_and_validate(
    start: Estimator, observed: Sequence[MeasuredLoads], steps: int, data: str
) -> tuple[Estimator, dict[str, float]]:
    """Fit to all the measurements. Also return the errors on every third of them, after a separate fit to the rest."""
    description = Description(layers.KIND, training_data=data, parent=start.file.description)
    held_out, rest = observed[::3], [each for number, each in enumerate(observed) if number % 3]
    estimators = {"analytic": None, "before": start, "after": fit_correction(start, rest, description, steps)}
    errors = {name: load_error(estimator, held_out) for name, estimator in estimators.items()}
    return fit_correction(start, observed, description, steps), errors


def load_error(estimator: Estimator | None, observations: Iterable[MeasuredLoads]) -> float:
    """Return the mean relative error of the predicted loads. With no estimator, the analytic model predicts them."""
    errors = []
    for observed in observations:
        model, mappings, loads = observed.model, observed.mappings, observed.loads
        predicted = (CorrectedModel(model, estimator) if estimator else model).loads(mappings)
        errors.append(np.abs(predicted[loads > 0] / loads[loads > 0] - 1))
    return float(np.concatenate(errors).mean())


def _examples(estimator: Estimator, observed: MeasuredLoads) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    analytic, tokens = CorrectedModel(observed.model, estimator).tokens(observed.mappings)
    seen = (observed.loads > 0) & (analytic > 0)
    targets = np.log(np.divide(observed.loads, analytic, out=np.ones_like(analytic), where=seen))
    shape = tokens.shape[:2]
    return tokens, targets.reshape(shape), seen.reshape(shape) * (tokens[..., layers.USAGE] + 0.1)


def _padded(array: np.ndarray, width: int) -> np.ndarray:
    padding = [(0, 0), (0, width - array.shape[1]), (0, 0)]
    return np.pad(array.astype(np.float32), padding[: array.ndim])


def _minimise(weights: dict[str, Tensor], loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    optimiser = torch.optim.Adam([weight.requires_grad_() for weight in weights.values()], rate, foreach=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
        schedule.step()


def _estimator(weights: dict[str, Tensor], description: Description) -> Estimator:
    return Estimator(PolicyFile(description, {name: weight.detach().numpy() for name, weight in weights.items()}))
