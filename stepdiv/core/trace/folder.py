"""A run folder: a manifest, and shards of traces that are only ever added."""

import json
import secrets
from pathlib import Path
from typing import Any

from stepdiv.core.trace import container

MANIFEST = "manifest.json"
FORMAT_VERSION = 1


def read_manifest(folder: Path, part: str = "settings") -> dict[str, Any]:
    """What the run was made with: its "settings", or its "model", which older runs lack."""
    path = folder / MANIFEST
    if not path.exists():
        raise ValueError(f"{folder} is not a stepdiv run folder: it has no {MANIFEST}")
    found = container.read_manifest(path, "run", FORMAT_VERSION).get(part, {})
    if not isinstance(found, dict):
        raise ValueError(f"{path} is damaged: its {part!r} is not an object")
    return found


def write_manifest(folder: Path, settings: dict[str, Any], **parts: dict[str, Any]) -> None:
    manifest = {"format": "stepdiv.run", "format_version": FORMAT_VERSION, "settings": settings}
    with container.replacing(folder / MANIFEST) as file:
        file.write(json.dumps(manifest | parts, indent=2).encode() + b"\n")


def shards(folder: Path) -> list[Path]:
    return sorted(folder.glob("shard-*.safetensors"))


def new_shard(folder: Path, place: int) -> Path:
    """Named after its first problem's place, so that shards sort alike whichever rank made them."""
    return folder / f"shard-{place:08}-{secrets.token_hex(4)}.safetensors"
