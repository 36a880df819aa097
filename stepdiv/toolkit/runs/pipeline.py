"""Generates or scores a batch of problems, and grades the traces."""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import stepdiv
from stepdiv import Trace
from stepdiv.core.scoring import encode_prompt, is_chat_model
from stepdiv.core.trace.request_settings import prompt_setting
from stepdiv.hosts import finish_reason_of
from stepdiv.toolkit.files.credentials import Credentials
from stepdiv.toolkit.files.fields import is_blank
from stepdiv.toolkit.files.problems import Problem
from stepdiv.toolkit.runs.outcomes import end_and_grade
from stepdiv.toolkit.runs.run_config import Engine, RunConfig, Sampling

_FOR_OPTIONS = 'Reason step by step, then end with "The answer is" and the letter of your choice.'
_OF_THE_PROBLEM = ("question", "reference", "id")

_Text = tuple[Any, Any]
"""A prompt and its response, as `score` takes them."""


def messages_for(problem: Problem, config: RunConfig) -> list[dict[str, Any]]:
    question = problem.question
    if isinstance(question, str):
        instruction = config.instruction or (_FOR_OPTIONS if problem.has_options else "")
        content = f"{question}\n\n{instruction}" if instruction else question
        question = [{"role": "user", "content": content}]
    return [{"role": "system", "content": config.system}, *question] if config.system else question


@dataclass
class Pipeline:
    config: RunConfig
    engine: Engine

    def __call__(self, problems: Sequence[Problem]) -> list[Trace]:
        sampling = self.config.sampling
        return self._generate(problems, sampling) if sampling else self._score(problems)

    def _prompt(self, problem: Problem) -> Any:
        messages = messages_for(problem, self.config)
        if isinstance(problem.question, str) and not is_chat_model(self.engine.tokenizer):
            return "".join(f"{message['content']}\n" for message in messages)
        return messages

    def _score(self, problems: Sequence[Problem]) -> list[Trace]:
        texts = [(self._prompt(problem), problem.response) for problem in problems]
        stated = [problem.meta.get("finish_reason") for problem in problems]
        reasons = [None if is_blank(reason) else finish_reason_of(reason) for reason in stated]
        traces = self._teacher_forced(problems, texts)
        return list(map(self._finished, problems, texts, traces, reasons))

    def requests(self, problems: Sequence[Problem]) -> tuple[list[Any], list[int]]:
        """The prompts as the engine takes them, and their seeds."""
        tokenizer, template = self.engine.tokenizer, self.config.template
        prompts = [
            encode_prompt(tokenizer, self._prompt(problem), template)
            if tokenizer is not None
            else messages_for(problem, self.config)
            for problem in problems
        ]
        seeds = [zlib.crc32(f"{self.config.seed} {p.group} {p.sample}".encode()) for p in problems]
        return prompts, seeds

    def _generate(self, problems: Sequence[Problem], sampling: Sampling) -> list[Trace]:
        prompts, seeds = self.requests(problems)
        with self._sfc_to_be_recovered():
            traces = self.engine.generate(prompts, sampling, seeds)
        if len(traces) != len(prompts):
            raise RuntimeError(f"the engine made {len(traces)} traces of {len(prompts)} prompts")
        texts = [(trace.prompt_ids, trace.token_ids) for trace in traces]
        reasons = [trace.finish_reason for trace in traces]
        drawn = [{x: t.settings[x] for x in t.settings.keys() & {"sampling"}} for t in traces]
        if any(self.config.probes.values()):
            traces = self._teacher_forced(problems, texts)
        traces = list(map(self._finished, problems, texts, traces, reasons))
        for trace, settings in zip(traces, drawn, strict=True):
            trace.settings |= settings  # which a trace that was scored again has lost
        return traces

    @contextmanager
    def _sfc_to_be_recovered(self) -> Iterator[None]:
        with warnings.catch_warnings():
            if self.engine.model is not None:
                warnings.filterwarnings("ignore", "The steps kept for SFC")
            yield

    def _teacher_forced(
        self, problems: Sequence[Problem], texts: Sequence[_Text], **tracking: Any
    ) -> list[Trace]:
        with self._sfc_to_be_recovered():
            return stepdiv.score(
                self.engine.model,
                self.engine.tokenizer,
                [prompt for prompt, _ in texts],
                [response for _, response in texts],
                batch_size=len(problems),
                extract_answer=[problem.grader.extract for problem in problems],
                chat_template_kwargs=self.config.template,
                **self.config.tracking | tracking,
                **self.config.probes,
            )

    def _finished(self, problem: Problem, text: _Text, trace: Trace, reason: str | None) -> Trace:
        if trace.sfc_missing and self.engine.model is not None:
            # By itself, with no other rows' caches beside it, one trace may have all the memory.
            (trace,) = self._teacher_forced([problem], [text], sfc_memory_mb=float("inf"))
        return self.graded(problem, trace, reason)

    def graded(self, problem: Problem, trace: Trace, reason: str | None) -> Trace:
        """The trace with its key and its grade."""
        config = self.config
        # No host can tell these from the question, where they become part of the user's message.
        added = config.system or "", config.instruction or "", str(sorted(config.template.items()))
        trace.settings["instruction"] = prompt_setting(*added)
        trace.group, trace.sample = problem.group, problem.sample
        columns = {name: x for name, x in problem.meta.items() if name not in _OF_THE_PROBLEM}
        of_the_problem = {name: x for name, x in problem.meta.items() if name in _OF_THE_PROBLEM}
        trace.meta = Credentials(columns).in_fields(columns) | of_the_problem | trace.meta
        end_and_grade(trace, reason or trace.finish_reason, problem.grader, problem.correct)
        return trace
