"""Works through a batch at a server, and keeps every finished reply however the batch ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stepdiv import Trace
from stepdiv.hosts.client import Failure
from stepdiv.hosts.request_pool import interrupt_deferred
from stepdiv.toolkit.files.problems import Problem
from stepdiv.toolkit.runs.engine_server import ServerEngine
from stepdiv.toolkit.runs.pipeline import Pipeline

Keep = Callable[[list[int], list[Trace] | str], None]
"""Takes the places of some problems with their traces, or one place with its fault."""


@dataclass
class ServerBatcher:
    pipeline: Pipeline
    engine: ServerEngine
    problems: Sequence[Problem]
    check: Callable[[Trace], None]
    """Raises if a trace must not join the run."""
    keep: Keep
    outages: list[str]
    """Gets the faults that were the server's, and not their rows'."""

    def __call__(self, batch: list[int]) -> None:
        sampling, results = self.pipeline.config.sampling, dict[int, Trace | Failure]()
        assert sampling
        prompts, seeds = self.pipeline.requests([self.problems[place] for place in batch])
        try:
            for index, result in self.engine.replies(prompts, sampling, seeds, self.check):
                results[batch[index]] = result
        except BaseException:
            # One message says why the run stops, in place of one for each row.
            self._keep({i: x for i, x in results.items() if isinstance(x, Trace)})
            raise
        self._keep(results)

    def _keep(self, results: dict[int, Trace | Failure]) -> None:
        with interrupt_deferred():
            traces, faults = dict[int, Trace](), dict[int, str]()
            for place, result in sorted(results.items()):
                problem = self.problems[place]
                if isinstance(result, Failure):
                    faults[place] = f"{problem.place}: {result.reason}"
                    if result.kind == "outage":
                        self.outages.append(faults[place])
                    continue
                try:
                    traces[place] = self.pipeline.graded(problem, result, result.finish_reason)
                except (TypeError, ValueError) as error:
                    faults[place] = f"{problem.place}: {error}"
            if traces:
                self.keep([*traces], [*traces.values()])
            for place, fault in faults.items():
                self.keep([place], fault)
