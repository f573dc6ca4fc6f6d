"""Uploaded zip archives: none may write outside its folder, or expand without limit."""

import io
import os
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from duetto.platform.errors import InputError
from duetto.platform.units import format_size

SNAPSHOT_PREFIX = "snapshot-"
"""The name of a snapshot's archive begins with this. Only such an archive may hold symbolic links."""
MAX_FILES = 100_000
MAX_UNPACKED_BYTES = 2 * 1024**3
_MAX_INDEX_BYTES = 32 * 1024**2
_MAX_DEPTH = 100
_CHUNK_BYTES = 1024**2
_DRAFT = ".duetto-unpacking"


class _Archive(io.FileIO):
    def read(self, size: int | None = -1) -> bytes:
        # zipfile loads the whole index with one read, and makes an object of each entry.
        if size is not None and size > _MAX_INDEX_BYTES:
            raise InputError(f"the archive's index is larger than the limit of {format_size(_MAX_INDEX_BYTES)}")
        return super().read(-1 if size is None else size)


def check_archive(path: Path, *, links: bool = False) -> None:
    """Refuses every archive that `unpack` would refuse, and reads only its index."""
    with _checked(path, links):
        pass


def unpack(path: Path, folder: Path, *, links: bool = False) -> None:
    """Files that are already in the folder stay as they are. zipfile stops reading at the size that was checked."""
    folder.mkdir(exist_ok=True)
    with _checked(path, links) as archive:
        for entry in archive.infolist():
            target = folder / entry.filename
            (target if entry.is_dir() else target.parent).mkdir(parents=True, exist_ok=True)
            if os.path.lexists(target):
                continue
            if _is_link(entry):
                target.symlink_to(os.fsdecode(archive.read(entry)))
                continue
            draft = target.with_name(_DRAFT)  # A file that was cut short must not pass for one that the job changed.
            draft.unlink(missing_ok=True)
            draft.touch(0o777 if entry.external_attr >> 16 & stat.S_IXUSR else 0o666)
            with archive.open(entry) as source, draft.open("wb") as sink:
                shutil.copyfileobj(source, sink)
            draft.rename(target)


def remove_unchanged(path: Path, folder: Path) -> None:
    """Remove the files and links that are still as `unpack` made them."""
    folder = folder.resolve()
    with _checked(path, True) as archive:
        for entry in archive.infolist():
            target = folder / entry.filename
            with suppress(OSError):
                # The job may have put a link to other files in the place of a folder.
                if target.parent.resolve() == target.parent and _is_unchanged(target, entry, archive):
                    target.unlink()


def _is_unchanged(target: Path, entry: zipfile.ZipInfo, archive: zipfile.ZipFile) -> bool:
    status = target.lstat()
    if _is_link(entry):
        return os.readlink(bytes(target)) == archive.read(entry)  # noqa: PTH115
    if not stat.S_ISREG(status.st_mode) or status.st_size != entry.file_size:
        return False
    with archive.open(entry) as original, target.open("rb") as present:
        while chunk := original.read(_CHUNK_BYTES):
            if chunk != present.read(len(chunk)):
                return False
    return True


def _is_link(entry: zipfile.ZipInfo) -> bool:
    return stat.S_ISLNK(entry.external_attr >> 16)


@contextmanager
def _checked(path: Path, links: bool) -> Iterator[zipfile.ZipFile]:
    try:
        with _Archive(path) as file, zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            folders = {folder for entry in entries for folder in _check_entry(entry, links).parents}
            if any(_is_link(entry) and PurePosixPath(entry.filename) in folders for entry in entries):
                raise InputError("the archive has an entry below a symbolic link, which could lead outside its folder")
            if len(entries) > MAX_FILES or len(folders) > MAX_FILES:
                raise InputError(f"the archive has more than the limit of {MAX_FILES:,} files or folders")
            if sum(entry.file_size for entry in entries) > MAX_UNPACKED_BYTES:
                raise InputError(f"the archive expands to more than the limit of {format_size(MAX_UNPACKED_BYTES)}")
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError) as error:
        raise InputError(f"the upload is not a valid zip archive: {error}") from error


def _check_entry(entry: zipfile.ZipInfo, links: bool) -> PurePosixPath:
    name, shown = PurePosixPath(entry.filename), repr(entry.filename[:200])
    if name.is_absolute() or os.pardir in name.parts:
        raise InputError(f"the archive's entry {shown} would be written outside its folder")
    if len(name.parts) > _MAX_DEPTH or not entry.filename:
        raise InputError(f"the archive's entry {shown} has no name, or lies more than {_MAX_DEPTH} folders deep")
    if _is_link(entry) and not links:
        raise InputError(f"the archive's entry {shown} is a symbolic link; put the file itself in the archive")
    # Of zip's methods, only these two are expanded a bounded piece at a time.
    if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"the archive's entry {shown} is encrypted, or compressed by another method than deflate")
    return name
