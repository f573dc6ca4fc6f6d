"""Opening a model from Python, for `duetto.pipeline` and `duetto.colocate`."""

from duetto.platform.chains.signatures import Signature, TensorSpec
from duetto.policies.inference.backends import BackendError
from duetto.policies.inference.cut_points import UncutWarning
from duetto.policies.inference.models import Model, open_model

__all__ = ["BackendError", "Model", "Signature", "TensorSpec", "UncutWarning", "open_model"]
