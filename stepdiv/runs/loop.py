"""Works through problems batch by batch, saving each, so that a run can stop and go on."""

import json
import secrets
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from stepdiv.runs.problems import Problem
from stepdiv.trace import folder
from stepdiv.trace.storage import load, save
from stepdiv.trace.trace import Trace

Work = Callable[[Sequence[Problem]], list[Trace]]

_FINGERPRINT = "row_checksum"


def _fingerprint(problem: Problem) -> int:
    inputs = [problem.meta, problem.response, problem.correct]
    return zlib.crc32(json.dumps(inputs, sort_keys=True, default=str).encode())


class Run:
    """A run folder. It is made when the first batch is saved."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self._settings = path, json.loads(json.dumps(settings))
        self._done: dict[tuple[Any, int], Any] = {}
        self.labels: list[bool | None] = []
        self._shards = 0
        if path.is_file():
            raise ValueError(f"{path} is a file, and a run is a folder; choose another name")
        if not path.exists() or not any(path.glob("[!.]*")):
            return
        before = {"engine": "transformers"} | folder.read_manifest(path)
        for name in before | self._settings:
            if before.get(name) != self._settings.get(name):
                raise ValueError(
                    f"{path} was made with {name}={before.get(name)!r}, and this command has "
                    f"{name}={self._settings.get(name)!r}; choose another folder"
                )
        for shard in folder.shards(path):
            self._note(load(shard))

    def _note(self, traces: list[Trace]) -> None:
        self._done |= {(t.group, t.sample): t.meta.get(_FINGERPRINT) for t in traces}
        self.labels += [trace.label for trace in traces]
        self._shards += 1

    def still_to_do(self, problems: Sequence[Problem]) -> list[Problem]:
        for problem in problems:
            problem.meta.pop(_FINGERPRINT, None)
            problem.meta[_FINGERPRINT] = own = _fingerprint(problem)
            if self._done.get((problem.group, problem.sample), own) != own:
                raise ValueError(
                    f"{problem.place} has changed since {self.path} was made; choose another folder"
                )
        return [p for p in problems if (p.group, p.sample) not in self._done]

    def _add(self, traces: list[Trace]) -> None:
        if not self._shards:
            self.path.mkdir(parents=True, exist_ok=True)
            folder.write_manifest(self.path, self._settings)
        save(traces, self.path / f"shard-{self._shards:08}-{secrets.token_hex(4)}.safetensors")
        self._note(traces)

    def work_through(
        self, problems: Sequence[Problem], work: Work, batch_size: int
    ) -> Iterator[tuple[int, str | None]]:
        """Yields how many problems were just dealt with, and the fault if one was skipped."""
        for start in range(0, len(problems), batch_size):
            batch = problems[start : start + batch_size]
            try:
                traces = work(batch)
            except (TypeError, ValueError) as error:
                if len(batch) > 1:  # find the bad row, so that it does not cost the others
                    yield from self.work_through(batch, work, len(batch) // 2)
                else:
                    yield 1, f"{batch[0].place}: {error}"
            else:
                self._add(traces)
                yield len(batch), None
