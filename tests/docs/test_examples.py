"""Runs the docs' examples. A fenced block's info string says how:

    sh test, python test    run it; add `shared` if it needs the public data, and `slow` if it takes minutes
    LANGUAGE file=NAME      write it to that file

A page's blocks run in order, in a folder of their own that has a copy of `examples/`.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.support.commands import all_commands, options_of

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUNNERS = {"sh": ["bash", "-e", "-o", "pipefail"], "python": [sys.executable]}


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def fences(page):
    return [
        (token.info.split() or [""], token.content, token.map[0] + 1) for token in tokens(page) if token.type == "fence"
    ]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("page", [p for p in PAGES if any("test" in info for info, _, _ in fences(p))], ids=name_of)
def test_the_examples_run(page, tmp_path, slow, request):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DUETTO_")}
    environment["DUETTO_HOME"] = str(tmp_path / "home")
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": environment, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    try:
        for info, content, line in fences(page):
            for name in (word.removeprefix("file=") for word in info if word.startswith("file=")):
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(content)
            if "test" not in info or ("slow" in info and not slow):
                continue
            if "shared" in info:
                environment["DUETTO_SHARED"] = str(request.getfixturevalue("shared").resolve())
            script = tmp_path / f"example_{line}.{info[0]}"
            script.write_text(content)
            result = subprocess.run([*RUNNERS[info[0]], script], timeout=3000 if "slow" in info else 280, **options)
            assert result.returncode == 0, f"{name_of(page)}, line {line}:\n{result.stdout}{result.stderr}"
    finally:
        if (tmp_path / "home/endpoint.json").exists():
            subprocess.run([sys.executable, "-m", "duetto", "down", "--cancel"], **options)


def command_lines(page):
    """The words after each `duetto` in the page's shell blocks and inline code."""
    code = [content.replace("\\\n", " ") for info, content, _ in fences(page) if info[0] == "sh"]
    code += [child.content for token in tokens(page) for child in token.children or () if child.type == "code_inline"]
    for line in re.findall(r"(?:^|\$\(|[;|&] )duetto ([^\n|;&)]*)", "\n".join(code), re.MULTILINE):
        try:
            yield shlex.split(line.partition(" -- ")[0], comments=True)
        except ValueError:  # a quotation that goes on past where the line was cut
            yield line.partition(" -- ")[0].split()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_commands_and_options_shown_exist(page):
    commands, wrong = all_commands(), []
    for words in command_lines(page):
        path = next(tuple(words[:length]) for length in (2, 1, 0) if tuple(words[:length]) in commands)
        rest = words[len(path) :]
        if hasattr(commands[path], "commands") and rest and re.fullmatch("[a-z]+", rest[0]):
            wrong.append(" ".join(words))
        options = [word.partition("=")[0] for word in rest if re.match("--?[a-z]", word)]
        wrong += [(*path, option) for option in options if option not in (*options_of(commands[path]), "--help")]
    assert not wrong


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    children = (child for token in tokens(page) for child in token.children or ())
    targets = [child.attrs.get("href") or child.attrs.get("src") for child in children if child.attrs]
    broken = []
    for target in (target for target in targets if "://" not in target):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(target)
    assert not broken


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
