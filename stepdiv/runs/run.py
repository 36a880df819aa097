"""A run folder while a command works on it: what it holds, and whether this command may add."""

import functools
import json
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from stepdiv.runs import lock
from stepdiv.runs.problems import Problem
from stepdiv.runs.ranks import Alone
from stepdiv.trace import folder
from stepdiv.trace.storage import load, save
from stepdiv.trace.trace import Trace

_CHECKSUM = "row_checksum"
_BEFORE_THEY_WERE_RECORDED = {"engine": "transformers"}


def _as_text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def stamp(problems: Sequence[Problem]) -> int:
    """Put each row's checksum in its meta, which its trace keeps. Gives one of them all."""
    whole = 0
    for problem in problems:
        problem.meta.pop(_CHECKSUM, None)
        own = zlib.crc32(_as_text([problem.meta, problem.response, problem.correct]).encode())
        problem.meta[_CHECKSUM] = own
        whole = zlib.crc32(f"{problem.group} {problem.sample} {own}".encode(), whole)
    return whole


def _earliest_checksum(problem: Problem) -> int:
    """That of the first runs, which left out the row's other columns."""
    inputs = [problem.question, problem.response, problem.grader.reference, problem.correct]
    return zlib.crc32(json.dumps(inputs, default=str).encode())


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
            self._check(_BEFORE_THEY_WERE_RECORDED | folder.read_manifest(path), self._settings)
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
        Which of these stamped problems are done, and a tally of the run.

        `unlimited` gives those of the whole file, in case the run has gone beyond --limit.
        """
        rows = {(problem.group, problem.sample): problem for problem in problems}
        done: set[tuple[Any, int]] = set()
        counts: Counter[str] = Counter()
        whole = functools.cache(lambda: {(p.group, p.sample): p for p in unlimited()})
        strays = []
        for shard in folder.shards(self.path):
            traces = load(shard)
            counts.update(tally(traces))
            for trace in traces:
                key: Any = trace.group, trace.sample
                if problem := rows.get(key) or whole().get(key):
                    self._check_row(trace, problem)
                else:
                    strays.append(f"sample {trace.sample} of problem {trace.group!r}")
                done.add(key)
        if strays:
            warnings.warn(
                f"{self.path} holds {len(strays)} traces that this command would not make, such as "
                f"{strays[0]}: its row is gone or unusable, or --samples is lower. They are kept.",
                stacklevel=1,
            )
        return [(problem.group, problem.sample) in done for problem in problems], counts

    def _check_row(self, trace: Trace, problem: Problem) -> None:
        before, now = trace.meta, problem.meta
        stored = before.get(_CHECKSUM)
        if stored != now[_CHECKSUM] and stored != _earliest_checksum(problem):
            names = [n for n in now | before if _as_text(before.get(n)) != _as_text(now.get(n))]
            what = ", ".join(n for n in names if n != _CHECKSUM) or "response or label"
            raise ValueError(
                f"{problem.place} has changed since {self.path} was made (its {what}); "
                "choose another folder"
            )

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
