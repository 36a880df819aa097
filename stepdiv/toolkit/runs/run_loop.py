"""Works through a file batch by batch, saving each, so that a run can stop and resume."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepdiv.core.scoring import Tokenized
from stepdiv.core.trace import Trace, folder, load
from stepdiv.toolkit.files.problems import Problem, Problems
from stepdiv.toolkit.runs.batching import AdaptiveBatcher, split_into_batches
from stepdiv.toolkit.runs.engine_server import ServerEngine
from stepdiv.toolkit.runs.fingerprint import checksums
from stepdiv.toolkit.runs.outcomes import Summary
from stepdiv.toolkit.runs.pipeline import Pipeline, messages_for
from stepdiv.toolkit.runs.ranks import Ranks
from stepdiv.toolkit.runs.resume import add_checksums, find_done
from stepdiv.toolkit.runs.run_config import RunConfig
from stepdiv.toolkit.runs.run_folder import RunFolder, difference, opened
from stepdiv.toolkit.runs.server_batches import Keep, ServerBatcher

if TYPE_CHECKING:  # scikit-learn is slow to import
    from stepdiv.toolkit.runs.settling import Settling


class IncompleteRun(OSError):
    """Every row was tried, and the server failed on some."""

    def __init__(self, outages: list[str], summary: Summary) -> None:
        super().__init__(
            f"the run is incomplete, as the server failed on {len(outages)} of its requests "
            f"({outages[0]}); the same command asks for them again"
        )
        self.summary = summary


@dataclass
class RunLoop:
    config: RunConfig
    batch_size: int
    ranks: Ranks
    note: Callable[[str], None]
    advance: Callable[[int, int], None]
    """Is told how many problems all ranks have dealt with, and how many there are."""
    settling: "Settling | None" = None
    samples: int = 1

    def fill(
        self, path: Path, read: Callable[..., Problems], limit: int | None = None
    ) -> Summary | None:
        """Make the traces that the folder lacks of `read(limit=limit)`. Rank 0 gets the summary."""
        if self.config.device_map is not None and self.ranks.local_size > 1:
            raise ValueError(
                f"--device-map would put {self.ranks.local_size} copies of the model on this "
                "machine's devices; run without torchrun, or with --nproc-per-node 1"
            )
        file, settings = read(limit=limit), self.config.settings()
        problems, done = file.problems, list[bool]()
        file.check_gradable()
        shared = {"checksum of the rows": add_checksums(problems), "batch_size": self.batch_size}
        self._agree("command", settings | shared)

        def past_limit() -> list[Problem]:
            return read(limit=None).problems[len(problems) :] if limit else []

        with opened(path, settings, self.ranks) as run:
            if self.ranks.rank == 0:
                # Local files can be checked without loading the model first.
                if Path(self.config.model).exists() and not self.config.base_url:
                    run.check_files(checksums(self.config))
                done = find_done(path, run.saved_traces(), problems, past_limit)
                self.note(file.columns)
                if not isinstance(problems[0].response, Tokenized):  # which has its own prompt
                    self.note(self._described(problems[0]))
                for fault in file.faults:
                    self.note(f"skipped {fault}")
            keys = [[problem.group, problem.sample] for problem in problems]
            if self.settling:  # before any rank adds to the run
                self.settling.count(t for shard in folder.shards(path) for t in load(shard))
                self.ranks.gather("counted", None, lambda: None)
            done, keys, run.served = self.ranks.broadcast("done", [done, keys, run.served])
            for problem, key in zip(problems, keys, strict=True):
                problem.group, problem.sample = key
            reports = self._work_through(run, problems, done)
        if self.ranks.rank:
            return None
        counts = sum((Counter(report["counts"]) for report in reports), Counter[str]())
        placed = sorted(fault for report in reports for fault in report["faults"])
        faults = file.faults + [why for _, why in placed]
        if outages := [why for report in reports for why in report["outages"]]:
            raise IncompleteRun(outages, Summary.of(counts, faults))
        if not counts:
            raise ValueError(f"no row could be used; {faults[0]}")
        return Summary.of(counts, faults)

    def _described(self, problem: Problem) -> str:
        prompt = "\n".join(
            f"{m.get('role')}: {m.get('content')}" for m in messages_for(problem, self.config)
        )
        shown = prompt if len(prompt) < 1000 else f"{prompt[:500]} … {prompt[-500:]}"
        return f"first prompt: {shown}\nits reference: {problem.grader.reference!s:.200}"

    def _agree(self, name: str, ours: dict[str, Any]) -> None:
        ours = json.loads(json.dumps(ours))
        if sides := difference(self.ranks.first_value(name, ours), ours):
            raise ValueError(
                f"another rank has {sides[0]}, and rank {self.ranks.rank} has {sides[1]}; "
                "every machine needs the same command, file and model"
            )

    def _load_model(self, run: RunFolder) -> Pipeline:
        config = self.config
        if config.device_map is None and not config.base_url:
            config = replace(config, device=self.ranks.device(config.device))
        if self.ranks.rank == 0:
            ranks = f" on {self.ranks.size} ranks" if self.ranks.size > 1 else ""
            self.note(f"{'asking' if config.base_url else 'loading'} {config.model}{ranks}")
        engine = config.start_engine()
        model = {"dtype": engine.dtype} | checksums(config)
        self._agree("model", model)
        run.check_model(model)
        return Pipeline(config, engine)

    def _start(
        self, run: RunFolder, problems: Sequence[Problem], keep: Keep, outages: list[str]
    ) -> Callable[[list[int]], None]:
        """Loads the model, and gives what works through a batch."""
        pipeline = self._load_model(run)
        if self.config.base_url and isinstance(server := pipeline.engine, ServerEngine):
            if run.served["top_k"]:
                server.allow_fewer_logprobs(max(run.served["top_k"]))
            check = functools.partial(run.check_reply, ranks=self.ranks)
            return ServerBatcher(pipeline, server, problems, check, keep, outages)
        batcher = AdaptiveBatcher(pipeline, problems, self.batch_size)

        def work(batch: list[int]) -> None:
            for part, result in batcher(batch):
                keep(part, result)

        return work

    def _work_through(
        self, run: RunFolder, problems: Sequence[Problem], done: list[bool]
    ) -> list[Any]:
        """On rank 0, each rank's counts, its faults with their places, and its outages."""
        places = [place for place, saved in enumerate(done) if not saved]
        size, settling = self.batch_size, self.settling
        faults, outages = list[tuple[int, str]](), list[str]()
        if settling:  # a problem's samples share a batch, and are drawn in turn
            places, size = [x for x in places if settling.needs(problems[x])], size * self.samples
        batches = split_into_batches(places, size)

        def count(more: int = 0) -> None:
            left = len(places) - self.ranks.add("dealt with", more)
            self.advance(len(problems) - left, len(problems))

        def keep(part: list[int], result: list[Trace] | str) -> None:
            if isinstance(result, str):
                self.note(f"skipped {result}")
                faults.append((part[0], result))
            else:
                run.add(part[0], result)
                if settling:
                    settling.count(result)
            count(len(part))

        if self.ranks.rank < len(batches):
            work = self._start(run, problems, keep, outages)
            count()
            # Each batch goes to the first rank that is free for it.
            while (taken := self.ranks.add("batches taken", 1)) <= len(batches):
                batch, dealt_with = batches[taken - 1], 0
                for part in settling.rounds(problems, batch) if settling else [batch]:
                    work(part)
                    dealt_with += len(part)
                if dealt_with < len(batch):
                    count(len(batch) - dealt_with)
        report = {"counts": run.counts, "faults": faults, "outages": outages}
        reports = self.ranks.gather("report", report, count)
        if batches and self.ranks.rank == 0:
            count()
        return reports
