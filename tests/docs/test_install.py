"""Installs Duetto outside the checkout. The new environment borrows its dependencies, so nothing is downloaded."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("duetto", "platform", "actors", "policies", "conf", "hydra_plugins")
OFFLINE = ("--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check")


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_is_whole_and_runs(way, slow, tmp_path):
    if way == "git" and not (slow and (ROOT / ".git").exists()):
        pytest.skip("needs a git checkout, and DUETTO_SLOW=1")
    source = tmp_path / "source"
    if way == "git":
        run("git", "clone", "--quiet", ROOT, source)
        requirement = f"git+{source.as_uri()}"
    else:  # from a copy, because building leaves files behind
        for name in PACKAGES:
            shutil.copytree(
                ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", "*.so")
            )
        for name in ("pyproject.toml", "setup.py", "README.md"):
            shutil.copy(ROOT / name, source)
        run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")

    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    # A folder named in a .pth file is searched last, and its own .pth files (the editable install's) are not read.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(
        folder / "bin/python",
        "-m",
        "pip",
        "install",
        *OFFLINE,
        "--no-compile",
        "--ignore-installed",
        requirement,
        cwd=tmp_path,
    )

    files = [path.relative_to(source) for name in PACKAGES for path in (source / name).rglob("*") if path.is_file()]
    places = [(site if path.parts[0] in ("duetto", "hydra_plugins") else site / "duetto") / path for path in files]
    assert {path.suffix for path in places} >= {".safetensors", ".yaml", ".proto", ".html"}
    assert [path for path in places if not path.is_file()] == []
    shutil.rmtree(source)

    code = "import duetto.conf; print(duetto.conf.__file__)"
    assert run(folder / "bin/python", "-c", code, cwd=tmp_path).startswith(str(site))
    summary = json.loads(run(folder / "bin/duetto", "simulate", "workload.jobs=20", "--json", cwd=tmp_path))
    assert (summary["jobs"], summary["fallbacks"]) == (20, 0)
    if slow:
        run(folder / "bin/duetto", "demo", cwd=tmp_path)
