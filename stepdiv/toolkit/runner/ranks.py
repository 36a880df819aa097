"""
The processes that share one command: one alone, or the ranks that torchrun started.

Ranks pass a few small values through torchrun's key-value store, and traces only through the run
folder. There is no process group, so no rank waits for a slower one between batches.
"""

import itertools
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


class Alone:
    """One process. `Team` has the same methods for several."""

    rank, size = 0, 1

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def add(self, name: str, amount: int) -> int:
        """Add to a count that all ranks share, and give its new value."""
        self._counts[name] = self._counts.get(name, 0) + amount
        return self._counts[name]

    def from_leader(self, name: str, value: Any) -> Any:
        """Rank 0's value."""
        return value

    def from_first(self, name: str, value: Any) -> Any:
        """The value of the rank that got here first."""
        return value

    def gather(
        self, name: str, value: Any, meanwhile: Callable[[], None] = lambda: None
    ) -> list[Any]:
        """On rank 0, every rank's value. The others do not wait, and get none."""
        return [value]

    def device(self, asked: str | None) -> str | None:
        return asked

    def turns(self, count: int) -> Iterator[int]:
        """Each number below `count` goes to the first rank that is free for it."""
        taken = (self.add("turn", 1) - 1 for _ in itertools.count())
        return itertools.takewhile(lambda turn: turn < count, taken)


class Team(Alone):
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        name = _answer(store, size) if rank == 0 else _ask(store, rank)
        self._store = distributed.PrefixStore(name, store)

    def add(self, name: str, amount: int) -> int:
        self._stop_if_one_failed()
        return self._store.add(name, amount)

    def from_leader(self, name: str, value: Any) -> Any:
        if self.rank == 0:
            self._put(name, value)
        return self._wait_for(name, 0)

    def from_first(self, name: str, value: Any) -> Any:
        return json.loads(self._store.compare_set(name, "", json.dumps(value)))

    def gather(
        self, name: str, value: Any, meanwhile: Callable[[], None] = lambda: None
    ) -> list[Any]:
        self._put(name, value)
        return [self._wait_for(name, r, meanwhile) for r in range(self.size) if self.rank == 0]

    def device(self, asked: str | None) -> str | None:
        found = torch.accelerator.current_accelerator()
        index, here = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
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
    def present(self) -> Iterator[None]:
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
                self.from_first("failure", f"rank {self.rank} stopped: {why}")
            raise
        finally:
            left.set()
            heart.join(_BEAT)

    def _put(self, name: str, value: Any) -> None:
        self._store.set(f"{name}/{self.rank}", zlib.compress(json.dumps(value).encode()))

    def _stop_if_one_failed(self) -> None:
        if self._store.check(["failure"]):
            raise OSError(json.loads(self._store.get("failure")))

    def _wait_for(self, name: str, rank: int, meanwhile: Callable[[], None] = lambda: None) -> Any:
        """A batch may take hours, so this waits for as long as that rank is alive."""
        beats, heard = 0, time.monotonic()
        while not self._store.check([f"{name}/{rank}"]):
            if beats != (beats := self.add(f"beats/{rank}", 0)):
                heard = time.monotonic()
            elif time.monotonic() - heard > _SILENCE:
                raise TimeoutError(
                    f"rank {rank} has been silent for {_SILENCE} s; the same command goes on"
                )
            meanwhile()
            time.sleep(_POLL)
        return json.loads(zlib.decompress(self._store.get(f"{name}/{rank}")))


# When torchrun restarts its ranks, the store may still hold the last attempt's keys. So rank 0
# names each attempt, and a rank learns the name as the answer to a question never asked before.


def _until(done: Callable[[], bool], whom: str) -> None:
    deadline = time.monotonic() + _TO_ARRIVE
    while not done():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{whom} did not start within {_TO_ARRIVE} s")
        time.sleep(_POLL)


def _answer(store: Any, size: int) -> str:
    name = secrets.token_hex(8)

    def all_know() -> bool:
        for key in (f"question/{rank}" for rank in range(1, size)):
            if store.check([key]):
                store.set(store.get(key).decode(), name)
        return store.add(f"{name}/arrived", 0) == size - 1

    _until(all_know, "some rank")
    return name


def _ask(store: Any, rank: int) -> str:
    question = secrets.token_hex(8)
    store.set(f"question/{rank}", question)
    _until(lambda: store.check([question]), "rank 0")
    name = store.get(question).decode()
    store.add(f"{name}/arrived", 1)
    return name


@contextmanager
def assembled() -> Iterator[Alone]:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield Alone()
        return
    try:
        store, rank, size = next(distributed.rendezvous("env://"))
        # An engine that starts a process group of its own would look for that group's store here.
        os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        team = Team(distributed.PrefixStore("stepdiv", store), rank, size)
        with team.present():
            yield team
    except distributed.DistError as error:
        cause = str(error).partition("\n")[0]
        raise ConnectionError(f"torchrun is gone ({cause}); the same command goes on") from None
