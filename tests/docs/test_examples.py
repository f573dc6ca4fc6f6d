"""Runs the manual's examples. The words after a fenced block's language say how:

    test         Run it. Add `slow` to run it only with DUETTO_SLOW=1, and `shared` if it needs the public data.
    test queue   Run it against a service on the emulated cluster `cloud`, which such pages share.
    file=NAME    Write it to that file, for a later block to use.
    make         Its lines are targets of the Makefile.

A page's blocks run in order, in a folder of their own that has a copy of `examples/`.
Those of docs/serving/ run from tests/serving/test_manual.py, so that another process can take them.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

from duetto.actors.scheduler.settings import load_config
from duetto.platform.home import Home
from tests.support.commands import all_commands, options_of
from tests.support.service import Service

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUNNERS = {"sh": ["bash", "-e", "-o", "pipefail"], "python": [sys.executable]}
# These blocks need an installation, root or a second machine: the page, a part of the block, and the file that runs it.
RUN_ELSEWHERE = [
    ("docs/admin/index.md", "sh install", "tests/docs/test_install.py"),
    ("docs/admin/index.md", "sh on=", "tests/node/test_recipes.py"),
    ("docs/admin/nodes.md", "serve --ray-address", "tests/node/test_recipes.py"),
]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def fences(page):
    return [
        (token.info.split() or [""], token.content, token.map[0] + 1) for token in tokens(page) if token.type == "fence"
    ]


def name_of(page):
    return str(page.relative_to(ROOT))


def pages_with(word):
    return [page for page in PAGES if any(word in info for info, _, _ in fences(page))]


@pytest.fixture(scope="module")
def queue(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("queue"), "--topology", "cloud") as service:
        yield service


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("page", [page for page in pages_with("test") if page.parent.name != "serving"], ids=name_of)
def test_the_examples_run(page, tmp_path, slow, request):
    chosen = [(info, line) for info, _, line in fences(page) if "test" in info and (slow or "slow" not in info)]
    if not chosen:
        pytest.skip("needs DUETTO_SLOW=1")
    service = request.getfixturevalue("queue") if any("queue" in info for info, _ in chosen) else None
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("DUETTO_", "RAY_"))}
    environment["DUETTO_HOME"] = str(service.home if service else tmp_path / "home")
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": environment, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    try:
        for info, content, line in fences(page):
            for name in (word.removeprefix("file=") for word in info if word.startswith("file=")):
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(content)
            if (info, line) not in chosen:
                continue
            if "shared" in info:
                environment["DUETTO_SHARED"] = str(request.getfixturevalue("shared").resolve())
            script = tmp_path / f"example_{line}.{info[0]}"
            script.write_text(content)
            result = subprocess.run([*RUNNERS[info[0]], script], timeout=1500 if "slow" in info else 280, **options)
            assert result.returncode == 0, f"{name_of(page)}, line {line}:\n{result.stdout}{result.stderr}"
    finally:
        if service:
            with service.client() as client:
                left = [job.id for job in client.jobs(states=["pending", "running"])]
                client.cancel(left)
                client.wait(left, timeout=120)
        elif (tmp_path / "home/endpoint.json").exists():
            subprocess.run([sys.executable, "-m", "duetto", "down", "--cancel"], **options)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_something_runs_every_block_of_code(page):
    parts = [part for name, part, runner in RUN_ELSEWHERE if name == name_of(page) and (ROOT / runner).exists()]
    blocks = fences(page)
    run = "".join(content for info, content, _ in blocks if "test" in info)

    def is_run(info, content):
        names = [Path(word.removeprefix("file=")).stem for word in info if word.startswith("file=")]
        is_elsewhere = any(part in f"{' '.join(info)}\n{content}" for part in parts)
        return "test" in info or "make" in info or any(name in run for name in names) or is_elsewhere

    code = [block for block in blocks if block[0][0] not in ("text", "yaml", "csv", "json")]
    assert [line for info, content, line in code if not is_run(info, content)] == []


def test_the_make_targets_shown_exist():
    """They install, test or train for minutes, so make only lists their commands here."""
    shown = {target for page in PAGES for target in re.findall(r"(?:^|`)make (\w+)(?:`| *#|$)", page.read_text(), re.M)}
    assert {"demo", "test"} <= shown
    subprocess.run(["make", "--dry-run", *shown], cwd=ROOT, check=True, capture_output=True)
    for info, content, _ in (block for page in PAGES for block in fences(page)):
        assert "make" not in info or all(line.split()[1] in shown for line in content.splitlines())


def test_the_services_settings_shown_are_valid(tmp_path):
    pages = [page for page in PAGES if page.parent.name == "admin"]
    blocks = [content for page in pages for info, content, _ in fences(page) if info[0] == "yaml"]
    settings = [block for block in blocks if yaml.safe_load(block).keys() & {"rules", "node", "notifications"}]
    assert settings
    for block in settings:
        (tmp_path / "config.yaml").write_text(block)
        load_config(Home(tmp_path), {}, (), topology=None, policy=None, config=None, config_dir=None)


def command_lines(page):
    """The words after each `duetto` in the page's shell blocks and inline code."""
    code = [content.replace("\\\n", " ") for info, content, _ in fences(page) if info[0] == "sh"]
    code += [child.content for token in tokens(page) for child in token.children or () if child.type == "code_inline"]
    for line in re.findall(r"(?:^|\$\(|[;|&] )duetto ((?:(?!\$\()[^\n|;&)])*)", "\n".join(code), re.MULTILINE):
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
