"""The network being trained, with its optimiser."""

import torch
from torch import Tensor, nn

from duetto.platform.errors import DuettoError, InputError
from duetto.policies.training.task import Weights


class Learner:
    def __init__(
        self, network: nn.Module, device: torch.device, max_gradient_norm: float, averaging: float = 0.0
    ) -> None:
        """`averaging` is about the share of the latest steps whose weights are averaged into the policy."""
        self._averaging = averaging
        self.network = network.to(device)
        self.device = device
        self._max_gradient_norm = max_gradient_norm
        self._parameters = dict(self.network.named_parameters())
        self.reset_optimizer()

    def reset_optimizer(self) -> None:
        self.optimizer = torch.optim.Adam(self._parameters.values(), eps=1e-6, fused=True)
        self.average: dict[str, Tensor] = {}
        self.averaged_steps = 0

    def weights(self) -> Weights:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.network.state_dict().items()}

    def policy_weights(self) -> Weights:
        """What is validated and written out. Noisy gradients make each step wander, and the average does not."""
        return self.weights() | {name: tensor.cpu().numpy().copy() for name, tensor in self.average.items()}

    def descend(self, loss: Tensor, learning_rate: float) -> float:
        """One step down the loss. Returns the gradient's norm, before clipping."""
        self.optimizer.zero_grad()
        loss.backward()
        return self._step(learning_rate)

    def apply(self, gradients: Weights, learning_rate: float) -> float:
        """One step along gradients that were computed elsewhere."""
        self.optimizer.zero_grad()
        for name, gradient in gradients.items():
            self._parameters[name].grad = torch.tensor(gradient, device=self.device)
        return self._step(learning_rate)

    def _step(self, learning_rate: float) -> float:
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), self._max_gradient_norm, foreach=True)
        if not norm.isfinite():
            raise DuettoError("training diverged: a gradient is not finite. Lower the learning rate, or check the task")
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        if self._averaging:
            self.averaged_steps += 1
            rate = 1 / (1 + self._averaging * (self.averaged_steps - 1))
            for name, parameter in self._parameters.items():
                self.average[name] = self.average.get(name, parameter).lerp(parameter, rate).detach()
        return float(norm)


def load_weights(network: nn.Module, weights: Weights) -> None:
    network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})


def choose_device(name: str) -> torch.device:
    """`auto` is the first GPU if there is one. A device that is named must work."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:  # a build of torch without CUDA asserts
        raise InputError(f"trainer.device={name} cannot be used: {str(error).splitlines()[0]}") from error
