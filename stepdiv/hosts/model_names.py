"""What a model's name stands for: a folder, a GGUF file, or either of those on the Hub."""

import errno
import os
import re
from pathlib import Path

_ON_THE_HUB = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*|(?:\w[\w.-]*/){2,}[\w.-]+\.gguf", re.I)


def check_name(name: str) -> None:
    """What may be a mistyped path is never sent to the Hub."""
    path = Path(name)
    if path.exists():
        return
    in_a_folder = len(path.parts) > 1 and Path(path.parts[0]).is_dir()
    lone_file = path.suffix.lower() == ".gguf" and len(path.parts) < 3
    if in_a_folder or lone_file or not _ON_THE_HUB.fullmatch(name):
        advice = "a model on the Hub is given as OWNER/NAME, or OWNER/NAME/FILE.gguf"
        raise FileNotFoundError(errno.ENOENT, f"{os.strerror(errno.ENOENT)} ({advice})", name)


def gguf_parts(name: str) -> tuple[str, str | None]:
    """The folder or repository, and the GGUF file in it if the name is one's."""
    path = Path(name)
    if path.suffix.lower() != ".gguf" or path.is_dir():
        return name, None
    if path.exists():
        return str(path.parent), path.name
    return "/".join(path.parts[:2]), "/".join(path.parts[2:])
