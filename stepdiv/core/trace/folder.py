"""A run folder: a manifest, and shards of traces that are only ever added."""

import filecmp
import fnmatch
import json
import os
import secrets
import warnings
from pathlib import Path
from typing import Any

from stepdiv.core.trace import container

MANIFEST = "manifest.json"
FORMAT_VERSION = 1
_SHARDS = "shard-*.safetensors"


def read_manifest(folder: Path, part: str = "settings") -> dict[str, Any]:
    """What the run was made with: its "settings", or its "model", which older runs lack."""
    path = folder / MANIFEST
    if not path.exists():
        runs = sorted({str(shard.parent) for shard in folder.glob(f"*/{_SHARDS}")})
        inside = f". The runs in it are {', '.join(runs[:10])}" if runs else ""
        raise ValueError(f"{folder} is not a stepdiv run folder: it has no {MANIFEST}{inside}")
    found = container.read_manifest(path, "run", FORMAT_VERSION).get(part, {})
    if not isinstance(found, dict):
        raise ValueError(f"{path} is damaged: its {part!r} is not an object")
    return found


def write_manifest(folder: Path, settings: dict[str, Any], **parts: dict[str, Any]) -> None:
    manifest = {"format": "stepdiv.run", "format_version": FORMAT_VERSION, "settings": settings}
    with container.replacing(folder / MANIFEST) as file:
        file.write(json.dumps(manifest | parts, indent=2).encode() + b"\n")


def shards(folder: Path) -> list[str]:
    """
    The shards' paths, as strings, which take a fraction of a Path's memory. A copy of a shard, such
    as a file manager or a sync leaves, is left out with a warning.
    """
    by_header: dict[bytes, list[str]] = {}
    for name in sorted(fnmatch.filter(os.listdir(folder), _SHARDS), key=len):
        path = os.path.join(folder, name)
        alike = by_header.setdefault(container.header_digest(path), [])
        if first := next((x for x in alike if filecmp.cmp(x, path, shallow=False)), None):
            warnings.warn(f"{path} is a copy of {Path(first).name}, and is left out", stacklevel=1)
        else:
            alike.append(path)
    return sorted(path for alike in by_header.values() for path in alike)


def is_part(path: Path) -> bool:
    """Whether a run has this file, or would take it for its own."""
    named = path.name == MANIFEST or path.match(_SHARDS)
    return named and (path.parent / MANIFEST).exists()


def new_shard(folder: Path, place: int) -> Path:
    """Named after its first problem's place, so that shards sort alike whichever rank made them."""
    return folder / f"shard-{place:08}-{secrets.token_hex(4)}.safetensors"
