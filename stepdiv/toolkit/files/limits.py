"""The limits on size that every input format keeps."""

from pathlib import Path
from typing import Any

LARGEST_FILE = 2_000_000_000  # bytes
LARGEST_ROW = 20_000_000  # characters
# OpenAI writes about 300 million for 128,000 tokens with the top 20.
LARGEST_REPLY = 1_000_000_000  # characters in a line of a log
DEEPEST = 100  # levels of lists and objects
_JSON_NESTS = {dict, list}

TOO_DEEP = f"it is nested deeper than the limit of {DEEPEST} levels"


def too_long(limit: int = LARGEST_ROW) -> str:
    return f"it is over the limit of {limit:,} characters for a row"


def check_size(path: Path, size: int, limit: int = LARGEST_FILE, unit: str = "bytes") -> None:
    if size > limit:
        raise ValueError(f"{path} is over the limit of {limit:,} {unit}; split it into parts")


def is_too_deep(parsed: dict[str, Any]) -> bool:
    """For JSON whose size is known: on a long reply it is quicker than `measure`."""
    nests: list[Any] = [parsed]
    for _ in range(DEEPEST):
        insides = (nest.values() if type(nest) is dict else nest for nest in nests)
        if not (nests := [x for inside in insides for x in inside if type(x) in _JSON_NESTS]):
            return False
    return True


def measure(value: Any) -> int:
    """Its characters, with one more for each value. A ValueError says if it is past a limit."""
    size, level = 0, [value]
    for _ in range(DEEPEST + 1):
        size += len(level) + sum(len(x) for x in level if isinstance(x, str | bytes))
        if size > LARGEST_ROW:
            raise ValueError(too_long())
        nests = [x for x in level if isinstance(x, dict | list | tuple)]
        if not nests:
            return size
        level = [x for nest in nests for x in (nest.values() if isinstance(nest, dict) else nest)]
    raise ValueError(TOO_DEEP)
