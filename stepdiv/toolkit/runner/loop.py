"""Works through a job batch by batch, saving each, so that a run can stop and go on."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stepdiv.toolkit.data.problems import Problem
from stepdiv.toolkit.runner import checkpoint
from stepdiv.toolkit.runner.batches import Halving, Work, cut
from stepdiv.toolkit.runner.job import Job
from stepdiv.toolkit.runner.matching import stamp
from stepdiv.toolkit.runner.ranks import Alone
from stepdiv.toolkit.runner.run import Run, difference, opened, tally


@dataclass
class Summary:
    """Of the whole run, with what earlier commands and other ranks made."""

    traces: int
    right: int
    wrong: int
    skipped: list[str]


@dataclass
class Loop:
    job: Job
    batch_size: int
    team: Alone
    note: Callable[[str], None]
    advance: Callable[[int, int], None]
    """Is told how many problems all ranks have dealt with, and how many there are."""

    def fill(self, path: Path) -> Summary | None:
        """Make the traces that the folder lacks. Only rank 0 gets the summary."""
        read, settings = self.job.read(), self.job.settings()
        self._agree(
            "job",
            settings
            | {"checksum of the rows": stamp(read.problems), "batch_size": self.batch_size},
        )
        with opened(path, settings, self.team) as run:
            done, counts = list[bool](), Counter[str]()
            if self.team.rank == 0:
                done, counts = self._survey(run, read.problems)
                self.note(read.columns)
                for fault in read.faults:
                    self.note(f"skipped {fault}")
            keys = [[problem.group, problem.sample] for problem in read.problems]
            done, keys = self.team.from_leader("done", [done, keys])
            for problem, key in zip(read.problems, keys, strict=True):
                problem.group, problem.sample = key
            reports = self._work_through(run, read.problems, done)
        if self.team.rank:
            return None
        for made, _ in reports:
            counts.update(made)
        faults = read.faults + [why for _, why in sorted(x for _, own in reports for x in own)]
        if not counts["traces"]:
            raise ValueError(f"no row of {self.job.source} could be used; {faults[0]}")
        return Summary(counts["traces"], counts["right"], counts["wrong"], faults)

    def _agree(self, name: str, ours: dict[str, Any]) -> None:
        ours = json.loads(json.dumps(ours))
        if sides := difference(self.team.from_first(name, ours), ours):
            raise ValueError(
                f"another rank has {sides[0]}, and rank {self.team.rank} has {sides[1]}; "
                "every machine needs the same command, file and model"
            )

    def _survey(self, run: Run, problems: Sequence[Problem]) -> tuple[list[bool], Counter[str]]:
        def unlimited() -> list[Problem]:
            more = replace(self.job, limit=None).read().problems if self.job.limit else []
            stamp(more)
            return more

        if Path(self.job.setup.model).is_dir():  # so there is no need to load it first
            run.check_files(checkpoint.checksums(self.job.setup))
        return run.survey(problems, unlimited)

    def _start(self, run: Run) -> Work:
        setup = replace(self.job.setup, device=self.team.device(self.job.setup.device))
        if self.team.rank == 0:
            ranks = f" on {self.team.size} ranks" if self.team.size > 1 else ""
            self.note(f"loading {setup.model}{ranks}")
        engine = setup.start()
        model = {"dtype": engine.dtype} | checkpoint.checksums(setup)
        self._agree("model", model)
        run.bind(model)
        return self.job.work(engine)

    def _work_through(self, run: Run, problems: Sequence[Problem], done: list[bool]) -> list[Any]:
        """On rank 0, each rank's tally, and its faults with their places."""
        batches = cut([place for place, saved in enumerate(done) if not saved], self.batch_size)
        before, made, faults = sum(done), Counter[str](), []

        def count(more: int = 0) -> None:
            self.advance(before + self.team.add("dealt with", more), len(problems))

        if self.team.rank < len(batches):
            halving = Halving(self._start(run), problems, self.batch_size)
            count()
            for turn in self.team.turns(len(batches)):
                for places, result in halving(batches[turn]):
                    if isinstance(result, str):
                        self.note(f"skipped {result}")
                        faults.append([places[0], result])
                    else:
                        run.add(places[0], result)
                        made.update(tally(result))
                    count(len(places))
        reports = self.team.gather("report", [made, faults], count)
        if batches and self.team.rank == 0:
            count()
        return reports
