"""A run folder while a command works on it: what it holds, and whether this command may add."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stepdiv import Trace, load, save
from stepdiv.core.trace import folder
from stepdiv.toolkit.runs.lock import holding
from stepdiv.toolkit.runs.outcomes import count_outcomes
from stepdiv.toolkit.runs.ranks import Ranks

_BEFORE_THEY_WERE_RECORDED = {"engine": "transformers"}


def difference(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    """Each side's values where they differ, in words; nothing if they are the same."""
    names = [name for name in {**a, **b} if a.get(name) != b.get(name)][:5]
    return [", ".join(f"{n}={side.get(n)!r}" for n in names) for side in (a, b) if names]


class RunFolder:
    """The manifest is written with the first batch, so a command that made nothing binds nobody."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self._settings = path, json.loads(json.dumps(settings))
        self._model: dict[str, Any] = {}
        self._recorded = True
        self.counts = Counter[str]()
        """Of the traces that this process has read or added."""
        if any(path.glob("[!.]*")):
            before = _BEFORE_THEY_WERE_RECORDED | folder.read_manifest(path)
            if Path(str(before.get("model"))) == Path(str(settings.get("model"))):
                self._settings["model"] = before.get("model")  # "m", "m/" and "./m" are one
            self._check(before, self._settings)
            self._model = folder.read_manifest(path, "model")

    def _check(self, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        if sides := difference(before, now):
            raise ValueError(
                f"{self.path} was made with {sides[0]}, and this command has {sides[1]}; "
                "choose another folder"
            )

    def check_files(self, files: Mapping[str, str]) -> None:
        if self._model:
            self._check({name: x for name, x in self._model.items() if name != "dtype"}, files)

    def check_model(self, model: dict[str, str]) -> None:
        """`model` has the "dtype" that the model runs in, and its files' checksums by name."""
        if self._model:
            self._check(self._model, model)
        else:
            self._model, self._recorded = model, False

    def saved_traces(self) -> Iterator[Trace]:
        """Only one shard is in memory at a time."""
        for traces in map(load, folder.shards(self.path)):
            self.counts += count_outcomes(traces)
            yield from traces

    def add(self, place: int, traces: list[Trace]) -> None:
        try:
            if not self._recorded:
                folder.write_manifest(self.path, self._settings, model=self._model)
                self._recorded = True
            save(traces, folder.new_shard(self.path, place))
        except OSError as error:
            raise OSError(
                f"cannot save a batch in {self.path}: {error.strerror or error}. "
                "The saved batches are whole, and the same command goes on from them"
            ) from None
        self.counts += count_outcomes(traces)


@contextmanager
def opened(path: Path, settings: dict[str, Any], ranks: Ranks) -> Iterator[RunFolder]:
    """The run, held by this command's ranks and by nobody else."""
    if path.is_file():
        raise ValueError(f"{path} is a file, and a run is a folder; choose another name")
    if is_new := ranks.rank == 0 and not path.exists():
        path.mkdir(parents=True, exist_ok=True)
    try:
        with holding(path, ranks):
            run = RunFolder(path, settings)
            if ranks.rank == 0:  # the others wait for its word before they write
                for draft in path.glob(f".{'[0-9a-f]' * 16}.partial"):  # of a killed process
                    draft.unlink()
            yield run
    finally:
        if is_new:
            with suppress(OSError):  # unless it is empty
                path.rmdir()
