"""A local model's states at each step of a case, from one teacher-forced pass."""

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from stepdiv import self_certainty
from stepdiv.core.scoring import evaluating, output_layer, teacher_force, tokenize
from stepdiv.estimators.models.case import Case, chat, joined
from stepdiv.estimators.models.language_model import Prompt, Results
from stepdiv.estimators.models.local import BROKEN, TOO_LONG, LocalModel
from stepdiv.hosts.client import Missing


class StepStates(NamedTuple):
    """Each has an entry for each step."""

    tokens: NDArray[np.float32]
    self_certainty: NDArray[np.float32]
    middle: NDArray[np.float32]
    """The mean hidden state, from the layer of `score(hidden_states=True)`."""
    final: NDArray[np.float32]
    """What the output layer gets at the step's last token."""


def _compute(local: LocalModel, case: Case) -> str | Missing:
    """The fields of `StepStates` side by side, as the cache holds them."""
    if not case.steps or not all(step.strip() for step in case.steps):
        return Missing("a step is empty")
    messages = chat(case)
    if case.questions:
        first = len(messages) - 2 * len(case.steps) + 1
        text = tokenize(local.tokenizer, messages[:first], messages[first:], local._template)
    else:
        # The last step ends like the others, so that a step reads the same whatever follows it.
        steps = [*case.steps[:-1], joined(case.steps[-1:])]
        text = tokenize(local.tokenizer, local._encode(Prompt(messages[:-1])).ids, steps, {})
    if len(text.prompt) + len(text.response) > local._context:
        return TOO_LONG
    with evaluating(local.model):
        forced = teacher_force(local.model, [text.prompt], [text.response], hidden_states=True)
        chunks = forced.split.logits(forced.predicting[0])
        certainty = torch.cat([self_certainty(logits) for _, logits in chunks])
    rows = []
    for step in np.split(np.arange(len(text.response)), text.steps or text.turns):
        at = torch.from_numpy(step[text.chosen[step]])
        if not len(at):
            raise ValueError("a step has no token")
        means = certainty[at].mean().cpu(), forced.hidden[0][at].float().mean(0).cpu()
        rows.append(np.hstack([len(at), *means, forced.final[0][at[-1]].float().cpu()]))
    table = np.array(rows, "<f4")
    return base64.b64encode(table.tobytes()).decode() if np.isfinite(table).all() else BROKEN


def step_states(local: LocalModel, cases: Sequence[Case]) -> list[StepStates | Missing]:
    if any(case.images for case in cases):
        raise ValueError("this estimator reads text only; for images use Judge or PTrue")

    def compute(requests: list[dict[str, Any]]) -> Results:
        return ({i: _compute(local, Case(**fields))} for i, fields in enumerate(requests))

    def decode(case: Case, stored: str) -> StepStates:
        rows = np.frombuffer(base64.b64decode(stored), "<f4").reshape(len(case.steps), -1)
        width = output_layer(local.model).weight.shape[1]
        return StepStates(rows[:, 0], rows[:, 1], rows[:, 2:-width], rows[:, -width:])

    found = zip(cases, local._cached("_read", compute, [*map(vars, cases)]), strict=True)
    return [x if isinstance(x, Missing) else decode(case, x) for case, x in found]
