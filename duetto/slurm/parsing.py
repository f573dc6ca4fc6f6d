"""Reads options by the rules of C's `getopt_long`, as every Slurm command does.

Python's own `getopt` has no optional values before 3.14, and `argparse` would take the options of a job's command.
"""

import re
import sys
import textwrap
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from duetto.slurm import VERSION
from duetto.slurm.messages import CommandError

Options = dict[str, str]
"""Values by long name. An option that takes no value has an empty one."""

_DECLARATION = re.compile(r"(?:(\w):)?([\w|-]+)(=\??)?")


class _DeclaredOption(NamedTuple):
    name: str
    letter: str | None
    value: str | None  # "=" if it needs a value, and "=?" if it may have one


class Parser:
    """Options are declared as in `J:job-name=`, `H:hold`, `nice=?` or `D:chdir|workdir=`.

    `used` are acted on, `harmless` cannot change the result, and `refused` maps declarations to the reason.
    The values of an option in `lists` add up when it is repeated.
    """

    def __init__(
        self,
        usage: str,
        used: str,
        harmless: str = "",
        refused: Mapping[str, str] = {},
        *,
        lists: Sequence[str] = (),
        status: int = 1,
    ) -> None:
        self._usage, self._lists, self._status = usage, lists, status
        self._by_name: dict[str, _DeclaredOption] = {}
        self._declare("help usage V:version")
        self.used = self._declare(used)
        self.harmless = self._declare(harmless)
        self.refused = {option.name: why for text, why in refused.items() for option in self._declare(text)}
        self._by_letter = {option.letter: option for option in self._by_name.values() if option.letter}

    def parse(self, words: Sequence[str], *, mixed: bool = False) -> tuple[Options, list[str]]:
        """The options and the other words. Unless they are `mixed`, the options end at the first other word."""
        options: Options = {}
        rest, others = deque(words), []
        while rest and (word := rest.popleft()) != "--":
            if word.startswith("--"):
                given, has_value, value = word[2:].partition("=")
                self._store(options, self._find(given), value if has_value else None, rest)
            elif word.startswith("-") and word != "-":
                self._store_letters(options, word[1:], rest)
            else:
                others.append(word)
                if not mixed:
                    break
        if shown := options.keys() & {"help", "usage", "version"}:
            print(f"{VERSION}" if "version" in shown else self._help(), flush=True)
            sys.exit(0)
        return options, [*others, *rest]

    def parse_only_options(self, words: Sequence[str]) -> Options:
        options, others = self.parse(words, mixed=True)
        if others:
            raise CommandError(f"Unrecognized option: {others[0]!r:.100}", self._status)
        return self.checked(options)

    def checked(self, options: Options) -> Options:
        for name in options:
            if name in self.refused:
                raise CommandError(f"--{name} is not supported: {self.refused[name]}")
        return options

    def takes_value(self, name: str) -> str | None:
        return self._by_name[name].value

    def knows(self, name: str) -> bool:
        return name in self._by_name

    def _declare(self, declarations: str) -> list[_DeclaredOption]:
        options = []
        for letter, names, value in (match.groups() for match in _DECLARATION.finditer(declarations)):
            options.append(_DeclaredOption(names.split("|")[0], letter, value))
            self._by_name.update(dict.fromkeys(names.split("|"), options[-1]))
        return options

    def _find(self, given: str) -> _DeclaredOption:
        if given in self._by_name:
            return self._by_name[given]
        matches = {option for name, option in self._by_name.items() if name.startswith(given)}
        if len(matches) == 1:
            return matches.pop()
        if not matches:
            raise CommandError(f"unrecognized option '--{given:.100}'", self._status)
        choices = " ".join(sorted(f"'--{option.name}'" for option in matches))
        raise CommandError(f"option '--{given}' is ambiguous; possibilities: {choices}", self._status)

    def _store_letters(self, options: Options, letters: str, rest: deque[str]) -> None:
        for position, letter in enumerate(letters):
            if not (option := self._by_letter.get(letter)):
                raise CommandError(f"invalid option -- '{letter}'", self._status)
            if option.value:
                return self._store(options, option, letters[position + 1 :] or None, rest)
            self._store(options, option, None, rest)
        return None

    def _store(self, options: Options, option: _DeclaredOption, value: str | None, rest: deque[str]) -> None:
        if value is not None and not option.value:
            raise CommandError(f"option '--{option.name}' doesn't allow an argument", self._status)
        if value is None and option.value == "=":
            if not rest:
                raise CommandError(f"option '--{option.name}' requires an argument", self._status)
            value = rest.popleft()
        earlier = options.pop(option.name, None)  # The order of the dict says which option came last.
        options[option.name] = f"{earlier},{value}" if earlier and option.name in self._lists else value or ""

    def _help(self) -> str:
        groups = {
            "Options": [f"-{o.letter}/--{o.name}" if o.letter else f"--{o.name}" for o in self.used],
            "Accepted, since they cannot change the result": [f"--{option.name}" for option in self.harmless],
            "Refused": [f"--{name}" for name in self.refused],
        }
        paragraphs = [
            textwrap.fill(f"{title}: {' '.join(names)}", 100, subsequent_indent="  ", break_on_hyphens=False)
            for title, names in groups.items()
            if names
        ]
        introduction = (
            f"Usage: {sys.argv[0]} {self._usage}\nThis is Duetto's version. The options mean what they do in Slurm."
        )
        return "\n\n".join([introduction, *paragraphs])


def listed(options: Options, name: str) -> list[str]:
    """The items of an option whose value is a list with commas."""
    return [item.strip() for item in options.get(name, "").split(",") if item.strip()]
