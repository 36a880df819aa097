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
from stepdiv.toolkit.runs.run_config import ENGINE_ARG, engine_settings

_BEFORE_THEY_WERE_RECORDED = {"engine": "transformers"}
_ALIKE_IN_REPLIES = ("model", "sampling")


def difference(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    """Each side's values where they differ, in words; nothing if they are the same."""
    names = [name for name in {**a, **b} if a.get(name) != b.get(name)][:5]
    return [", ".join(f"{n}={side.get(n)!r}" for n in names) for side in (a, b) if names]


def _without_keys(stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 stored a key that came as an --engine-arg. What matches `now` holds none."""
    suspects = [
        name for name in stored if name.startswith(ENGINE_ARG) and stored[name] != now.get(name)
    ]
    cleaned = engine_settings({name.removeprefix(ENGINE_ARG): stored[name] for name in suspects})
    return {name: x for name, x in stored.items() if name not in suspects} | cleaned


class RunFolder:
    """The manifest is written with the first batch, so a command that made nothing binds nobody."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self._settings = path, json.loads(json.dumps(settings))
        self._model: dict[str, Any] = {}
        self._recorded = True
        self.counts = Counter[str]()
        """Of the traces that this process has read or added."""
        self.served: dict[str, list[Any]] = {name: [] for name in (*_ALIKE_IN_REPLIES, "top_k")}
        """The values that these settings have in the traces. A server, not the command, decides."""
        if any(path.glob("[!.]*")):
            stored = _BEFORE_THEY_WERE_RECORDED | folder.read_manifest(path)
            before = _without_keys(stored, self._settings)
            self._recorded = before == stored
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

    def check_reply(self, trace: Trace, ranks: Ranks) -> None:
        """A server may have loaded another model, or begun to refuse a sampling option."""
        for name in _ALIKE_IN_REPLIES:
            if (value := trace.settings.get(name)) is None:
                continue
            if not self.served[name]:
                self.served[name], self._recorded = (
                    [ranks.first_value(f"served {name}", value)],
                    False,
                )
            if value not in self.served[name]:
                raise ValueError(
                    f"the replies in {self.path} have the {name} {self.served[name][0]!r}, and the "
                    f"server's now have {value!r}; restore that, or choose another folder"
                )

    def saved_traces(self) -> Iterator[Trace]:
        """Only one shard is in memory at a time."""
        for traces in map(load, folder.shards(self.path)):
            self.counts += count_outcomes(traces)
            for name, values in self.served.items():
                for value in (trace.settings.get(name) for trace in traces):
                    if value is not None and value not in values:
                        values.append(value)
            yield from traces

    def add(self, place: int, traces: list[Trace]) -> None:
        try:
            if not self._recorded:
                parts = {"model": self._model}
                if self._settings.get("engine") == "server":  # for people: the traces have it too
                    parts["replies"] = {name: self.served[name] for name in _ALIKE_IN_REPLIES}
                folder.write_manifest(self.path, self._settings, **parts)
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
