"""What is public changes only on purpose, and what a release offered stays."""

import inspect
import pkgutil
from pathlib import Path

from tests.docs.public_surface import SNAPSHOT, describe


def lines_of(path):
    return [line for line in path.read_text(encoding="utf-8").splitlines() if not line.startswith("#")]


RELEASED = lines_of(Path(__file__).with_name("released_0.1.0.txt"))


def test_the_snapshot_is_current():
    now, before = set(describe()), set(lines_of(SNAPSHOT))
    changes = [*(f"- {line}" for line in sorted(before - now)), *(f"+ {line}" for line in sorted(now - before))]
    assert not changes, "\n".join([*changes, "If this is meant, run: make reference"])


def test_every_released_command_option_config_key_and_rpc_is_still_there():
    now = set(describe())
    assert [line for line in RELEASED if not line.startswith("import ") and line not in now] == []


def test_every_released_name_still_imports_and_takes_its_arguments():
    broken = []
    for _, name, *arguments in (line.split() for line in RELEASED if line.startswith("import ")):
        try:
            value = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            broken.append(f"{name}: {error}")
            continue
        parameters = inspect.signature(value).parameters if arguments else {}
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            broken += [f"{name}: no argument {argument}" for argument in arguments if argument not in parameters]
    assert not broken, "\n".join(broken)
