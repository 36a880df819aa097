"""
Keeps a second command out of a run folder.

Each rank locks a file of its own there, and a new command goes on only if nobody else holds one. So
it also stays out while a stray rank of a killed command is still writing. The system frees the lock
of a process that dies, so none is ever stale.
"""

import os
import secrets
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from stepdiv.toolkit.runs.ranks import Ranks


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = FileLock(path, blocking=False, fallback_to_soft=False)  # a soft lock outlives a kill
    try:
        lock.acquire()
    except Timeout:
        raise OSError(
            f"{path.parent} is in use by another command, which holds {path.name}; "
            "wait until all its ranks have ended, or choose another folder"
        ) from None
    except OSError:  # as on Lustre, unless it is mounted with `flock`
        warnings.warn(f"{path.parent} cannot be locked; start only one command on it", stacklevel=1)
        path.touch()
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            path.unlink()


@contextmanager
def holding(folder: Path, ranks: Ranks) -> Iterator[None]:
    """Every rank calls this. Rank 0 goes on only once they all hold their locks."""
    host = socket.gethostname()
    own = folder / f".stepdiv-lock-{host}-pid{os.getpid()}-{secrets.token_hex(4)}"
    if ranks.rank and not (folder / ranks.broadcast("lock", None)).exists():
        raise OSError(
            f"{folder} on {host} is not the folder that rank 0 holds; "
            "a run folder must be on a file system that all the machines share"
        )
    with _locked(own):
        if ranks.rank == 0:
            for other in set(folder.glob(".stepdiv-lock*")) - {own}:
                with _locked(other):  # which clears one that a dead process left
                    pass
            ranks.broadcast("lock", own.name)
        ranks.gather("locked", True)
        yield
