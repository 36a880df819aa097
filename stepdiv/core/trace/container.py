"""A safetensors file that says what it holds, in which version, and has a checksum."""

import hashlib
import json
import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import safetensors
import safetensors.numpy

from stepdiv._version import __version__
from stepdiv.core.trace.packing import Arrays, dtype_name

LARGEST_HEADER = 16_000_000  # bytes, of a safetensors header or a manifest


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole, or not at all."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder; give a file name")
    path = path.resolve()
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _checksum(arrays: Arrays) -> str:
    crc = 0
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name} {dtype_name(array.dtype)} {array.shape}".encode(), crc)
        crc = zlib.crc32(array.data, crc)
    return f"{crc:08x}"


def _header_size(content: bytes) -> int:
    return int.from_bytes(content[:8], "little")


def header_digest(path: str) -> bytes:
    """The header holds the contents' checksum, so files that differ nearly always differ here."""
    with open(path, "rb") as file:
        return hashlib.sha256(file.read(min(_header_size(file.read(8)), LARGEST_HEADER))).digest()


def _check_header_size(path: Path, size: int) -> None:
    if size > LARGEST_HEADER:
        raise ValueError(
            f"{path} is damaged: its header has {size:,} bytes, over the limit of "
            f"{LARGEST_HEADER:,}"
        )


def write(path: Path, kind: str, version: int, arrays: Arrays) -> None:
    metadata = {
        "format": f"stepdiv.{kind}",
        "format_version": str(version),
        "written_by": f"stepdiv {__version__}",
        "crc32": _checksum(arrays),
    }
    content = safetensors.numpy.save(arrays, metadata)
    if _header_size(content) > LARGEST_HEADER:
        raise ValueError(
            f"cannot write {path}: its {len(arrays):,} arrays need a header over the limit of "
            f"{LARGEST_HEADER:,} bytes; save fewer kinds of column in one file"
        )
    with replacing(path) as file:
        file.write(content)


def _check_opening(path: Path, kind: str) -> None:
    with path.open("rb") as file:
        start = file.read(9)
    if len(start) < 9:
        raise ValueError(
            f"{path} has {len(start)} bytes: it is truncated, or not a stepdiv {kind} file"
        )
    # A safetensors file opens with the length of its header, and then that header's brace.
    if start[4:] != b"\0\0\0\0{":
        raise ValueError(
            f"{path} is not a stepdiv {kind} file: it is not in safetensors format"
            + "; `stepdiv import` makes a run of a log" * (kind == "traces")
        )
    _check_header_size(path, _header_size(start))


@contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """Whatever is raised by contents that make no sense becomes one error that names the file."""
    try:
        yield
    except (
        *(ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError),
        safetensors.SafetensorError,
    ) as error:
        raise ValueError(
            f"{path} is truncated or damaged ({error}); copy or save it again"
        ) from None


def read(path: Path, kind: str, newest: int) -> Arrays:
    _check_opening(path, kind)
    with interpreting(path):
        file = safetensors.safe_open(path, "numpy")
    with file:
        metadata = file.metadata() or {}
        check_format(path, metadata, kind, newest)
        with interpreting(path):
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if _checksum(arrays) != metadata.get("crc32"):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    return arrays


def read_manifest(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """A JSON object that gives its format and version, as a safetensors header does."""
    _check_header_size(path, path.stat().st_size)
    with interpreting(path):
        manifest = {**json.loads(path.read_bytes())}
    check_format(path, manifest, kind, newest)
    return manifest


def check_format(path: Path, metadata: dict[str, Any], kind: str, newest: int) -> None:
    found = str(metadata.get("format", ""))
    if found != f"stepdiv.{kind}":
        what = f"a {found} file" if found.startswith("stepdiv.") else "another program's"
        raise ValueError(f"{path} is not a stepdiv {kind} file: it is {what}")
    version = str(metadata.get("format_version", ""))
    if not version.isdecimal() or len(version) > 9 or int(version) < 1:
        raise ValueError(f"{path} is damaged: its format version is {version[:20]!r}")
    if int(version) > newest:
        raise ValueError(
            f"{path} has format version {version}, which is newer than the version {newest} that "
            f"stepdiv {__version__} reads; upgrade stepdiv"
        )
