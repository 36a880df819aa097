"""The limits on size that every input format keeps."""

from pathlib import Path
from typing import Any

LARGEST_FILE = 2_000_000_000  # bytes
LARGEST_ROW = 20_000_000  # characters
# OpenAI writes about 300 million for 128,000 tokens with the top 20.
LARGEST_REPLY = 1_000_000_000  # characters in a line of a log
DEEPEST = 100  # levels of lists and objects

TOO_DEEP = f"it is nested deeper than the limit of {DEEPEST} levels"


def too_long(limit: int = LARGEST_ROW) -> str:
    return f"it is over the limit of {limit:,} characters for a row"


def check_size(path: Path, size: int, limit: int = LARGEST_FILE, unit: str = "bytes") -> None:
    if size > limit:
        raise ValueError(f"{path} is over the limit of {limit:,} {unit}; split it into parts")


def measure(value: Any, limit: int = LARGEST_ROW) -> int:
    """Its characters, with one more for each value. A ValueError says if it is past a limit."""
    size, level = 0, [value]
    for _ in range(DEEPEST + 1):
        size += len(level) + sum(len(x) for x in level if isinstance(x, str | bytes))
        if size > limit:
            raise ValueError(too_long(limit))
        nests = [x for x in level if isinstance(x, dict | list | tuple)]
        if not nests:
            return size
        level = [x for nest in nests for x in (nest.values() if isinstance(nest, dict) else nest)]
    raise ValueError(TOO_DEEP)
