import asyncio
import stat
import struct
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duetto.actors.http import uploads
from duetto.platform.api.errors import ExhaustedError
from duetto.platform.errors import InputError
from duetto.platform.launch import archives
from tests.http.front import archive

LINK = zipfile.ZipInfo("link")
LINK.external_attr = stat.S_IFLNK << 16


def add(store, user, name, content):
    async def chunks():
        yield content

    asyncio.run(store.add(user, name, len(content), chunks()))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (archive({"../outside": "x"}), "outside its folder"),
        (archive({"/outside": "x"}), "outside its folder"),
        (archive({LINK: ".."}), "symbolic link"),
        (archive({"zeros": bytes(5000)}), "expands to more than"),
        (archive(dict.fromkeys("abcdef", "")), "limit of 5 files"),
        (archive({"a/b/c/d/e/f/g": ""}), "limit of 5 files or folders"),
        (archive({"a": "x"}, zipfile.ZIP_BZIP2), "another method than deflate"),
        (b"plain text", "not a valid zip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsafe_archive_is_refused_and_not_kept(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 4096)
    monkeypatch.setattr(archives, "MAX_FILES", 5)
    with pytest.raises(InputError, match=cause):
        add(uploads.Uploads(tmp_path), "alice", "code.zip", content)
    assert not list(tmp_path.glob("*/*"))


def test_an_entry_that_understates_its_size_does_not_expand(tmp_path):
    content = archive({"zeros": bytes(10**7)}).replace(struct.pack("<I", 10**7), struct.pack("<I", 100))
    (tmp_path / "code.zip").write_bytes(content)
    with pytest.raises(InputError, match="not a valid zip"):
        archives.unpack(tmp_path / "code.zip", tmp_path / "out")
    assert sum(path.stat().st_size for path in (tmp_path / "out").iterdir()) <= 100


@given(st.lists(st.sampled_from(["..", ".", "", "a", "\\", "é"]), min_size=1, max_size=5).map("/".join).filter(bool))
def test_no_name_leads_outside(tmp_path_factory, name):
    root = tmp_path_factory.mktemp("zip")
    (root / "code.zip").write_bytes(archive({name: "x"}))
    try:
        archives.unpack(root / "code.zip", root / "out")
    except (InputError, IsADirectoryError):
        assert not list((root / "out").iterdir())
    assert {path.name for path in root.iterdir()} == {"code.zip", "out"}


def test_uploads_are_bounded_and_kept_apart_by_user(tmp_path, monkeypatch):
    store, content = uploads.Uploads(tmp_path), archive({"a": "x"})
    monkeypatch.setattr(uploads, "MAX_BYTES_PER_USER", len(content) + 1)
    add(store, "alice", "code.zip", content)
    assert store.use("alice", "code.zip") and not store.use("bob", "code.zip")
    assert stat.S_IMODE(store.path("alice", "code.zip").stat().st_mode) == 0o600
    with pytest.raises(ExhaustedError, match="alice's uploads would pass"):
        add(store, "alice", "more.zip", content)
    add(store, "bob", "more.zip", content)
    with pytest.raises(ExhaustedError, match="the limit is 512 MiB"):
        asyncio.run(store.add("bob", "huge.zip", 2**30, None))
    with pytest.raises(InputError, match="not supported"):
        store.path("alice", "../code.zip")
