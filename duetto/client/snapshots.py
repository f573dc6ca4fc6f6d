"""Packs a directory into an archive, and sends it to the service unless the same content is already there."""

import hashlib
import os
import shutil
import stat
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from duetto.client.ignore_files import entries_to_keep
from duetto.platform.api.connection import Connection, Outage
from duetto.platform.api.generated import uploads_pb2 as upb
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.launch.archives import MAX_FILES, SNAPSHOT_PREFIX
from duetto.platform.units import format_size

MAX_SNAPSHOT_BYTES = 500 * 1024**2
"""The most that its files may hold. The archive of that much fits the limit on an upload."""

_UPLOADS = "/duetto.v1.Uploads/"
_PART_BYTES = 1024**2


def upload_snapshot(connection: Connection, directory: Path) -> str:
    """Returns the name of the upload, which follows from the content alone."""
    with tempfile.TemporaryFile() as archive:
        pack(directory, archive)
        size = archive.tell()
        archive.seek(0)
        name = f"{SNAPSHOT_PREFIX}{hashlib.file_digest(archive, 'sha256').hexdigest()[:40]}.zip"
        outage = Outage(connection)
        while not connection.call(_UPLOADS + "FindUpload", upb.UploadName(name=name), upb.UploadState).is_stored:
            try:
                connection.send_all(_UPLOADS + "Upload", _parts(archive, name, size), upb.UploadState)
            except DuettoError as error:
                outage.wait_or_raise(error)
    return name


def pack(directory: Path, file: IO[bytes]) -> None:
    """The archive has no times and no owners in it, so equal content gives equal bytes."""
    try:
        directory = directory.resolve(strict=True)
        entries = _entries_within_limits(directory)
        with zipfile.ZipFile(file, "w") as archive:
            for name, entry in entries.items():
                _add(archive, name, entry)
    except OSError as error:
        raise InputError(f"cannot take a snapshot: {error.filename or directory}: {error.strerror}") from error


def _entries_within_limits(directory: Path) -> dict[str, os.DirEntry[str]]:
    entries: dict[str, os.DirEntry[str]] = {}
    sizes: Counter[str] = Counter()  # of each entry at the top
    counts: Counter[str] = Counter()
    total = 0
    for entry in entries_to_keep(directory):
        if not (entry.is_symlink() or entry.is_file() or entry.is_dir()):
            continue  # Sockets and pipes have no content.
        name = entry.path.removeprefix(str(directory)).lstrip("/")
        if name != os.fsencode(name).decode(errors="replace"):
            raise InputError(f"the name {os.fsencode(name)!r} is not UTF-8; rename it, or add it to .gitignore")
        entries[name] = entry
        size = entry.stat().st_size if entry.is_file(follow_symlinks=False) else 0
        total += size
        sizes[name.partition("/")[0]] += size
        counts[name.partition("/")[0]] += 1
        if total > MAX_SNAPSHOT_BYTES or len(entries) > MAX_FILES:
            too_large = total > MAX_SNAPSHOT_BYTES
            limit = format_size(MAX_SNAPSHOT_BYTES) if too_large else f"{MAX_FILES:,} files"
            largest = (sizes if too_large else counts).most_common(1)[0][0]
            raise InputError(
                f"a snapshot holds at most {limit}, and {directory} has more; "
                f"add what the job does not need, such as {largest!r}, to .gitignore"
            )
    if not entries:
        raise InputError(f"a snapshot of {directory} would be empty: it has no file that .gitignore does not name")
    return entries


def _add(archive: zipfile.ZipFile, name: str, entry: os.DirEntry[str]) -> None:
    described = zipfile.ZipInfo(name + "/" * entry.is_dir(follow_symlinks=False))
    if entry.is_symlink():
        described.external_attr = (stat.S_IFLNK | 0o777) << 16
        archive.writestr(described, os.readlink(os.fsencode(entry.path)))  # noqa: PTH115  # A Path would normalise it.
    elif entry.is_dir():
        archive.writestr(described, b"")
    else:
        described.external_attr = (stat.S_IFREG | (0o755 if entry.stat().st_mode & stat.S_IXUSR else 0o644)) << 16
        described.compress_type = zipfile.ZIP_DEFLATED
        with Path(entry.path).open("rb") as source, archive.open(described, "w") as sink:
            shutil.copyfileobj(source, sink)


def _parts(archive: IO[bytes], name: str, size: int) -> Iterator[upb.UploadPart]:
    yield upb.UploadPart(name=name, size=size)
    for offset in range(0, size, _PART_BYTES):
        yield upb.UploadPart(data=os.pread(archive.fileno(), _PART_BYTES, offset))
