"""Uploaded zip archives: none may write outside its folder, or expand without limit."""

import io
import os
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from duetto.platform.errors import InputError
from duetto.platform.units import format_size

MAX_FILES = 100_000
MAX_UNPACKED_BYTES = 2 * 1024**3
_MAX_INDEX_BYTES = 32 * 1024**2
_MAX_DEPTH = 100


class _Archive(io.FileIO):
    def read(self, size: int | None = -1) -> bytes:
        # zipfile loads the whole index with one read, and makes an object of each entry.
        if size is not None and size > _MAX_INDEX_BYTES:
            raise InputError(f"the archive's index is larger than the limit of {format_size(_MAX_INDEX_BYTES)}")
        return super().read(-1 if size is None else size)


def check_archive(path: Path) -> None:
    """Refuses every archive that `unpack` would refuse, and reads only its index."""
    with _checked(path):
        pass


def unpack(path: Path, folder: Path) -> None:
    """Makes plain files and folders only. zipfile stops reading each file at the size that was checked."""
    folder.mkdir()
    with _checked(path) as archive:
        for entry in archive.infolist():
            target = folder / entry.filename
            (target if entry.is_dir() else target.parent).mkdir(parents=True, exist_ok=True)
            if not entry.is_dir():
                with archive.open(entry) as source, target.open("wb") as sink:
                    shutil.copyfileobj(source, sink)
                if entry.external_attr >> 16 & stat.S_IXUSR:
                    target.chmod(0o755)


@contextmanager
def _checked(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with _Archive(path) as file, zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            folders = {folder for entry in entries for folder in _check_entry(entry).parents}
            if len(entries) > MAX_FILES or len(folders) > MAX_FILES:
                raise InputError(f"the archive has more than the limit of {MAX_FILES:,} files or folders")
            if sum(entry.file_size for entry in entries) > MAX_UNPACKED_BYTES:
                raise InputError(f"the archive expands to more than the limit of {format_size(MAX_UNPACKED_BYTES)}")
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError) as error:
        raise InputError(f"the upload is not a valid zip archive: {error}") from error


def _check_entry(entry: zipfile.ZipInfo) -> PurePosixPath:
    name, shown = PurePosixPath(entry.filename), repr(entry.filename[:200])
    if name.is_absolute() or os.pardir in name.parts:
        raise InputError(f"the archive's entry {shown} would be written outside its folder")
    if len(name.parts) > _MAX_DEPTH or not entry.filename:
        raise InputError(f"the archive's entry {shown} has no name, or lies more than {_MAX_DEPTH} folders deep")
    if stat.S_ISLNK(entry.external_attr >> 16):
        raise InputError(f"the archive's entry {shown} is a symbolic link; put the file itself in the archive")
    # Of zip's methods, only these two are expanded a bounded piece at a time.
    if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"the archive's entry {shown} is encrypted, or compressed by another method than deflate")
    return name
