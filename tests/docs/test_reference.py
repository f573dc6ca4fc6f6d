"""Keeps docs/reference true: the generated pages are current, and the variables listed are the real ones."""

import re
from pathlib import Path

import pytest

from tests.docs import reference
from tests.support.commands import all_commands

ROOT = Path(__file__).resolve().parents[2]
INTERNAL_PREFIXES = (
    "DUETTO_LAUNCHER", "DUETTO_MARKER", "DUETTO_RAY_JOB", "DUETTO_RAY_JOIN", "DUETTO_SLURM_", "DUETTO_STAGE_SECRET",
    "DUETTO_TLS_CERTIFICATES",
)  # fmt: skip


@pytest.mark.parametrize("name", ["commands.md", "settings.md", "python.md"])
def test_a_generated_page_is_current(name):
    assert (reference.FOLDER / name).read_text(encoding="utf-8") == reference.page(name), "run: make reference"


def test_every_command_and_option_is_explained():
    silent = [words for words, command in all_commands().items() if not command.help]
    for words, command in all_commands().items():
        silent += [(*words, each.name) for each in command.params if not (each.help or each.hidden)]
    assert not silent


def test_every_setting_is_explained():
    rows = re.findall(r"^\| `(.+?)` \|.*\| (.*) \|$", reference.page("settings.md"), re.MULTILINE)
    assert len(rows) > 100 and [key for key, meaning in rows if not meaning] == []


def test_environment_variables():
    def names(text):
        return set(re.findall(r"\bDUETTO_[A-Z_]*[A-Z]\b", text))

    sources = (
        path for folder in ("duetto", "platform", "actors", "policies") for path in (ROOT / folder).rglob("*.py")
    )
    real = {name for path in sources for name in names(path.read_text())}
    listed = names((reference.FOLDER / "index.md").read_text()) - {"DUETTO_SHARED", "DUETTO_SLOW"}
    assert listed == {name for name in real if not name.startswith(INTERNAL_PREFIXES)}
