"""The policy in force: the configured one, or the latest one that was switched to. Switches outlive a restart."""

import asyncio
import hashlib
import json
import logging
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from duetto.actors.scheduler.policy_watchdog import BUILD_SECONDS, BUILDING, PolicyCalls
from duetto.platform.api.errors import ExhaustedError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.core.policy import Policy, Proposal, View
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.formats.documents import read_bytes
from duetto.platform.home import write_private
from duetto.platform.store.store import Store, saving
from duetto.platform.store.writer import storable
from duetto.policies.guard import Guarded
from duetto.policies.heuristics.planner import Planner
from duetto.policies.loading import build_policy

log = logging.getLogger(__name__)

_MOST_SWITCHES = 20
_TRIAL_BUILD = """
import json, sys
sys.path[:], config = json.load(sys.stdin)
from duetto.policies.loading import build_policy
try:
    build_policy(config)
except Exception:
    pass  # the service builds it again, and reports this
"""


class PolicyChoice(NamedTuple):
    name: str
    config: dict[str, Any]


class _Substitute(Planner):
    """Takes the place of a policy that has been disabled."""

    def propose(self, view: View) -> Iterable[Proposal]:
        self.fallbacks += 1
        return super().propose(view)


class PolicySwitch:
    def __init__(
        self,
        store: Store,
        folder: Path,
        configured: PolicyChoice,
        deadline: float,
        config_dir: Path | None,
        call_file: str = "",
    ) -> None:
        self._store = store
        self._folder = folder
        self._deadline = deadline
        self._config_dir = config_dir
        self._calls = PolicyCalls(call_file)
        self._lock = asyncio.Lock()
        self._composing = asyncio.Lock()  # Hydra's state is global
        self._choices = [configured, *(PolicyChoice(*switch) for switch in store.setting("policy_switches", []))]
        self._memory: dict[str, Any] = store.setting("policy_memory", {})
        self.policy = _Substitute() if self._calls.fault else self._first_that_builds()
        self._recall()

    def info(self) -> pb.PolicyInfo:
        previous = self._choices[-2].name if self._choices[1:] else ""
        name, config = self._choices[-1]
        return pb.PolicyInfo(
            name=storable(name), previous=storable(previous), fallbacks=self.policy.fallbacks, config=json.dumps(config)
        )

    def warnings(self) -> list[str]:
        if not self._calls.fault:
            return []
        return [
            f"policy {storable(self._choices[-1].name)} is disabled, and planner decides, because {self._calls.fault}; "
            "use `duetto policy rollback` or `duetto policy set`"
        ]

    def save_memory(self) -> None:
        """What one policy learnt is kept while another, which does not learn it, is in force."""
        try:
            self._memory |= self.policy.memory()
            self._store.save("policy_memory", self._memory)
        except Exception:
            log.exception("what the policy has learnt could not be saved")

    async def switch(self, choice: str | None) -> Policy:
        """Switch to a name or a file or, with None, back to the policy before. If that fails, nothing changes."""
        chosen = None
        if choice is not None:  # outside the lock, so that a roll-back never waits for a policy that does not load
            async with self._composing:
                chosen = await asyncio.to_thread(self._compose, choice)
            await asyncio.to_thread(_check_that_it_loads, chosen)
        async with self._lock:
            if chosen is not None:
                chosen = await asyncio.to_thread(self._with_own_copy, chosen)
                choices = [self._choices[0], *[*self._choices[1:], chosen][-_MOST_SWITCHES:]]
            elif not (choices := self._choices[:-1]):
                raise InputError(f"there is nothing to roll back: the service started with {self._choices[0].name}")
            try:
                policy = await asyncio.to_thread(self._build, choices[-1])
                self.save_memory()
                self._store.commit([saving("policy_switches", choices[1:])])
                self._choices, self.policy, self._calls.fault = choices, policy, ""
            finally:
                self._remove_unused_files()
            self._recall()
            return policy

    def _compose(self, choice: str) -> PolicyChoice:
        from duetto.config import compose

        return PolicyChoice(choice, compose("serve", policy=choice, config_dir=self._config_dir)["policy"])

    def _with_own_copy(self, choice: PolicyChoice) -> PolicyChoice:
        config = dict(choice.config)
        if config.get("file"):
            self._build(choice)  # so that an error names the user's file, not our copy
            content = read_bytes(Path(config["file"]))
            copy = self._folder / f"{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
            try:
                self._folder.mkdir(mode=0o700, exist_ok=True)
                write_private(copy, content)  # the original may be overwritten before a restart or a roll-back
            except OSError as error:
                raise ExhaustedError(f"cannot keep a copy of the policy in {self._folder}: {error.strerror}") from error
            config["file"] = str(copy)
        return PolicyChoice(choice.name, config)

    def _build(self, choice: PolicyChoice) -> Policy:
        try:
            return Guarded(build_policy(choice.config), self._deadline, self._calls)
        except SystemExit as error:
            raise InputError(f"policy {choice.name} exits while it is loaded") from error

    def _first_that_builds(self) -> Policy:
        while True:
            self._calls.enter(BUILDING)
            try:
                return self._build(self._choices[-1])
            except DuettoError as error:
                if len(self._choices) == 1:
                    raise
                log.warning("rolled back a policy", extra={"policy": self._choices.pop().name, "reason": str(error)})
            finally:
                self._calls.leave()

    def _recall(self) -> None:
        try:
            self.policy.recall(self._memory)
        except Exception:
            log.exception("the policy could not restore what it had learnt, and starts afresh")

    def _remove_unused_files(self) -> None:
        used = {choice.config.get("file") for choice in self._choices}
        for path in self._folder.glob("*.safetensors"):
            if str(path) not in used:
                path.unlink()


def _check_that_it_loads(choice: PolicyChoice) -> None:
    """A user's own code is first loaded in another process, where it can hang or crash without harm."""
    if str(choice.config.get("_target_", "duetto.")).startswith("duetto."):
        return
    request = json.dumps([sys.path, choice.config]).encode()
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    try:
        subprocess.run([sys.executable, "-c", _TRIAL_BUILD], input=request, timeout=BUILD_SECONDS, check=True, **quiet)
    except subprocess.TimeoutExpired as error:
        raise InputError(f"policy {choice.name} did not load within {BUILD_SECONDS:g} s") from error
    except subprocess.CalledProcessError as error:
        raise InputError(f"policy {choice.name} exits while it is loaded, with status {error.returncode}") from error
