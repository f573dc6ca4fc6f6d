"""Which files of a directory git would ignore."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pathspec import PathSpec, Pattern

_TRAILING_SPACES = re.compile(r"((?:\\.|[^\\])*?) *", re.DOTALL)
# pathspec's patterns also match whatever lies below a match. This ends both pattern and path, so that they do not.
_END = "\x01"


class IgnoreRule(NamedTuple):
    folder: str  # that its file is in, with a slash at the end
    pattern: "PathSpec[Pattern]"
    ignores: bool  # It is false for a negation.
    folders_only: bool


def entries_to_keep(directory: Path) -> Iterator[os.DirEntry[str]]:
    """The files, links and folders that no .gitignore names, in a fixed order. Links are not followed."""
    stack = [(str(directory), _rules_from_above(directory))]
    while stack:
        folder, rules = stack.pop()
        rules = [*rules, *_read_rules(Path(folder, ".gitignore"), Path(folder))]
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            if entry.name != ".git" and not _is_ignored(entry.path, is_folder, rules):
                yield entry
                if is_folder:
                    stack.append((entry.path, rules))


def _rules_from_above(directory: Path) -> list[IgnoreRule]:
    """The rules of the repository that holds the directory, unless that repository ignores the directory itself."""
    folders = [directory, *directory.parents]
    top = next((folder for folder in folders if os.access(folder / ".git", os.F_OK)), directory)
    rules = _read_rules(top / ".git/info/exclude", top)
    for folder in reversed(folders[: folders.index(top)]):
        rules += _read_rules(folder.parent / ".gitignore", folder.parent)
        if _is_ignored(str(folder), True, rules):
            return []
    return rules


def _is_ignored(path: str, is_folder: bool, rules: Sequence[IgnoreRule]) -> bool:
    """The last rule that matches decides, and a deeper file's rules come later."""
    for rule in reversed(rules):
        if (is_folder or not rule.folders_only) and rule.pattern.match_file(path.removeprefix(rule.folder) + _END):
            return rule.ignores
    return False


def _read_rules(file: Path, folder: Path) -> list[IgnoreRule]:
    if not file.is_file():
        return []
    rules = []
    for line in file.read_text("utf-8-sig", errors="surrogateescape").split("\n"):
        match = _TRAILING_SPACES.fullmatch(line)
        text = match[1].removeprefix("!") if match and not line.startswith("#") else ""
        if pattern := text.removesuffix("/"):
            pattern += "/*" * (pattern.rpartition("/")[2] == "**")
            pattern = "\\" * pattern.startswith(("!", "#", " ")) + pattern
            with suppress(ValueError, re.error):  # git too passes over a pattern that is not valid.
                spec = PathSpec.from_lines("gitignore", [pattern + _END])
                rules.append(
                    IgnoreRule(str(folder).rstrip("/") + "/", spec, not line.startswith("!"), text.endswith("/"))
                )
    return rules
