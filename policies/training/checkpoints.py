"""The state that an interrupted run resumes from. Unlike a policy file, it includes the optimiser."""

import pickle
from pathlib import Path

import msgspec
import torch

from duetto.platform.errors import InputError
from duetto.policies.training.learner import Learner
from duetto.policies.training.progress import TrainingProgress

FORMAT_VERSION = 1


def save_checkpoint(path: Path, learner: Learner, progress: TrainingProgress) -> None:
    state = {
        "format_version": FORMAT_VERSION,
        "network": learner.network.state_dict(),
        "optimizer": learner.optimizer.state_dict(),
        "average": (learner.average, learner.averaged_steps),
        "progress": msgspec.to_builtins(progress),
    }
    draft = path.with_name(f".{path.name}.part")
    with draft.open("wb") as file:
        torch.save(state, file)
    draft.replace(path)


def restore_checkpoint(path: Path, learner: Learner) -> TrainingProgress:
    try:
        state = torch.load(path, learner.device, weights_only=True)  # admits tensors and plain data, never code
        if (version := state["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{path}: checkpoint format {version} is newer than this Duetto's {FORMAT_VERSION}")
        learner.network.load_state_dict(state["network"])
        learner.optimizer.load_state_dict(state["optimizer"])
        learner.average, learner.averaged_steps = state["average"]
        return msgspec.convert(state["progress"], TrainingProgress)
    except (OSError, EOFError, RuntimeError, LookupError, pickle.UnpicklingError, msgspec.ValidationError) as error:
        raise InputError(f"{path}: damaged, or a checkpoint of another network than the config's") from error
