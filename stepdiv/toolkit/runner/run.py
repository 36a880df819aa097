"""A run folder while a command works on it: what it holds, and whether this command may add."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from stepdiv.core.trace import folder
from stepdiv.core.trace.storage import load, save
from stepdiv.core.trace.trace import Trace
from stepdiv.toolkit.data.problems import Problem
from stepdiv.toolkit.runner import lock
from stepdiv.toolkit.runner.matching import Matching
from stepdiv.toolkit.runner.ranks import Alone

_BEFORE_THEY_WERE_RECORDED = {"engine": "transformers"}


def difference(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    """Each side's values where they differ, in words; nothing if they are the same."""
    names = [name for name in {**a, **b} if a.get(name) != b.get(name)][:5]
    return [", ".join(f"{n}={side.get(n)!r}" for n in names) for side in (a, b) if names]


def tally(traces: Sequence[Trace]) -> Counter[str]:
    labels = [trace.label for trace in traces]
    return Counter(traces=len(labels), right=labels.count(True), wrong=labels.count(False))


class Run:
    """The manifest is written with the first batch, so a command that made nothing binds nobody."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self._settings = path, json.loads(json.dumps(settings))
        self._model: dict[str, Any] = {}
        self._recorded = True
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

    def bind(self, model: dict[str, str]) -> None:
        """`model` has the "dtype" that the model runs in, and its files' checksums by name."""
        if self._model:
            self._check(self._model, model)
        else:
            self._model, self._recorded = model, False

    def survey(
        self, problems: Sequence[Problem], unlimited: Callable[[], Sequence[Problem]]
    ) -> tuple[list[bool], Counter[str]]:
        """
        Which of these stamped problems are done, and a tally of the run. It may change their keys.

        `unlimited` gives those of the whole file, in case the run has gone beyond --limit.
        """
        matching, counts = Matching(self.path, problems), Counter[str]()
        for shard in folder.shards(self.path):
            traces = load(shard)
            counts.update(tally(traces))
            matching.note(traces)
        return matching.settle(unlimited), counts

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


def _remove_if_empty(path: Path) -> None:
    with suppress(OSError):
        path.rmdir()


@contextmanager
def opened(path: Path, settings: dict[str, Any], team: Alone) -> Iterator[Run]:
    """The run, held by this command's ranks and by nobody else."""
    with ExitStack() as held:
        if team.rank:
            held.enter_context(lock.joining(path, team.from_leader("lock", None)))
            team.gather("joined", True)
            yield Run(path, settings)
            return
        if path.is_file():
            raise ValueError(f"{path} is a file, and a run is a folder; choose another name")
        if not path.exists():
            path.mkdir(parents=True, exist_ok=True)
            held.callback(_remove_if_empty, path)
        name = held.enter_context(lock.taking(path))
        run = Run(path, settings)
        for draft in path.glob(f".{'[0-9a-f]' * 16}.partial"):  # of a process killed as it wrote
            draft.unlink()
        team.from_leader("lock", name)
        team.gather("joined", True)
        yield run
