"""What goes into a snapshot, and the service's copies of output."""

import asyncio
import io
import os
import random
import shutil
import stat
import subprocess
import zipfile

import pytest

from duetto import InputError
from duetto.actors.worker import log_copies
from duetto.actors.worker.log_copies import LogCopies, LogCopy
from duetto.client import snapshots
from duetto.client.ignore_files import entries_to_keep
from duetto.platform.launch import archives

FOLDERS = ["", "a", "a/b", "a/b/a", "b", "b/é d"]
FILES = ["x", "y.log", "!z", "#w", "b.log", "sp ace"]
PATTERNS = ["*", "*.log", "x", "/x", "a", "a/", "/a/", "b", "b/", "a/b", "a/*", "a/**", "**/b", "**/a/x", "a/**/x"]
PATTERNS += ["*/", "**", "?", "[xy]*", "\\!z", "\\#w", "#w", "b*", "*/x", "[", "/", "a/**/"]
PATTERNS += ["é d", "sp ace", "x  ", " x", "x\\ ", "x\\", ""]


def kept(directory):
    entries = entries_to_keep(directory)
    return {os.path.relpath(entry.path, directory) for entry in entries if not entry.is_dir(follow_symlinks=False)}


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_files_kept_are_those_that_git_keeps(tmp_path, slow):
    chance, alone = random.Random(0), {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    subprocess.run(["git", "init", "-q", tmp_path], check=True, env=alone)
    for folder in FOLDERS:
        (tmp_path / folder).mkdir(exist_ok=True)
        for name in FILES:
            (tmp_path / folder / name).touch()
    (tmp_path / "b/b").symlink_to("../a")
    for _ in range(150 if slow else 20):
        for file in [".git/info/exclude", *(os.path.join(folder, ".gitignore") for folder in FOLDERS[:3])]:  # noqa: PTH118
            lines = [chance.choice(["", "!"]) + chance.choice(PATTERNS) for _ in range(chance.randrange(4))]
            (tmp_path / file).write_text(chance.choice(["", "\ufeff"]) + chance.choice(["\n", "\r\n"]).join(lines))
        listed = subprocess.check_output(["git", "ls-files", "-oz", "--exclude-standard"], cwd=tmp_path, env=alone)
        expected = set(listed.decode().split("\0")[:-1])
        rules = {
            str(file): file.read_text() for file in [*tmp_path.rglob(".gitignore"), tmp_path / ".git/info/exclude"]
        }
        assert kept(tmp_path) == expected, rules
        if below := {name.removeprefix("a/") for name in expected if name.startswith("a/")}:
            assert kept(tmp_path / "a") == below, rules


def test_a_directory_that_its_repository_ignores_is_taken_whole(tmp_path):
    for name in (".git", "project"):
        (tmp_path / name).mkdir()
    (tmp_path / ".gitignore").write_text("*")
    (tmp_path / "project/code").touch()
    assert kept(tmp_path / "project") == {"code"}


def test_what_cannot_be_a_snapshot_is_refused_by_name(tmp_path):
    def refused(text, directory=tmp_path):
        with pytest.raises(InputError, match=text):
            snapshots.pack(directory, io.BytesIO())

    os.mkfifo(tmp_path / "pipe")
    refused("would be empty")
    refused("absent: No such file", tmp_path / "absent")
    (tmp_path / "data").mkdir()
    with (tmp_path / "data/sparse").open("wb") as file:
        file.truncate(2**40)
    refused("at most 500 MiB.*such as 'data'")
    (tmp_path / ".gitignore").write_text("data")
    (tmp_path / os.fsdecode(b"caf\xe9")).touch()
    refused("not UTF-8")


def test_no_entry_is_written_or_removed_through_a_link(tmp_path):
    link = zipfile.ZipInfo("folder")
    link.external_attr = stat.S_IFLNK << 16
    with zipfile.ZipFile(tmp_path / "plain.zip", "w") as plain, zipfile.ZipFile(tmp_path / "bad.zip", "w") as bad:
        bad.writestr(link, "..")
        for archive in (plain, bad):
            archive.writestr("folder/file", "same")
    with pytest.raises(InputError, match="below a symbolic link"):
        archives.unpack(tmp_path / "bad.zip", tmp_path / "out", links=True)
    archives.unpack(tmp_path / "plain.zip", tmp_path / "out")
    (tmp_path / "out/folder").rename(tmp_path / "elsewhere")
    (tmp_path / "out/folder").symlink_to("../elsewhere")
    archives.remove_unchanged(tmp_path / "plain.zip", tmp_path / "out")
    assert (tmp_path / "elsewhere/file").exists()


def test_copies_of_output_are_bounded_outlast_a_restart_and_recover_from_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(log_copies, "MOST_BYTES", 3 * 1024**2)
    monkeypatch.setattr(log_copies, "_FREE_BYTES_LEFT", 0)
    path, copy = tmp_path / "copies.db", LogCopy(7, bytes(10_000))

    async def stored(added, asked, deleted=()):
        copies = LogCopies(path)
        await copies.delete(deleted)
        for job in added:
            copies.add((job, 1, 0), "far", copy)
        found = [job for job in asked if await copies.find((job, 1, 0), "far") == copy]
        await copies.close()
        return found

    assert asyncio.run(stored(range(1000), [0, 500, 998, 999])) == [998, 999]
    assert asyncio.run(stored([], [998, 999], deleted=[998])) == [999]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.write_bytes(b"damaged" * 1000)
    assert asyncio.run(stored([1], [1, 999])) == [1]
