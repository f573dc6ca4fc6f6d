"""The policy in force: the configured one, or the latest of the switches made since, which outlive a restart."""

import asyncio
import hashlib
import logging
from pathlib import Path
from typing import Any, NamedTuple

from duetto.platform.api.errors import ExhaustedError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.core.policy import Policy
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.formats.documents import read_bytes
from duetto.platform.home import write_private
from duetto.platform.store.store import Store, saving
from duetto.platform.store.writer import storable
from duetto.policies.guard import Guarded
from duetto.policies.loading import build_policy

log = logging.getLogger(__name__)

_MOST_SWITCHES = 20


class Choice(NamedTuple):
    name: str
    config: dict[str, Any]


class PolicySwitch:
    def __init__(
        self, store: Store, folder: Path, configured: Choice, deadline: float, config_dir: Path | None
    ) -> None:
        self._store = store
        self._folder = folder
        self._deadline = deadline
        self._config_dir = config_dir
        self._lock = asyncio.Lock()
        self._choices = [configured, *(Choice(*switch) for switch in store.setting("policy_switches", []))]
        self._memory: dict[str, Any] = store.setting("policy_memory", {})
        self.policy = self._first_that_builds()
        self._recall()

    def info(self) -> pb.PolicyInfo:
        previous = self._choices[-2].name if self._choices[1:] else ""
        name = self._choices[-1].name
        return pb.PolicyInfo(name=storable(name), previous=storable(previous), fallbacks=self.policy.fallbacks)

    def save_memory(self) -> None:
        """What one policy learnt is kept while another, which does not learn it, is in force."""
        try:
            self._memory |= self.policy.memory()
            self._store.save("policy_memory", self._memory)
        except Exception:
            log.exception("what the policy has learnt could not be saved")

    async def switch(self, choice: str | None) -> Policy:
        """To a name or a file or, with None, back to the policy before. If that fails, nothing changes."""
        async with self._lock:
            if choice is not None:
                chosen = await asyncio.to_thread(self._resolve, choice)
                choices = [self._choices[0], *[*self._choices[1:], chosen][-_MOST_SWITCHES:]]
            elif not (choices := self._choices[:-1]):
                raise InputError(f"there is nothing to roll back: the service started with {self._choices[0].name}")
            try:
                policy = await asyncio.to_thread(self._build, choices[-1])
                self.save_memory()
                self._store.commit([saving("policy_switches", choices[1:])])
                self._choices, self.policy = choices, policy
            finally:
                self._remove_unused_files()
            self._recall()
            return policy

    def _resolve(self, choice: str) -> Choice:
        from duetto.config import compose

        config = compose("serve", policy=choice, config_dir=self._config_dir)["policy"]
        if config.get("file"):
            self._build(Choice(choice, config))  # so that an error names the user's file, not our copy
            content = read_bytes(Path(config["file"]))
            copy = self._folder / f"{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
            try:
                self._folder.mkdir(mode=0o700, exist_ok=True)
                write_private(copy, content)  # the original may be overwritten before a restart or a roll-back
            except OSError as error:
                raise ExhaustedError(f"cannot keep a copy of the policy in {self._folder}: {error.strerror}") from error
            config["file"] = str(copy)
        return Choice(choice, config)

    def _build(self, choice: Choice) -> Policy:
        return Guarded(build_policy(choice.config), deadline=self._deadline)

    def _first_that_builds(self) -> Policy:
        while self._choices[1:]:
            try:
                return self._build(self._choices[-1])
            except DuettoError as error:
                log.warning("rolled back a policy", extra={"policy": self._choices.pop().name, "reason": str(error)})
        return self._build(self._choices[0])

    def _recall(self) -> None:
        try:
            self.policy.recall(self._memory)
        except Exception:
            log.exception("the policy could not take back what it had learnt, and starts afresh")

    def _remove_unused_files(self) -> None:
        used = {choice.config.get("file") for choice in self._choices}
        for path in self._folder.glob("*.safetensors"):
            if str(path) not in used:
                path.unlink()
