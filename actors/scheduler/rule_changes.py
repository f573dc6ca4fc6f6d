"""The administrator's changes to the rules. They are kept apart from the configured rules, and take precedence."""

import logging
from collections.abc import Sequence
from typing import Any

from duetto.platform.core.core import Core
from duetto.platform.core.rules import Rules
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import as_plain_data, validate
from duetto.platform.store.store import Store, saving

log = logging.getLogger(__name__)

Tree = dict[str, Any]

_SETTING = "rule_changes"
_NAMED_ENTRIES = ("quotas", "maintenance", "gpu_models", "weights")  # In these, null removes an entry.
_DEEPEST = 6


class RuleChanges:
    def __init__(self, store: Store, core: Core) -> None:
        self._store = store
        self._core = core
        self._configured = core.rules
        self.changes: Tree = {}
        self.problem = ""  # why the stored changes are not in force

    def restore(self) -> Rules:
        """The rules to start with. A change of the configuration may have made the stored changes invalid."""
        self.changes = self._store.setting(_SETTING, {})
        try:
            return self._rules_with(self.changes)
        except InputError as error:
            self.problem = f"the changes made with `duetto rules` are not in force ({error}); set or reset them"
            log.error("the changes to the rules cannot be used", extra={"reason": str(error)})
            return self._configured

    def change(self, changes: Tree, reset: Sequence[str], now: float) -> Rules:
        """Check and store the changes, after dropping the earlier ones under the keys in `reset`."""
        merged = self.changes
        for key in reset:
            merged = _without(merged, key, key)
        merged = _merged(merged, changes)
        rules = self._rules_with(merged)
        self._core.check_rules(rules)
        for name in changes.get("maintenance") or ():
            if name in rules.maintenance and rules.maintenance[name].ends <= now:
                raise InputError(f"the maintenance window {name!r} would be over already")
        if "maintenance" in merged:
            current = {name for name, window in rules.maintenance.items() if window.ends > now}
            needed = current | self._configured.maintenance.keys()
            merged["maintenance"] = {name: one for name, one in (merged["maintenance"] or {}).items() if name in needed}
            if not merged["maintenance"]:
                del merged["maintenance"]
        self._store.commit([saving(_SETTING, merged)])
        self.changes, self.problem = merged, ""
        return self._rules_with(merged)

    def _rules_with(self, changes: Tree) -> Rules:
        if not changes:
            return self._configured
        return validate(_without_removed(_merged(as_plain_data(self._configured), changes)), Rules, "the rules")


def _merged(base: Tree, changes: Tree, depth: int = 0) -> Tree:
    if depth > _DEEPEST:
        raise InputError("the changes are nested more deeply than any rule")
    merged = dict(base)
    for key, value in changes.items():
        below = base.get(key)
        is_tree = isinstance(value, dict)
        merged[key] = _merged(below if isinstance(below, dict) else {}, value, depth + 1) if is_tree else value
    return merged


def _without_removed(tree: Tree, has_named_entries: bool = False) -> Tree:
    return {
        key: _without_removed(value, key in _NAMED_ENTRIES and not has_named_entries)
        if isinstance(value, dict)
        else value
        for key, value in tree.items()
        if value is not None or not has_named_entries
    }


def _without(tree: Tree, key: str, whole_key: str) -> Tree:
    """The tree without what is under the dotted key. A name in the tree may hold dots too."""
    if key in tree:
        return {name: value for name, value in tree.items() if name != key}
    for name, value in tree.items():
        if isinstance(value, dict) and key.startswith(f"{name}."):
            rest = _without(value, key.removeprefix(f"{name}."), whole_key)
            return {**tree, name: rest} if rest else _without(tree, name, whole_key)
    raise InputError(f"{whole_key!r:.100} has not been changed; `duetto rules show` marks what has")
