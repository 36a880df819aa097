"""Generates or scores a batch of problems, and grades the traces."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from stepdiv.hosts.forward import context_length
from stepdiv.hosts.recording import record
from stepdiv.hosts.transcripts import Transcriber
from stepdiv.probes.scoring import check_fits, score
from stepdiv.runs.problems import Problem
from stepdiv.trace.trace import Trace

_FOR_OPTIONS = 'Reason step by step, then end with "The answer is" and the letter of your choice.'


@contextmanager
def _sfc_to_be_recovered() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The steps kept for SFC")
        yield


@dataclass
class Solver:
    model: Any
    tokenizer: Any
    system: str | None = None
    instruction: str | None = None
    template: dict[str, Any] = field(default_factory=dict)
    tracking: dict[str, Any] = field(default_factory=dict)
    """Options of `Tracker`."""
    probes: dict[str, Any] = field(default_factory=dict)
    """Options that only `score` takes."""

    def prompt(self, problem: Problem) -> Any:
        question = problem.question
        if isinstance(question, str):
            instruction = self.instruction or (_FOR_OPTIONS if problem.has_options else "")
            question += f"\n\n{instruction}" if instruction else ""
            if not self.tokenizer.chat_template:
                return "".join(f"{part}\n" for part in (self.system, question) if part)
            question = [{"role": "user", "content": question}]
        return [{"role": "system", "content": self.system}, *question] if self.system else question

    def prompt_ids(self, problem: Problem) -> list[int]:
        ids = Transcriber(self.tokenizer, self.template).prompt_ids(self.prompt(problem))
        check_fits(self.model, ids, room=1)
        return ids

    def score(self, problems: Sequence[Problem]) -> list[Trace]:
        prompts, responses = [self.prompt(p) for p in problems], [p.response for p in problems]
        with _sfc_to_be_recovered():
            traces = self._scored(problems, prompts, responses, self.tracking)
        for i, trace in enumerate(traces):
            if trace.sfc_missing:
                (traces[i],) = self._scored(
                    [problems[i]], [prompts[i]], [responses[i]], self._roomy
                )
            if problems[i].meta.get("finish_reason") in ("stop", "length"):
                traces[i].finish_reason = problems[i].meta["finish_reason"]
        return self._graded(problems, traces)

    def generate(
        self,
        problems: Sequence[Problem],
        max_new_tokens: int,
        on_token: Callable[[], None] | None = None,
        **sampling: Any,
    ) -> list[Trace]:
        prompts = [self.prompt_ids(problem) for problem in problems]
        limit = context_length(self.model)
        if limit and not self.model.config.is_encoder_decoder:
            room = limit - max(map(len, prompts))
            if room < max_new_tokens and len(problems) > 1:  # one long prompt must not cut the rest
                alone = (self.generate([p], max_new_tokens, on_token, **sampling) for p in problems)
                return [trace for (trace,) in alone]
            max_new_tokens = min(max_new_tokens, room)
        if on_token:
            sampling["logits_processor"] = [lambda ids, scores: on_token() or scores]
        with _sfc_to_be_recovered(), record(self.model, self.tokenizer, **self.tracking) as made:
            self.model.generate(**self._padded(prompts), max_new_tokens=max_new_tokens, **sampling)
        traces = made.traces
        for i, trace in enumerate(traces):
            if trace.sfc_missing or any(self.probes.values()):
                traces[i] = self._rescored(problems[i], trace)
        return self._graded(problems, traces)

    def _padded(self, prompts: list[list[int]]) -> dict[str, Any]:
        side = "right" if self.model.config.is_encoder_decoder else "left"
        pad = self.tokenizer.pad_token_id or self.tokenizer.eos_token_id or 0
        rows = [torch.tensor(ids, device=self.model.device) for ids in prompts]
        return {
            "input_ids": pad_sequence(rows, True, pad, side),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], True, 0, side),
            "pad_token_id": pad,
        }

    @property
    def _roomy(self) -> dict[str, Any]:
        """By itself, with no other rows' caches beside it, one trace may have all the memory."""
        return self.tracking | {"sfc_memory_mb": float("inf")}

    def _rescored(self, problem: Problem, trace: Trace) -> Trace:
        (again,) = self._scored([problem], [trace.prompt_ids], [trace.token_ids], self._roomy)
        again.finish_reason = trace.finish_reason
        return again

    def _scored(
        self, problems: Sequence[Problem], prompts: Any, responses: Any, tracking: dict[str, Any]
    ) -> list[Trace]:
        return score(
            self.model,
            self.tokenizer,
            prompts,
            responses,
            batch_size=len(problems),
            extract_answer=[problem.grader.extract for problem in problems],
            chat_template_kwargs=self.template,
            **tracking,
            **self.probes,
        )

    @staticmethod
    def _graded(problems: Sequence[Problem], traces: list[Trace]) -> list[Trace]:
        for problem, trace in zip(problems, traces, strict=True):
            trace.group, trace.sample, trace.meta = problem.group, problem.sample, problem.meta
            still_thinking = trace.steps["thinking"][-1:].any()
            trace.answer = None if still_thinking else problem.grader.extract(trace.text)
            given = problem.correct
            trace.label = problem.grader.is_right(trace.answer) if given is None else given
        return traces
