"""Cells that hold a list, or name images."""

from pathlib import Path
from typing import Any

from stepdiv._extras import optional
from stepdiv.runs.problems import _blank, _structured


def listed(value: Any) -> list[Any]:
    """A cell as a list: JSON, or parts between "|||", or else its lines."""
    value = _structured(value)
    if _blank(value):
        return []
    if isinstance(value, list):
        return value
    if isinstance(value, dict):
        raise ValueError(f"{value!r:.60} is an object, and must be text or a list")
    parts = str(value).split("|||") if "|||" in str(value) else str(value).splitlines()
    return [part.strip() for part in parts if part.strip()]


def images_in(value: Any, source: str) -> list[Any]:
    """Paths count from the folder of the file that gives them."""
    images = []
    for name in listed(value):
        try:
            with optional("PIL.Image", "judge").open(Path(source).parent / str(name)) as image:
                images.append(image.convert("RGB"))
        except OSError as error:
            raise ValueError(f"its image {name!r} cannot be read: {error}") from None
    return images
