"""
Keeps a second command out of a run folder.

Every rank of a command holds a shared lock on one file, and a new command needs that lock alone. So
it also stays out while a stray rank of a killed command is still writing. The system frees the lock
of a process that dies, so none is ever stale.
"""

import fcntl
import os
import secrets
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

LOCK = ".stepdiv-lock"


def _locked(file: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # as on Lustre, unless it is mounted with `flock`
        warnings.warn(
            f"{Path(file.name).parent} cannot be locked; start only one command on it", stacklevel=1
        )
    return True


def _holder(folder: Path) -> str:
    with suppress(FileNotFoundError):
        return (folder / LOCK).read_text()
    return ""


def _in_use(folder: Path) -> OSError:
    holder = _holder(folder).partition("\n")[0] or "just now"
    return OSError(
        f"{folder} is in use by another command (started {holder}); "
        "wait until all its ranks have ended, or choose another folder"
    )


@contextmanager
def _opened(folder: Path) -> Iterator[IO[bytes]]:
    with (folder / LOCK).open("a+b", buffering=0) as file:
        try:
            yield file
        finally:
            with suppress(OSError):  # the last to leave removes the file
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(file.fileno()), (folder / LOCK).stat()):
                    (folder / LOCK).unlink()


@contextmanager
def taking(folder: Path) -> Iterator[str]:
    """Hold the folder for a new command. Gives the name by which its other ranks join."""
    name = f"as process {os.getpid()} on {socket.gethostname()}\n{secrets.token_hex(8)}"
    with _opened(folder) as file:
        if not _locked(file, fcntl.LOCK_EX):
            raise _in_use(folder)
        file.truncate(0)
        file.write(name.encode())
        os.fsync(file.fileno())
        if not _locked(file, fcntl.LOCK_SH) or _holder(folder) != name:
            raise _in_use(folder)
        yield name


@contextmanager
def joining(folder: Path, name: str) -> Iterator[None]:
    if _holder(folder) != name:
        raise OSError(
            f"{folder} on {socket.gethostname()} is not the folder that rank 0 holds; "
            "a run folder must be on a file system that all the machines share"
        )
    with _opened(folder) as file:
        if not _locked(file, fcntl.LOCK_SH) or _holder(folder) != name:
            raise _in_use(folder)
        yield
