"""The limits on size that every input format keeps."""

from pathlib import Path
from typing import Any

LARGEST_FILE = 2_000_000_000  # bytes
LARGEST_ROW = 20_000_000  # characters
DEEPEST = 100  # levels of lists and objects

TOO_LONG = f"it is over the limit of {LARGEST_ROW:,} characters for a row"
TOO_DEEP = f"it is nested deeper than the limit of {DEEPEST} levels"


def check_size(path: Path, size: int, limit: int = LARGEST_FILE, unit: str = "bytes") -> None:
    if size > limit:
        raise ValueError(f"{path} is over the limit of {limit:,} {unit}; split it into parts")


def measure(value: Any) -> int:
    """Its characters, with one more for each value. A ValueError says if it is past a limit."""
    size, level = 0, [value]
    for _ in range(DEEPEST + 1):
        size += len(level) + sum(len(x) for x in level if isinstance(x, str | bytes))
        if size > LARGEST_ROW:
            raise ValueError(TOO_LONG)
        nests = [x for x in level if isinstance(x, dict | list | tuple)]
        if not nests:
            return size
        level = [x for nest in nests for x in (nest.values() if isinstance(nest, dict) else nest)]
    raise ValueError(TOO_DEEP)
