"""What a command asks for: which problems, and how their traces are made."""

import functools
from dataclasses import asdict, dataclass
from typing import Any

from stepdiv.toolkit.data.problems import Problems, read_problems
from stepdiv.toolkit.runner.batches import Work
from stepdiv.toolkit.runner.engine import Engine, Sampling, Setup


@dataclass(frozen=True)
class Job:
    source: str
    columns: dict[str, str | None]
    setup: Setup
    wording: dict[str, Any]
    """How `Solver` makes a prompt of a question."""
    sampling: Sampling | None
    """None if the file holds the responses."""
    limit: int | None = None
    split: str | None = None
    samples: int = 1
    seed: int = 0

    def read(self) -> Problems:
        read = read_problems(
            self.source,
            self.columns,
            scoring=self.sampling is None,
            samples=self.samples,
            limit=self.limit,
            split=self.split,
        )
        read.check_gradable()
        return read

    def settings(self) -> dict[str, Any]:
        """All that a trace depends on, but for its row and the model's files."""
        settings = self.setup.settings() | self.wording
        if self.sampling is None:
            return {"command": "score"} | settings
        decoding = asdict(self.sampling) | {"num_beams": 1, "seed": self.seed}
        return {"command": "generate"} | settings | decoding

    def work(self, engine: Engine) -> Work:
        from stepdiv.toolkit.runner.solver import Solver

        setup = self.setup
        solver = Solver(engine, tracking=setup.tracking, probes=setup.probes, **self.wording)
        if self.sampling is None:
            return solver.score
        return functools.partial(solver.generate, sampling=self.sampling, seed=self.seed)
