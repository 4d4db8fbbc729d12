"""Sequential reading of tar and zip archives, without extraction."""

import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, Self

from peakbox.errors import BadImage, PeakboxError
from peakbox.files import UnreadableFileError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
MAX_IMAGE_BYTES = 500_000_000  # of an expanded member or an object
MAX_MEMBER_COUNT = 5_000_000
_MAX_TAR_HEADER_BYTES = 1_000_000
_MAX_TAR_PADDING_BLOCKS = 100_000
# Signature, flags, method, CRC-32, size, name length and extra field length (APPNOTE 4.3.7).
_ZIP_LOCAL_HEADER = struct.Struct("<4s2xHH4xI4xIHH")
_ZIP_LOCAL_SIGNATURE = b"PK\3\4"
_ZIP_DESCRIPTOR_FLAG = 8


@dataclass(frozen=True)
class Member:
    name: str  # a relative POSIX path with no `..`
    signature: str  # the size and CRC-32
    read: Callable[[], bytes]  # valid until the next member; raises BadImage


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def sanitize_member_name(name: str) -> str:
    """Return `name` as a relative path that cannot leave its directory."""
    parts = name.replace("\\", "/").split("/")
    return "/".join("%2E%2E" if part == ".." else part for part in parts if part not in ("", "."))


def iter_members(
    file: IO[bytes], name: str, is_included: Callable[[str], bool]
) -> Iterator[Member]:
    """Yield the files whose base name `is_included` accepts, in stored order.

    A corrupt or truncated archive raises UnreadableFileError after its intact members.
    """
    iterate = _iter_zip_members if name.lower().endswith(".zip") else _iter_tar_members
    with translate_archive_errors(UnreadableFileError, "Cannot read the rest of the archive"):
        yield from iterate(file, lambda path: is_included(path.rpartition("/")[2]))


@contextmanager
def translate_archive_errors(error_class: type[PeakboxError], context: str) -> Iterator[None]:
    try:
        yield
    except PeakboxError:
        raise
    except Exception as error:  # each decompressor has its own exception class
        cause = " ".join(str(error).split()) or type(error).__name__
        raise error_class(f"{context}: {cause}.") from error


def open_zip(file: IO[bytes]) -> zipfile.ZipFile:
    try:  # macOS writes UTF-8 names without the flag that declares them
        archive = zipfile.ZipFile(file, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        archive = zipfile.ZipFile(file)
    _validate_member_count(len(archive.infolist()))
    return archive


def validate_image_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise BadImage(f"The file has {size:,} bytes, over the limit of {MAX_IMAGE_BYTES:,}.")


def _validate_member_count(member_count: int) -> None:
    if member_count > MAX_MEMBER_COUNT:
        raise ValueError(f"it is over the limit of {MAX_MEMBER_COUNT:,} members")


def _create_member(name: str, data: bytes) -> Member:
    return Member(name, _format_signature(len(data), zlib.crc32(data)), lambda: data)


def _format_signature(size: int, crc: int) -> str:
    return f"{size}-{crc:08x}"


class _StrictTarInfo(tarfile.TarInfo):
    """Reports a truncated or corrupt header, which tarfile treats as the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        has_end_marker = False
        for _ in range(_MAX_TAR_PADDING_BLOCKS):  # a concatenated archive may follow the marker
            try:
                return super().fromtarfile(archive)
            except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
                has_end_marker = True
            except tarfile.HeaderError as error:
                if not has_end_marker:
                    raise tarfile.ReadError(f"it is truncated or corrupt ({error})") from error
                break
        raise tarfile.EOFHeaderError  # type: ignore[attr-defined]

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """Limit extended headers, which tarfile reads whole. This is its hook for subclasses."""
        if self.type in b"xXgLK" and self.size > _MAX_TAR_HEADER_BYTES:
            raise tarfile.ReadError(f"a header is over {_MAX_TAR_HEADER_BYTES:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def _iter_tar_members(file: IO[bytes], is_included: Callable[[str], bool]) -> Iterator[Member]:
    try:
        archive = tarfile.open(fileobj=file, mode="r:*", tarinfo=_StrictTarInfo)  # noqa: SIM115
    except tarfile.ReadError as error:  # its message has a line for each compression
        raise tarfile.ReadError("it is empty, corrupt or not a tar file") from error
    with archive:
        for member_count, info in enumerate(iter(archive.next, None), 1):
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile retains every header
            _validate_member_count(member_count)
            name = sanitize_member_name(info.name)
            if info.isdir() or not is_included(name):
                continue
            if info.isfile() and info.size <= MAX_IMAGE_BYTES:
                stream = archive.extractfile(info)
                assert stream is not None
                yield _create_member(name, stream.read())
            else:
                yield Member(name, str(info.size), partial(_reject_tar_member, info.size))


def _reject_tar_member(size: int) -> bytes:
    validate_image_size(size)
    raise BadImage(
        "The member is a link or a special file. Create the archive with tar's --dereference and "
        "--hard-dereference."
    )


def _iter_zip_members(file: IO[bytes], is_included: Callable[[str], bool]) -> Iterator[Member]:
    try:
        archive = open_zip(file)
    except zipfile.BadZipFile:
        yield from (member for member in _recover_zip_members(file) if is_included(member.name))
        raise zipfile.BadZipFile("it is truncated, or is not a zip file") from None

    def read_member(info: zipfile.ZipInfo) -> bytes:
        validate_image_size(info.file_size)
        with (
            translate_archive_errors(UnreadableFileError, "Cannot read the member"),
            archive.open(info.filename if info.flag_bits & 1 else info) as stream,
        ):
            return stream.read(info.file_size)

    for info in archive.infolist():
        name = sanitize_member_name(info.filename)
        if not info.is_dir() and is_included(name):
            signature = _format_signature(info.file_size, info.CRC)
            yield Member(name, signature, partial(read_member, info))


def _recover_zip_members(file: IO[bytes]) -> Iterator[Member]:
    """Follow the local headers of a zip with no central directory, up to the first bad member."""
    file.seek(0)
    for _ in range(MAX_MEMBER_COUNT):
        header = file.read(_ZIP_LOCAL_HEADER.size).ljust(_ZIP_LOCAL_HEADER.size)
        signature, flags, method, crc, size, name_length, extra_length = _ZIP_LOCAL_HEADER.unpack(
            header
        )
        if signature != _ZIP_LOCAL_SIGNATURE:
            return
        name = file.read(name_length + extra_length)[:name_length].decode(errors="replace")
        is_deflated = method == zipfile.ZIP_DEFLATED
        data = _inflate_member(file) if is_deflated else file.read(min(size, MAX_IMAGE_BYTES))
        if flags & _ZIP_DESCRIPTOR_FLAG:  # the CRC-32 follows the data, in 12 to 24 bytes
            offset, descriptor = file.tell(), file.read(28)
            crc = int.from_bytes(descriptor.removeprefix(b"PK\7\10")[:4], "little")
            file.seek(offset + max(0, descriptor.find(_ZIP_LOCAL_SIGNATURE, 12)))
        if zlib.crc32(data) != crc:
            return
        yield _create_member(sanitize_member_name(name), data)


def _inflate_member(file: IO[bytes]) -> bytes:
    """Decompress one deflate stream, up to the size limit, and seek to its end."""
    decompressor, data = zlib.decompressobj(-zlib.MAX_WBITS), bytearray()
    while not decompressor.eof and len(data) <= MAX_IMAGE_BYTES and (chunk := file.read(16_384)):
        data += decompressor.decompress(chunk)
    file.seek(file.tell() - len(decompressor.unused_data))
    return bytes(data)
