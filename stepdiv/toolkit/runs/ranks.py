"""
The processes that share one command: one alone, or the ranks that torchrun started.

Ranks pass a few small values through torchrun's key-value store, and traces only through the run
folder. There is no process group, which would stop every rank when one dies, and would be in the
way of the one that vLLM starts.
"""

import json
import os
import secrets
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import distributed

_POLL, _BEAT, _SILENCE, _TO_ARRIVE = 0.05, 5, 120, 900  # seconds
_Callback = Callable[[], None] | None


class Ranks:
    """One process. `TorchrunRanks` has the same methods for several."""

    rank, size = 0, 1

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def add(self, name: str, amount: int) -> int:
        """Add to a count that all ranks share, and give its new value."""
        self._counts[name] = self._counts.get(name, 0) + amount
        return self._counts[name]

    def broadcast(self, name: str, value: Any) -> Any:
        """Rank 0's value."""
        return value

    def first_value(self, name: str, value: Any) -> Any:
        """The value of the rank that got here first."""
        return value

    def gather(self, name: str, value: Any, meanwhile: _Callback = None) -> list[Any]:
        """On rank 0, every rank's value. The others do not wait, and get none."""
        return [value]

    @property
    def local_size(self) -> int:
        """How many ranks this machine has."""
        return 1

    def device(self, asked: str | None) -> str | None:
        return asked


class Stage(Ranks):
    """The same ranks, with names of their own, for a command that fills several runs."""

    def __init__(self, ranks: Ranks, name: str) -> None:
        self._ranks, self._prefix = ranks, f"{name}/"
        self.rank, self.size = ranks.rank, ranks.size

    def add(self, name: str, amount: int) -> int:
        return self._ranks.add(self._prefix + name, amount)

    def broadcast(self, name: str, value: Any) -> Any:
        return self._ranks.broadcast(self._prefix + name, value)

    def first_value(self, name: str, value: Any) -> Any:
        return self._ranks.first_value(self._prefix + name, value)

    def gather(self, name: str, value: Any, meanwhile: _Callback = None) -> list[Any]:
        return self._ranks.gather(self._prefix + name, value, meanwhile)

    @property
    def local_size(self) -> int:
        return self._ranks.local_size

    def device(self, asked: str | None) -> str | None:
        return self._ranks.device(asked)


def _packed(value: Any) -> bytes:
    return zlib.compress(json.dumps(value).encode())


class TorchrunRanks(Ranks):
    def __init__(self, store: Any, rank: int, size: int) -> None:
        """
        When torchrun restarts its ranks, the store may still hold the last attempt's keys. So each
        rank posts a new random token, and rank 0 answers it with a prefix for this attempt's keys.
        """
        self.rank, self.size, self._store, self._patience = rank, size, store, _TO_ARRIVE
        token = secrets.token_hex(8)
        store.set(f"token/{rank}", token)

        def answer() -> None:
            for key in (f"token/{other}" for other in range(1, size)):
                if store.check([key]):
                    store.set(f"{store.get(key).decode()}/0", _packed(token))

        self._store = distributed.PrefixStore(self._wait_for(token, 0) if rank else token, store)
        self.gather("arrived", True, answer)
        self._patience = _SILENCE

    def add(self, name: str, amount: int) -> int:
        if self._store.check(["failure"]):
            raise OSError(json.loads(self._store.get("failure")))
        return self._store.add(name, amount)

    def broadcast(self, name: str, value: Any) -> Any:
        if self.rank == 0:
            self._store.set(f"{name}/{self.rank}", _packed(value))
        return self._wait_for(name, 0)

    def first_value(self, name: str, value: Any) -> Any:
        return json.loads(self._store.compare_set(name, "", json.dumps(value)))

    def gather(self, name: str, value: Any, meanwhile: _Callback = None) -> list[Any]:
        self._store.set(f"{name}/{self.rank}", _packed(value))
        return [self._wait_for(name, r, meanwhile) for r in range(self.size) if self.rank == 0]

    @property
    def local_size(self) -> int:
        return int(os.environ["LOCAL_WORLD_SIZE"])

    def device(self, asked: str | None) -> str | None:
        found = torch.accelerator.current_accelerator()
        index, here = int(os.environ["LOCAL_RANK"]), self.local_size
        count = torch.accelerator.device_count()
        if not found or not count or (asked or found.type).partition(":")[0] != found.type:
            return asked
        if here > count:
            raise ValueError(
                f"each rank needs a device, and this machine has {here} ranks and {count} of "
                f"type {found.type}; lower --nproc-per-node, or pass --device cpu"
            )
        if asked in (None, found.type):
            return f"{found.type}:{index}"
        if here > 1:
            raise ValueError(
                f"--device {asked} would put {here} ranks on one device; leave it out, and choose "
                "the devices with CUDA_VISIBLE_DEVICES"
            )
        return asked

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Show the others that this rank is alive, and tell them why if it fails."""
        left = threading.Event()

        def beat() -> None:
            with suppress(distributed.DistError):
                while not left.wait(_BEAT):
                    self._store.add(f"beats/{self.rank}", 1)

        heart = threading.Thread(target=beat, daemon=True)
        heart.start()
        try:
            yield
        except distributed.DistError:
            raise
        except BaseException as error:
            why = str(error) or type(error).__name__
            with suppress(distributed.DistError):
                self.first_value("failure", f"rank {self.rank} stopped: {why}")
            raise
        finally:
            left.set()
            heart.join(_BEAT)

    def _wait_for(self, name: str, rank: int, meanwhile: _Callback = None) -> Any:
        """A batch may take hours, so this waits for as long as that rank is alive."""
        beats, heard = 0, time.monotonic()
        while not self._store.check([f"{name}/{rank}"]):
            if beats != (beats := self.add(f"beats/{rank}", 0)):
                heard = time.monotonic()
            elif time.monotonic() - heard > self._patience:
                raise TimeoutError(
                    f"rank {rank} has been silent for {self._patience} s; the same command goes on"
                )
            if meanwhile:
                meanwhile()
            time.sleep(_POLL)
        return json.loads(zlib.decompress(self._store.get(f"{name}/{rank}")))


@contextmanager
def connected() -> Iterator[Ranks]:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield Ranks()
        return
    try:
        store, rank, size = next(distributed.rendezvous("env://"))
        # An engine that starts a process group of its own would look for that group's store here.
        os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        ranks = TorchrunRanks(distributed.PrefixStore("stepdiv", store), rank, size)
        with ranks.heartbeat():
            yield ranks
    except distributed.DistError as error:
        cause = str(error).partition("\n")[0]
        raise ConnectionError(f"torchrun is gone ({cause}); the same command goes on") from None
