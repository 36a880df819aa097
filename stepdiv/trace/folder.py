"""A run folder: a manifest, and shards of traces that are only ever added."""

import json
from pathlib import Path
from typing import Any

from stepdiv.trace.container import check_format, replacing

MANIFEST = "manifest.json"
FORMAT_VERSION = 1


def read_manifest(folder: Path) -> dict[str, Any]:
    """The settings that the run was made with."""
    path = folder / MANIFEST
    if not path.exists():
        raise ValueError(f"{folder} is not a stepdiv run folder: it has no {MANIFEST}")
    try:
        manifest = dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is truncated or damaged ({error})") from None
    check_format(path, manifest, "run", FORMAT_VERSION)
    return manifest.get("settings", {})


def write_manifest(folder: Path, settings: dict[str, Any]) -> None:
    manifest = {"format": "stepdiv.run", "format_version": FORMAT_VERSION, "settings": settings}
    with replacing(folder / MANIFEST) as file:
        file.write(json.dumps(manifest, indent=2).encode() + b"\n")


def shards(folder: Path) -> list[Path]:
    return sorted(folder.glob("shard-*.safetensors"))
