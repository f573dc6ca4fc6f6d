"""What a training run is to do, and the folder that holds it."""

from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct

from duetto.platform.errors import InputError
from duetto.platform.formats.documents import read_bytes, validate
from duetto.policies.training.settings import Settings

CONFIG = "config.yaml"
CHECKPOINT = "checkpoint.pt"
BEST = "policy.safetensors"
IMITATION = "imitation.safetensors"  # the best checkpoint before reinforcement learning
LAST = "last.safetensors"


class TrainingPlan(Struct, frozen=True):
    folder: Path
    config: dict[str, Any]  # resolved
    command: str
    label: str = ""  # what sets it apart in a sweep

    def settings(self) -> Settings:
        return validate(self.config, Settings, "the config")

    def save(self) -> None:
        document = {"command": self.command, "label": self.label, **self.config}
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / CONFIG).write_text(yaml.safe_dump(document, sort_keys=False), encoding="utf-8")
        except OSError as error:
            raise InputError(f"{self.folder}: {error.strerror}") from error

    @classmethod
    def load(cls, folder: Path) -> "TrainingPlan":
        try:
            config = yaml.safe_load(read_bytes(folder / CONFIG))
            return cls(folder, config, config.pop("command"), config.pop("label"))
        except (yaml.YAMLError, KeyError, AttributeError) as error:
            raise InputError(f"{folder / CONFIG}: not the config of a training run") from error
